// This file fills the side panel. It shows the selected event and the queues at that moment, or else how the trace ends.

const MOST_LISTED = 8, MOST_WORKERS = 12;

class Panel {
  constructor(trace, { goTo, filterBy }) {
    Object.assign(this, { trace, goTo, filterBy });
    this.element = document.getElementById("panel");
  }

  show(row) {
    this.element.replaceChildren();
    if (row) this.event(row);
    else this.summary();
    const moment = row ?? this.trace.rows.at(-1);
    if (moment) this.queues(moment, row ? "after this" : "at the end");
    this.element.scrollTop = 0;
  }

  summary() {
    const { element, trace } = this;
    add(element, "p", { class: "note", style: "margin-top: 14px" },
      "Click an event for its fields and the queues at that moment. ↑ and ↓ step; Esc comes back here.");
    const legend = add(element, "p", { class: "legend" });
    for (const family of new Set(trace.arrows.map((arrow) => arrow.family))) add(legend, "span", { class: family }, `→ ${family}`);
    if (!trace.stuck.length) return;
    add(element, "h3", { class: "stuck" }, `Unfinished requests: ${trace.stuck.length}`);
    this.list(element, trace.stuck, (request) => {
      this.request(element, request);
      add(element, "p", {}, request.stuck);
    });
  }

  event(row) {
    const { element } = this, { arrow, request, message } = row;
    add(element, "h2", { class: arrow?.family ?? row.kind }, row.label);
    const where = arrow ? `${arrow.source.name} → ${arrow.target.name}` : row.worker.name;
    add(element, "p", { class: "note" }, `${where}, at ${duration(row.time)}`);
    if (request?.stuck) add(element, "p", { class: "stuck" }, `Unfinished: ${request.stuck}`);
    if (arrow?.lost) add(element, "p", { class: "lost" }, "The trace has no arrival of this frame.");

    const facts = { ...row.fields };
    if (arrow?.sent && arrow.received?.time > arrow.sent.time) facts["in flight"] = duration(arrow.received.time - arrow.sent.time);
    if (request) {
      Object.assign(facts, { request: request.name, protocol: request.protocol, status: request.status });
      delete facts.site;
      facts["posted at"] = request.site;
      if (request.ended) facts.took = duration(request.ended.time - request.posted.time);
    }
    const table = add(element, "dl", { id: "fields" });
    for (const [name, value] of Object.entries(facts)) {
      if (!value) continue;
      add(table, "dt", {}, name);
      add(table, "dd", {}, value);
    }

    const ends = arrow ? { send: arrow.sent, arrival: arrow.received } : { posting: request?.posted, completion: request?.ended };
    for (const [name, end] of Object.entries(ends)) {
      if (end && end !== row) this.button(element, `Go to its ${name}`, () => this.goTo(end));
    }
    const owner = request ?? (message && this.trace.requests.find((each) => each.message === message));
    if (owner) this.button(element, `Show only request ${owner.name}`, () => this.filterBy("request", owner.name));
    if (message?.tag) this.button(element, `Show only tag ${message.tag}`, () => this.filterBy("tag", message.tag));
  }

  queues(row, when) {
    const { requests, messages } = this.trace;
    // A packet capture has no requests and no queues to show.
    if (!requests.length && !messages.some((message) => message.queued)) return;
    this.list(this.element, [...queuesAfter(this.trace, row)].filter(([worker]) => worker.traced), ([worker, { posted, unexpected, moving }]) => {
      const section = add(this.element, "section", { "data-worker": worker.name });
      add(section, "h3", {}, `${worker.name}, ${when}`);
      const queue = (name, title, items, show) => {
        const part = add(section, "div", { "data-queue": name });
        add(part, "h4", {}, `${title}: ${items.length || "none"}`);
        this.list(part, items, (item) => show(part, item));
      };
      queue("posted", "Posted receives", posted, (part, request) => this.request(part, request));
      queue("unexpected", "Unexpected messages", unexpected, (part, { tag, length, source, queued }) =>
        this.button(part, `tag ${tag}, ${length} B from ${source.name}`, () => this.goTo(queued), "queue"));
      if (moving.length) queue("moving", "Other pending requests", moving, (part, request) => this.request(part, request));
    }, MOST_WORKERS);
  }

  // Show the first few items, and say how many more there are.
  list(parent, items, show, most = MOST_LISTED) {
    items.slice(0, most).forEach((item) => show(item));
    if (items.length > most) add(parent, "p", { class: "note" }, `and ${items.length - most} more`);
  }

  request(parent, request) {
    this.button(parent, `${request.name} ${request.label}`, () => this.goTo(request.posted), request.stuck ? "stuck" : "");
  }

  button(parent, text, action, style = "") {
    add(parent, "button", { class: style }, text).addEventListener("click", action);
  }
}
