// Draws the panels beside the GPUs: problems, memory by owner, the queue, and events.

import { bar } from "./charts.js";
import { h } from "./dom.js";
import { clock, count, duration, gib, groupBy, lingering, mib, name, sumBytes, table } from "./format.js";
import { problemsOf } from "./nodes.js";

const MAX_EVENTS = 30;
const SEVERITY_TAGS = { error: "b.bad", warning: "span.warn", info: "span" };

const gpusOf = (nodes) => nodes.flatMap((node) => node.gpus.map((gpu) => ({ node, gpu })));
const nothing = (words) => h("p.muted", words);

export function problems(nodes) {
  const isUnhealthy = ({ gpu }) => gpu.health === "unhealthy";
  const worstFirst = gpusOf(nodes).sort((a, b) => isUnhealthy(b) - isUnhealthy(a));
  const items = [
    ...nodes.flatMap((n) => problemsOf(n).map((p) => problem(name(n.name), p, "unhealthy"))),
    ...worstFirst.flatMap(({ node, gpu }) =>
      gpu.conditions.map((c) => problem([name(node.name), ` GPU ${gpu.index}`], c, gpu.health)),
    ),
  ];
  return items.length ? h("ul", items) : nothing("Nothing.");
}

/** Returns a list item for a node's problem or fault, or a GPU's condition. */
export function problem(place, { code, message, remedy, time }, health) {
  return h(
    "li",
    h("div", place && [h("b", place), " "], h(`span.tag.${health}`, code)),
    h("div", message, time > 0 && h("span.muted", ` Since ${clock(time)}.`)),
    remedy && h("div.muted", remedy),
  );
}

/** Returns a table of the memory of processes and leases, by their "user" or "workload". */
export function usage(nodes, grouping) {
  const holdings = gpusOf(nodes).flatMap(({ gpu }) => gpu.holdings.map((each) => ({ ...each, gpu })));
  const owners = [...groupBy(holdings, (holding) => holding[grouping] || "no pod or job")]
    .map(([owner, own]) => ({ owner, own, bytes: sumBytes(own) }))
    .sort((a, b) => b.bytes - a.bytes);
  const rows = owners.map(({ owner, own, bytes }) => {
    const idle = sumBytes(own.filter((holding) => holding.idle));
    const gpuCount = new Set(own.map((holding) => holding.gpu)).size;
    const label = [name(owner), bar(bytes, owners[0].bytes)];
    return [label, gpuCount, gib(bytes), idle > 0 && h("span.warn", gib(idle))];
  });
  const headers = ["Owner", "GPUs>", "Memory>", "Idle>"];
  return rows.length ? table(headers, rows) : nothing("No process or lease.");
}

export function queue(nodes) {
  const row = ({ holder, bytes, age }, notes, place, times) => {
    const size = times + (bytes === null ? "whole" : gib(bytes));
    return [[name(holder), notes], place, size, duration(age)];
  };
  const held = gpusOf(nodes).flatMap(({ node, gpu }) =>
    gpu.tenants
      .filter((tenant) => tenant.holder)
      .map((lease) => row(lease, leaseNotes(lease), [name(node.name), ` GPU ${gpu.index}`], "")),
  );
  const waiting = nodes.flatMap((node) =>
    node.waiters.map((w) => row(w, null, name(node.name), `${w.gpuCount} × `)),
  );
  const more = nodes.reduce((sum, node) => sum + (node.waiterCount ?? 0), 0) - waiting.length;
  return [
    held.length > 0 && table(["Holder", "On", "Memory>", "Held>"], held),
    waiting.length
      ? table(["Waiter", "On", "Needs>", "Waited>"], waiting)
      : nothing("Nobody is waiting."),
    more > 0 && nothing(`${count(more, "more waiter")}.`),
  ];
}

/** Returns lines with a lease's user, unless its holder's name begins with that, and its marks. */
function leaseNotes({ holder, user, overrunBytes, linger }) {
  return [
    user && !holder.startsWith(`${user}:`) && h("div.muted", "user ", name(user)),
    overrunBytes > 0 && h("div.bad", `overrun by ${mib(overrunBytes)}`),
    linger !== null && h("div.warn", lingering(linger)),
  ];
}

/** Returns a list of events. `missing` has the names of the nodes that could not list theirs. */
export function events(list, missing = []) {
  const items = list.slice(0, MAX_EVENTS).map((event, position) => {
    const place = [name(event.node), event.index !== null && ` GPU ${event.index}`];
    const code = h(SEVERITY_TAGS[event.severity], { title: event.severity }, event.code);
    const heading = h("div", h("span.muted", clock(event.time)), " ", h("b", place), " ", code);
    // One fault often causes several events in a row, and its remedy is needed only once.
    const isRepeat = event.remedy === list[position - 1]?.remedy;
    const remedy = event.remedy && !isRepeat && h("div.remedy.muted", event.remedy);
    return h("li", heading, h("div.muted", event.message), remedy);
  });
  return [
    items.length ? h("ul", items) : nothing("No recent event."),
    missing.length > 0 && h("p.warn", "Events may be missing from ", name(missing.join(", ")), "."),
  ];
}
