// This file handles the toolbar and the keys, and keeps the diagram and the panel on the same selected row.

function start(trace) {
  const [tag, request, peer, details, clear, count, unfinished] =
    ["tag", "request", "peer", "details", "clear", "count", "unfinished"].map((id) => document.getElementById(id));
  const diagram = new Diagram(trace, select);
  const panel = new Panel(trace, { goTo, filterBy });

  function select(row) {
    diagram.select(row);
    panel.show(row);
  }

  // Select a row, after clearing the filters if they hide it.
  function goTo(row) {
    if (diagram.placeOf(row) < 0) {
      details.checked ||= row.detail;
      clearFilters();
    }
    select(row);
    diagram.scroller.focus({ preventScroll: true });
  }

  function clearFilters() {
    filterBy("tag", "");
  }

  function filterBy(id, text) {
    tag.value = request.value = "";
    peer.value = "-1";
    document.getElementById(id).value = text;
    applyFilters();
  }

  // Show the rows that pass every filter in the toolbar.
  function applyFilters() {
    const tests = [], tagText = tag.value.trim(), name = request.value.trim();
    const isTag = /^(\d+|0x[\da-f]+)$/i.test(tagText);
    const named = name ? trace.requests.filter((each) => each.name === name || each.name.endsWith(`#${name}`)) : [];
    if (tagText) tests.push(isTag ? tagFilter(BigInt(tagText)) : () => false);
    if (name) tests.push(requestFilter(named));
    if (peer.value >= 0) tests.push(peerFilter(trace.lifelines[peer.value]));
    tag.setAttribute("aria-invalid", Boolean(tagText) && !isTag);
    request.setAttribute("aria-invalid", Boolean(name) && !named.length);
    clear.hidden = !tests.length;
    diagram.show(trace.rows.filter((row) => (details.checked || !row.detail) && tests.every((test) => test(row))));
    count.textContent = `${diagram.rows.length.toLocaleString("en")} of ${trace.rows.length.toLocaleString("en")} rows`;
    select(diagram.placeOf(diagram.selected) < 0 ? null : diagram.selected);
  }

  for (const note of trace.notes) add(document.getElementById("notes"), "p", {}, note);
  for (const { index, name } of trace.lifelines) add(peer, "option", { value: index }, name);
  for (const control of [tag, request, peer, details]) control.addEventListener("input", applyFilters);
  clear.addEventListener("click", clearFilters);

  unfinished.hidden = !trace.stuck.length;
  unfinished.textContent = `${trace.stuck.length} unfinished`;
  unfinished.addEventListener("click", () => {
    const after = diagram.selected?.index ?? -1;
    goTo((trace.stuck.find(({ posted }) => posted.index > after) ?? trace.stuck[0]).posted);
  });

  document.addEventListener("keydown", (event) => {
    if (event.target.matches("input:not([type=checkbox]), select")) return;
    const place = diagram.placeOf(diagram.selected), last = diagram.rows.length - 1;
    const next = place < 0 ? Math.ceil(diagram.offset / ROW) : place + 1;
    const target = { ArrowDown: Math.min(last, next), ArrowUp: Math.max(0, next - 2), Home: 0, End: last, Escape: -1 }[event.key];
    if (target === undefined) return;
    event.preventDefault();
    select(diagram.rows[target] ?? null);
  });

  applyFilters();
  document.body.dataset.ready = "yes";
}

loadTrace().then(start).catch((error) => {
  document.getElementById("count").textContent = `This page cannot be shown: ${error.message}`;
  throw error;
});
