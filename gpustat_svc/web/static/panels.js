// Draws the panels for problems, memory by owner, and the queue. Each says what it leaves out.

import { bar } from "./charts.js";
import { h } from "./dom.js";
import {
  clock,
  count,
  demand,
  duration,
  gib,
  lingering,
  mib,
  name,
  nameList,
  note,
  table,
  total,
  withCode,
  UNKNOWN_OWNER,
} from "./format.js";
import { problemsOf } from "./nodes.js";

const NOT_READ = { code: "UNKNOWN", message: "The latest reading lacks this GPU, so its health is unknown." };

const gpusOf = (nodes) => nodes.flatMap((node) => node.gpus.map((gpu) => ({ node, gpu })));
const nothing = (words) => h("p.muted", words);

/** Returns all problems, whatever the filter is. */
export function problems(nodes) {
  const isUnhealthy = ({ gpu }) => gpu.health === "unhealthy";
  const worstFirst = gpusOf(nodes).sort((a, b) => isUnhealthy(b) - isUnhealthy(a));
  const items = [
    ...nodes.flatMap((n) => problemsOf(n).map((p) => problem(name(n.name), p, "unhealthy"))),
    ...worstFirst.flatMap(({ node, gpu }) =>
      conditionsOf(gpu).map((c) => problem([name(node.name), ` GPU ${gpu.index}`], c, gpu.health)),
    ),
  ];
  return items.length ? h("ul", items) : nothing("Nothing.");
}

export const conditionsOf = (gpu) =>
  gpu.health === "unknown" && !gpu.conditions.length ? [NOT_READ] : gpu.conditions;

/** Returns a list item for a node's problem or fault, or a GPU's condition. */
export function problem(place, { code, message, remedy, time }, health) {
  return h(
    "li",
    h("div", place && [h("b", place), " "], h(`span.tag.${health}`, code)),
    h("div", message, time > 0 && h("span.muted", ` Since ${clock(time)}.`)),
    remedy && h("div.muted", withCode(remedy)),
  );
}

/** Returns the totals by "owner" or "workload". The filter leaves out rows, but changes no sum. */
export function usage(state, shown, grouping) {
  const all = state.totals[grouping];
  const owners = all.filter((owner) => owner.gpus.some((key) => shown.keys.has(key)));
  const rows = owners.map(({ name: owner, gpus, bytes, isPartial, idleBytes }) => [
    [name(owner || "no pod or job"), bar(bytes, all[0].bytes)],
    gpus.length,
    total(bytes, isPartial),
    idleBytes > 0 && h("span.warn", gib(idleBytes)),
  ]);
  const scope = rows.length ? ", with their totals over all GPUs." : ".";
  const ownerless = all.find((owner) => owner.name === UNKNOWN_OWNER && !owners.includes(owner));
  const recovering = state.nodes.filter((node) => node.recovering);
  const notes = [
    shown.isActive && all.length > 0 && note(`${rows.length} of ${count(all.length, "owner")} shown${scope}`),
    ownerless && note(`Some use of ${count(ownerless.gpus.length, "other GPU")} has no known owner.`),
    unknownOn(
      "Use",
      state.nodes.filter((node) => node.problem),
    ),
    recovering.length > 0 && note("Leases on ", nameList(recovering), " may be missing."),
  ];
  if (rows.length) return [notes, table(["Owner", "GPUs>", "Memory>", "Idle>"], rows)];
  return notes.some(Boolean) ? notes : nothing("No process or lease.");
}

/** Returns the leases and the waiters that pass the filter. */
export function queue(state, shown) {
  const leasesOf = (nodes) =>
    gpusOf(nodes).flatMap((on) => on.gpu.tenants.filter((t) => t.holder).map((lease) => ({ ...on, lease })));
  const held = leasesOf(shown.nodes).map(({ node, gpu, lease }) => [
    holder(lease),
    [name(node.name), ` GPU ${gpu.index}`, lease.mig && ` ${lease.mig}`],
    leasedSize(lease),
    duration(lease.age),
  ]);
  const waiting = shown.nodes.flatMap((node) =>
    node.waiters.map((waiter) => [
      name(waiter.holder),
      name(node.name),
      demand(waiter),
      duration(waiter.age),
    ]),
  );
  const sum = (valueOf) => state.nodes.reduce((result, node) => result + valueOf(node), 0);
  const [listed, all] = [sum((node) => node.waiters.length), sum((node) => node.waiterCount ?? 0)];
  const hidden = [
    [leasesOf(state.nodes).length - held.length, "lease"],
    [listed - waiting.length, "waiter"],
  ]
    .filter(([number]) => number > 0)
    .map(([number, noun]) => count(number, noun));
  // Just after a server starts, its holders and waiters have yet to come back.
  const unknown = unknownOn(
    "The queue",
    state.nodes.filter((node) => node.problem || node.recovering),
  );
  return [
    hidden.length > 0 && note(`The filter hides ${hidden.join(" and ")}.`),
    unknown,
    held.length > 0 && table(["Holder", "On", "Memory>", "Held>"], held),
    waiting.length > 0 && table(["Waiter", "On", "Needs>", "Waited>"], waiting),
    all > listed && note(`The nodes do not name ${count(all - listed, "more waiter")}.`),
    all === 0 && !unknown && nothing("Nobody is waiting."),
  ];
}

export const leasedSize = ({ bytes }) => (bytes === null ? "whole" : gib(bytes));

/** Returns a lease's holder, its user unless the holder's name begins with that, and its marks. */
export function holder({ holder: holderName, user, overrunBytes, linger }) {
  return [
    name(holderName),
    user && !holderName.startsWith(`${user}:`) && h("div.muted", "user ", name(user)),
    overrunBytes > 0 && h("div.bad", `overrun by ${mib(overrunBytes)}`),
    linger !== null && h("div.warn", lingering(linger)),
  ];
}

function unknownOn(subject, nodes) {
  return nodes.length > 0 && note(`${subject} on `, nameList(nodes), " is unknown.");
}
