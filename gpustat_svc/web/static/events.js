// Draws lists of events. Each says so when it is filtered, cut, or may have gaps.

import { h } from "./dom.js";
import { clock, count, name, nameList, note, withCode } from "./format.js";

const MAX_EVENTS = 30;
const MIN_NEWEST = 10;
const SEVERITY_TAGS = { error: "b.bad", warning: "span.warn", info: "span" };
const GRAVEST_FIRST = ["error", "warning", "info", "routine"];

const rankOf = (event) => GRAVEST_FIRST.indexOf(event.routine ? "routine" : event.severity);

/** Returns the panel with the events of all nodes that pass the filter. */
export function recentEvents(state, shown, withRoutine) {
  const isWanted = (event) => withRoutine || !event.routine;
  const wanted = shown.events.filter(isWanted);
  const hidden = state.events.filter(isWanted).length - wanted.length;
  // Many small events must not push a fault off the list, nor many old faults the latest news.
  const gravest = [...wanted].sort((a, b) => rankOf(a) - rankOf(b));
  const kept = new Set([...new Set([...wanted.slice(0, MIN_NEWEST), ...gravest])].slice(0, MAX_EVENTS));
  const { other, routine } = state.eventsCut;
  const isCut = kept.size < wanted.length || other || (withRoutine && routine);
  const notes = [
    hidden > 0 && note(`The filter hides ${count(hidden, "event")}.`),
    ...gaps(state, state.eventsMissing, isCut),
  ];
  return listWithNotes(
    state,
    wanted.filter((event) => kept.has(event)),
    notes,
  );
}

/** Returns all the events that are kept of one GPU, and of its node as a whole. */
export function gpuEvents(state, node, index, uuid) {
  if (state.nodeEvents?.address !== node.address) return h("p.muted", "Loading…");
  const { events, cutIndices } = state.nodeEvents;
  // After a restart, another card can have the same index.
  const isOwn = (event) => (uuid && event.uuid ? event.uuid === uuid : [index, null].includes(event.index));
  const missing = state.eventsMissing.filter((address) => address === node.address);
  const isCut = cutIndices.includes(index) || cutIndices.includes(null);
  return listWithNotes(state, events.filter(isOwn), gaps(state, missing, isCut));
}

function gaps(state, missing, isCut) {
  const nodes = state.nodes.filter((node) => missing.includes(node.address));
  return [
    isCut && note(withCode("Some older events are not listed. `gpustat-svc events` has them all.")),
    nodes.length > 0 && note("Events may be missing from ", nameList(nodes), "."),
  ];
}

function listWithNotes(state, events, notes) {
  const names = new Map(state.nodes.map((node) => [node.address, node.name]));
  const items = events.map((event, position) => {
    const place = [name(names.get(event.address)), event.index !== null && ` GPU ${event.index}`];
    const code = h(SEVERITY_TAGS[event.severity], { title: event.severity }, event.code);
    const heading = h("div", h("span.muted", clock(event.time)), " ", h("b", place), " ", code);
    // One fault often causes several events in a row, and its remedy is needed only once.
    const isRepeat = event.remedy === events[position - 1]?.remedy;
    const remedy = event.remedy && !isRepeat && h("div.remedy.muted", withCode(event.remedy));
    return h("li", heading, h("div.muted", event.message), remedy);
  });
  if (!items.length && !notes.some(Boolean)) return h("p.muted", "No recent event.");
  return [notes, items.length > 0 && h("ul", items)];
}
