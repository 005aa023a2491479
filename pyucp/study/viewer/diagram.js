// This file draws the sequence diagram, with a row for each event. Only the rows in sight are drawn, into an SVG the size
// of the window, while an empty element of the full height provides the scroll bar. So a long trace scrolls as a short one does.

// These sizes are in pixels: a row, the band of names, the column of times, a character, and a lifeline's least and most room.
const ROW = 24, HEAD = 52, GUTTER = 96, CHARACTER = 7.25, NARROWEST = 230, WIDEST = 400;
// Browsers refuse an element much taller than this. In a longer trace, each pixel scrolled stands for `stretch` pixels.
const TALLEST = 8e6;
// At most this many arrows are drawn that cross the view with neither end in it.
const MOST_PASSING = 300;

class Diagram {
  constructor(trace, onSelect) {
    this.trace = trace;
    this.scroller = document.getElementById("scroller");
    this.extent = document.getElementById("extent");
    this.svg = document.getElementById("diagram");
    this.rows = [];
    this.lifelines = [];
    this.selected = null;
    this.scroller.addEventListener("scroll", () => this.draw());
    new ResizeObserver(() => this.layOut()).observe(this.scroller);
    this.svg.addEventListener("click", (event) => {
      const named = event.target.closest("[data-row]");
      const y = event.clientY - this.svg.getBoundingClientRect().top;
      const beside = y < HEAD ? null : this.rows[Math.floor((y - HEAD + this.offset) / ROW)];
      onSelect(named ? trace.rows[named.dataset.row] : (beside ?? null));
    });
  }

  // Show these rows, and the lifelines that they involve. A row's place is its position among them, or -1 if it is hidden.
  show(rows) {
    this.rows = rows;
    this.places = new Int32Array(this.trace.rows.length).fill(-1);
    const involved = new Set();
    rows.forEach((row, place) => {
      this.places[row.index] = place;
      involved.add(row.worker).add(row.arrow && row.peer);
    });
    this.lifelines = this.trace.lifelines.filter((lifeline) => involved.has(lifeline));
    this.scroller.scrollTop = 0;
    this.layOut();
  }

  placeOf(row) {
    return row ? this.places[row.index] : -1;
  }

  // Work out the columns and the scrolled height for the window's present size.
  layOut() {
    const { clientWidth, clientHeight } = this.scroller;
    const count = Math.max(1, this.lifelines.length);
    this.column = Math.max(NARROWEST, Math.min(WIDEST, (clientWidth - GUTTER) / count));
    this.width = Math.max(clientWidth, Math.floor(GUTTER + count * this.column));
    const left = (this.width + GUTTER - count * this.column) / 2;
    this.xs = new Map(this.lifelines.map((lifeline, i) => [lifeline, Math.round(left + (i + 0.5) * this.column)]));
    const tall = Math.max(clientHeight, HEAD + (this.rows.length + 2) * ROW);
    this.stretch = tall > TALLEST ? (tall - clientHeight) / (TALLEST - clientHeight) : 1;
    this.extent.style.height = `${Math.min(tall, TALLEST)}px`;
    this.extent.style.width = `${this.width}px`;
    this.svg.setAttribute("width", this.width);
    this.svg.setAttribute("height", clientHeight);
    this.draw();
  }

  get offset() {
    return this.scroller.scrollTop * this.stretch;
  }

  y(place) {
    return HEAD + (place + 0.5) * ROW - this.top;
  }

  // Highlight a row, and scroll it into sight. A row that is far away is centred.
  select(row) {
    this.selected = row;
    const { scroller } = this, place = this.placeOf(row);
    if (place >= 0) {
      const y = place * ROW - this.offset, room = scroller.clientHeight - HEAD - ROW;
      const target = y < -2 * ROW || y > room + 2 * ROW ? room / 2 : Math.max(0, Math.min(room, y));
      if (target !== y) scroller.scrollTop = (place * ROW - target) / this.stretch;
      const x = this.xs.get(row.worker) - scroller.scrollLeft;
      if (x < GUTTER || x > scroller.clientWidth) scroller.scrollLeft += x - scroller.clientWidth / 2;
    }
    this.draw();
  }

  // Redraw all that is in sight, from back to front.
  draw() {
    const { svg } = this, height = this.scroller.clientHeight;
    this.top = this.offset;
    const first = Math.max(0, Math.floor(this.top / ROW) - 1);
    const last = Math.min(this.rows.length - 1, Math.ceil((this.top + height) / ROW));
    const inSight = this.rows.slice(first, last + 1);
    svg.replaceChildren();
    if (!this.rows.length) add(svg, "text", { x: 24, y: 32, class: "note" }, "No event to show.");
    inSight.forEach((row, i) => {
      const shade = this.shadeOf(row);
      if (shade) add(svg, "rect", { class: shade, y: this.y(first + i) - ROW / 2, width: this.width, height: ROW });
    });
    const bottom = Math.min(height, this.y(this.rows.length + 1));
    for (const [lifeline, x] of this.xs) {
      add(svg, "line", { class: lifeline.traced ? "lifeline" : "lifeline untraced", x1: x, x2: x, y2: bottom });
    }
    this.drawWaiting(bottom);
    this.drawArrows(first, last);
    inSight.forEach((row, i) => (row.arrow ? this.drawEnd(row, this.y(first + i)) : this.drawPill(row, this.y(first + i))));
    const { scrollLeft } = this.scroller;
    if (scrollLeft) add(svg, "rect", { class: "cover", x: scrollLeft, width: GUTTER - 4, height });
    inSight.forEach((row, i) => {
      if (i && row !== this.selected && row.time === inSight[i - 1].time) return;
      const x = scrollLeft + GUTTER - 10;
      add(svg, "text", { class: "time", x, y: this.y(first + i), "text-anchor": "end" }, duration(row.time));
    });
    this.drawHeads();
  }

  shadeOf(row) {
    return row === this.selected ? "chosen" : related(row, this.selected) && "related";
  }

  drawHeads() {
    add(this.svg, "rect", { class: "cover", width: this.width, height: this.rows.length ? HEAD - 6 : 0 });
    for (const [lifeline, x] of this.xs) {
      const head = add(this.svg, "g", { class: lifeline.traced ? "head" : "head untraced" });
      const name = shortened(lifeline.name, (this.column - 40) / CHARACTER), width = Math.max(72, name.length * CHARACTER + 24);
      add(head, "title", {}, lifeline.traced ? lifeline.name : `${lifeline.name}, which left no trace`);
      add(head, "rect", { x: x - width / 2, y: 14, width, height: 30, rx: 6 });
      add(head, "text", { x, y: 29, "text-anchor": "middle" }, name);
    }
  }

  // A lifeline is dotted in red for as long as it holds a request that never finishes.
  drawWaiting(bottom) {
    const marked = new Set();
    for (const { worker, posted, ended } of this.trace.stuck) {
      if (marked.has(worker) || this.placeOf(posted) < 0) continue;
      marked.add(worker);
      const x = this.xs.get(worker), y1 = Math.max(0, this.y(this.placeOf(posted)));
      const y2 = this.placeOf(ended) < 0 ? bottom : Math.min(bottom, this.y(this.placeOf(ended)));
      if (y1 < y2) add(this.svg, "line", { class: "waiting", x1: x, x2: x, y1, y2 });
    }
  }

  drawArrows(first, last) {
    let passing = 0;
    for (const arrow of this.trace.arrows) {
      let from = this.placeOf(arrow.sent), to = this.placeOf(arrow.received);
      if (from < 0) from = to;
      if (to < 0) to = from;
      if (from < 0 || from > last || to < first) continue;
      if (from < first && to > last && ++passing > MOST_PASSING) continue;
      this.drawArrow(arrow, this.y(from), this.y(to));
    }
  }

  drawArrow(arrow, y1, y2) {
    const row = this.placeOf(arrow.sent) < 0 ? arrow.received : arrow.sent;
    const classes = `arrow ${arrow.family}${arrow.lost ? " lost" : ""}${this.selected?.arrow === arrow ? " lit" : ""}`;
    const group = add(this.svg, "g", { class: classes, "data-row": row.index });
    const x1 = this.xs.get(arrow.source), target = this.xs.get(arrow.target);
    const x2 = arrow.lost ? target - 30 * Math.sign(target - x1 || -1) : target;
    if (y1 === y2) y1 = y2 += 6; // A level arrow passes under its label.
    else y1 += 6;
    const loops = x1 === x2;
    const d = loops ? `M${x1} ${y1}h-26V${y2}h26` : `M${x1} ${y1}L${x2} ${y2}`;
    add(group, "path", { class: "grip", d });
    add(group, "path", { class: "shaft", d });
    const angle = loops ? 0 : (Math.atan2(y2 - y1, x2 - x1) * 180) / Math.PI;
    const tip = arrow.lost ? { d: "M-5 -5l10 10m0 -10l-10 10" } : { class: "tip", d: "M0 0l-10 -4v8z" };
    add(group, "path", { ...tip, transform: `translate(${x2} ${y2}) rotate(${angle})` });
  }

  // An arrow is labelled where it starts. Its arrival is named again, outside, in case the start is far away.
  drawEnd(row, y) {
    const { arrow } = row, x = this.xs.get(row.worker);
    const group = add(this.svg, "g", { class: `end ${row.kind} ${arrow.family}`, "data-row": row.index });
    const labelled = row === arrow.sent || this.placeOf(arrow.sent) < 0;
    const towardPeer = Math.sign(this.xs.get(row.peer) - x), side = (labelled ? towardPeer : -towardPeer) || 1;
    if (row === arrow.sent) add(group, "circle", { cx: x, cy: y + 6, r: 3 });
    const place = { x: x + side * 12, y: labelled ? y - 4 : y, "text-anchor": side > 0 ? "start" : "end" };
    const label = labelled ? row.label : arrow.name, width = label.length * CHARACTER;
    const backing = { x: place.x - (side > 0 ? 0 : width), y: place.y - 7, width, height: 14 };
    if (labelled) add(group, "rect", { class: this.shadeOf(row) || "cover", ...backing });
    add(group, "text", place, label);
  }

  // Draw an event that is not an end of an arrow, as a labelled box on its lifeline.
  drawPill(row, y) {
    const stuck = row.request?.stuck && row === row.request.posted;
    const label = shortened(row.label, 70), width = label.length * CHARACTER + 16;
    const x = Math.max(GUTTER + width / 2, Math.min(this.width - 6 - width / 2, this.xs.get(row.worker)));
    const group = add(this.svg, "g", { class: `pill ${stuck ? "stuck" : row.kind}`, "data-row": row.index });
    add(group, "rect", { x: x - width / 2, y: y - 9.5, width, height: 19, rx: row.kind === "call" ? 3 : 9.5 });
    add(group, "text", { x, y, "text-anchor": "middle" }, label);
  }
}

function shortened(text, room) {
  return text.length > room ? `${text.slice(0, room - 1)}…` : text;
}
