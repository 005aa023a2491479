"use strict";
// This file unpacks the timeline that `study/page.py` embeds, and answers the page's questions about it.
// Tags and masks are hex strings, because JavaScript's numbers would round them.

async function loadTrace() {
  const text = atob(document.getElementById("data").textContent);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  const data = await new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"))).json();

  const trace = { notes: data.notes };
  for (const name of ["lifelines", "rows", "arrows", "requests", "messages"]) trace[name] = fromColumns(data[name]);
  link(trace.rows, trace.lifelines, "worker", "peer");
  link(trace.rows, trace.requests, "request");
  link(trace.rows, trace.arrows, "arrow");
  link(trace.rows, trace.messages, "message");
  link(trace.arrows, trace.lifelines, "source", "target");
  link(trace.arrows, trace.rows, "sent", "received");
  link(trace.requests, trace.lifelines, "worker");
  link(trace.requests, trace.messages, "message");
  link(trace.requests, trace.rows, "posted", "matched", "ended");
  link(trace.messages, trace.lifelines, "source", "target");
  link(trace.messages, trace.rows, "queued", "dequeued");
  trace.stuck = trace.requests.filter((request) => request.stuck);
  return trace;
}

// Turn a table that is stored by column into a list of objects.
function fromColumns(columns) {
  const names = Object.keys(columns);
  return columns[names[0]].map((_, index) => {
    const thing = { index };
    for (const name of names) thing[name] = columns[name][index];
    return thing;
  });
}

// Replace each index in the named fields with the object that it refers to, and -1 with null.
function link(things, targets, ...names) {
  for (const thing of things) for (const name of names) thing[name] = targets[thing[name]] ?? null;
}

// Keep the rows of messages with this tag, and of unmatched receives that would take one.
function tagFilter(tag) {
  const text = `0x${tag.toString(16)}`;
  return ({ message, request }) => {
    if (message) return message.tag === text;
    return Boolean(request?.mask) && !((BigInt(request.tag) ^ tag) & BigInt(request.mask));
  };
}

// Keep the rows of these requests, and the rows of their messages at both ends.
function requestFilter(requests) {
  const wanted = new Set(requests.flatMap((request) => [request, request.message ?? request]));
  return (row) => wanted.has(row.request) || wanted.has(row.message);
}

function peerFilter(lifeline) {
  return (row) => row.worker === lifeline || row.peer === lifeline || row.message?.source === lifeline;
}

// Say whether two rows share a message, a request or an arrow.
function related(row, other) {
  return Boolean(other) && ["message", "request", "arrow"].some((key) => row[key] && row[key] === other[key]);
}

// Return each worker's posted receives, unexpected messages and other pending requests once `row` has happened.
// A worker that holds nothing is left out, unless the row is its own.
function queuesAfter(trace, row) {
  const happened = (step) => step !== null && step.index <= row.index;
  const queues = new Map([[row.worker, { posted: [], unexpected: [], moving: [] }]]);
  const of = (worker) => queues.get(worker) ?? queues.set(worker, { posted: [], unexpected: [], moving: [] }).get(worker);
  for (const request of trace.requests) {
    if (request.internal || !happened(request.posted) || happened(request.ended)) continue;
    of(request.worker)[request.mask && !happened(request.matched) ? "posted" : "moving"].push(request);
  }
  for (const message of trace.messages) {
    if (happened(message.queued) && !happened(message.dequeued)) of(message.queued.worker).unexpected.push(message);
  }
  for (const { unexpected } of queues.values()) unexpected.sort((a, b) => a.queued.index - b.queued.index);
  return queues;
}

function duration(seconds) {
  if (seconds >= 1) return `${seconds.toFixed(6)} s`;
  return seconds >= 1e-3 ? `${(seconds * 1e3).toFixed(3)} ms` : `${(seconds * 1e6).toFixed(1)} µs`;
}

// Text from a trace enters the page only here, and only as text.
function add(parent, name, attributes = {}, text = "") {
  const element = document.createElementNS(parent.namespaceURI, name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.textContent = text;
  return parent.appendChild(element);
}
