// Draws the summary, the free GPUs of each node, and the list of all GPUs.

import { UTILIZATION, bar } from "./charts.js";
import { h } from "./dom.js";
import {
  count,
  demand,
  duration,
  gib,
  gpuKey,
  groupBy,
  lingering,
  memory,
  name,
  total,
  unit,
  withCode,
  UNKNOWN_OWNER,
} from "./format.js";

// Beyond this many GPUs, only their detail views have charts, which keeps the page quick.
const MAX_CHARTS = 256;
const MAX_OCCUPANTS = 6;

const gpuCount = (nodes) => nodes.flatMap((node) => node.gpus).length;

/** Returns how many GPUs of these nodes are in a state, such as "free". */
export const countIn = (nodes, state) =>
  nodes.flatMap((node) => node.gpus).filter((gpu) => gpu.states.includes(state)).length;

export const mostFreeFirst = (nodes) =>
  [...nodes].sort((a, b) => countIn([b], "free") - countIn([a], "free"));

/** Returns why a node is unavailable, if it is, and the faults of the node. */
export const problemsOf = ({ problem, faults }) =>
  problem ? [{ ...problem, message: withCode(problem.message) }, ...faults] : faults;

export function summary(nodes) {
  const away = nodes.filter((node) => node.problem).length;
  const faulty = nodes.filter((node) => node.faults.length).length;
  const tag = (kind, href, words) => h(`a.tag.${kind}`, { href }, words);
  const gpuTag = (state, href) =>
    countIn(nodes, state) > 0 && tag(state, href, `${countIn(nodes, state)} ${state}`);
  return [
    h(
      "span",
      h("strong.good", `${countIn(nodes, "free")} free`),
      ` of ${gpuCount(nodes)} on ${count(nodes.length - away, "node")}`,
    ),
    gpuTag("unhealthy", "#attention"),
    gpuTag("cordoned", "#attention"),
    gpuTag("unknown", "?filter=unknown"),
    faulty > 0 && tag("unhealthy", "#attention", `${count(faulty, "node")} with a fault`),
    away > 0 && tag("unhealthy", "#attention", `${count(away, "node")} unavailable`),
  ];
}

export const shownCount = (state, shown) =>
  shown.isActive && `${shown.keys.size} of ${gpuCount(state.nodes)} shown`;

/** Returns a tile for each matching node, with a square for each of its GPUs, matching or not. */
export function overview(shown) {
  return shown.nodes.map(({ whole: node }) => {
    const [free, unknown] = [countIn([node], "free"), countIn([node], "unknown")];
    const squares = node.gpus.map((gpu) => {
      const state = ["free", "unknown"].find((each) => gpu.states.includes(each)) ?? gpu.health;
      return h(`i.${state}${shown.keys.has(gpuKey(node, gpu)) ? "" : ".filtered"}`);
    });
    const freeMig = node.gpus.flatMap((gpu) => gpu.mig).filter((device) => device.free).length;
    const more = [freeMig > 0 && ` + ${freeMig} MIG`, unknown > 0 && `, ${unknown} unknown`];
    const words = node.problem
      ? h("span.bad", node.problem.code)
      : h(free || freeMig ? "strong.good" : "span.muted", `${free} free`, more);
    const attributes = { "data-key": node.address, href: `#${encodeURIComponent(node.address)}` };
    const codes = node.faults.map((fault) => h("span.tag.unhealthy", fault.code));
    const faults = codes.length > 0 && h("span.faults", codes);
    return h("a.tile", attributes, name(node.name), words, h("span.squares", squares), faults);
  });
}

export function nodeList(nodes, state, history) {
  if (!nodes.length) return h("p.muted", "No GPU matches the filter.");
  const charts = gpuCount(nodes) <= MAX_CHARTS ? history : null;
  return nodes.map((node) =>
    h(
      "section.node",
      { "data-key": node.address, id: node.address },
      nodeHeading(node),
      problemsOf(node).map((p) => h("p.problem", h("span.tag.unhealthy", p.code), " ", p.message)),
      waiters(node),
      node.gpus.map((gpu) => gpuRow(node, gpu, state, charts)),
    ),
  );
}

function nodeHeading(node) {
  const [shown, all] = [node.gpus.length, node.whole.gpus.length];
  return h(
    "div.heading",
    h("h2", name(node.name)),
    shown < all && h("span.note", `${shown} of ${all} shown`),
    node.simulated && h("span.tag", "simulated"),
    node.recovering && h("span.tag.degraded", "waiting for lease holders"),
    node.waiterCount > 0 && h("span.tag", `${node.waiterCount} waiting`),
    h("span.muted", node.driver ? `${node.address} · driver ${node.driver}` : node.address),
  );
}

/** Returns a node's waiters, where they alone are why the filter shows that node. */
function waiters(node) {
  const line = (waiter) => h("p.waiter", name(waiter.holder), ` is waiting for ${demand(waiter)}.`);
  return node.gpus.length === 0 && node.waiters.map(line);
}

/** Returns the tags for a GPU's health and for who may use it. */
export function tags(gpu) {
  const freeMig = gpu.mig.filter((device) => device.free).length;
  const timesLeft = gpu.tenants.map((tenant) => tenant.linger).filter((seconds) => seconds !== null);
  return [
    gpu.states.map((state) => state !== "healthy" && h(`span.tag.${state}`, state)),
    gpu.processes.some((process) => process.intruder) && h("span.tag.unhealthy", "intruder"),
    gpu.tenants.some((tenant) => tenant.overrunBytes) && h("span.tag.unhealthy", "overrun"),
    gpu.tenants.some((tenant) => tenant.holder) && h("span.tag", "leased"),
    timesLeft.length > 0 && h("span.tag.degraded", lingering(Math.max(...timesLeft))),
    gpu.heldBack && h("span.tag", "held back"),
    gpu.isMig && h("span.tag", `MIG: ${freeMig} of ${gpu.mig.length} free`),
    gpu.hostMemory && gpu.availableBytes !== null && h("span.tag", `${gib(gpu.availableBytes)} to lease`),
  ];
}

function gpuRow(node, gpu, state, history) {
  return h(
    "button.gpu",
    { type: "button", "data-key": gpuKey(node, gpu), "aria-haspopup": "dialog" },
    h("span.model", h("b", gpu.index), " ", name(gpu.name)),
    h("span.memory", memory(gpu), bar(gpu.usedBytes, gpu.totalBytes)),
    h("span.load", history?.chart(node, gpu, UTILIZATION), h("span", unit(gpu.utilization, "%"))),
    h("span.sensors.muted", `${unit(gpu.celsius, " °C")} · ${unit(gpu.watts, " W")}`),
    h("span.use", tags(gpu), occupants(gpu, state)),
  );
}

function occupants(gpu, { idleAfterSeconds }) {
  const idleNote = (items) => {
    const idle = Math.min(...items.map((item) => item.idle ?? 0));
    return idle >= idleAfterSeconds && h("span.warn", ` idle ${duration(idle)}`);
  };
  const unlisted = gpu.unlistedBytes > 0 ? [{ user: UNKNOWN_OWNER, usedBytes: gpu.unlistedBytes }] : [];
  const byUser = groupBy([...gpu.processes, ...unlisted], (process) => process.user);
  const users = [...byUser].map(([user, processes]) => {
    const sizes = processes.map((process) => process.usedBytes).filter((size) => size !== null);
    const size = total(sizes.length ? sizes.reduce((a, b) => a + b) : null, sizes.length < processes.length);
    return h("span", name(user), h("span.muted", ` ${size}`), idleNote(processes));
  });
  // A pod or a lease can hold a GPU without running anything on it.
  const holders = gpu.tenants
    .filter((tenant) => (tenant.holder ? !byUser.has(tenant.user) : !gpu.processes.length))
    .map((tenant) => h("span", name(tenant.holder || tenant.workload), idleNote([tenant])));
  const all = [...users, ...holders];
  return [
    all.slice(0, MAX_OCCUPANTS),
    all.length > MAX_OCCUPANTS && h("span.muted", `and ${all.length - MAX_OCCUPANTS} more`),
    !gpu.processesKnown && !unlisted.length && h("span.muted", "processes unknown"),
  ];
}
