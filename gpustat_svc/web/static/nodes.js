// Draws the summary, the free GPUs of each node, and the list of all GPUs.

import { UTILIZATION, bar } from "./charts.js";
import { h } from "./dom.js";
import { count, duration, gib, groupBy, lingering, memory, name, sumBytes, unit } from "./format.js";

// Beyond this many GPUs, only their detail views have charts, which keeps the page quick.
const MAX_CHARTS = 256;

export const gpuKey = (node, gpu) => `${node.address}/${gpu.index}`;
export const freeCount = (nodes) => nodes.flatMap((node) => node.gpus).filter((g) => g.free).length;

/** Returns why a node is unavailable, if it is, and the faults of the node. */
export const problemsOf = (node) => [node.problem, ...node.faults].filter(Boolean);

export function summary(nodes) {
  const gpus = nodes.flatMap((node) => node.gpus);
  const unhealthy = gpus.filter((gpu) => gpu.health === "unhealthy").length;
  const away = nodes.filter((node) => node.problem).length;
  const faulty = nodes.filter((node) => node.faults.length).length;
  return [
    h(
      "span",
      h("strong.good", `${freeCount(nodes)} free`),
      ` of ${gpus.length} on ${count(nodes.length - away, "node")}`,
    ),
    unhealthy > 0 && h("a.tag.unhealthy", { href: "#attention" }, `${unhealthy} unhealthy`),
    faulty > 0 && h("a.tag.unhealthy", { href: "#attention" }, `${count(faulty, "node")} with a fault`),
    away > 0 && h("a.tag.unhealthy", { href: "#attention" }, `${count(away, "node")} unavailable`),
  ];
}

/** Returns a tile for each node, with a square for each GPU. */
export function overview(nodes) {
  return nodes.map((node) => {
    const free = freeCount([node]);
    const squares = node.gpus.map((gpu) => h(`i.${gpu.free ? "free" : gpu.health}`));
    const words = node.problem
      ? h("span.bad", node.problem.code)
      : h(free ? "strong.good" : "span.muted", `${free} free`);
    const attributes = { "data-key": node.address, href: `#${encodeURIComponent(node.address)}` };
    const codes = node.faults.map((fault) => h("span.tag.unhealthy", fault.code));
    const faults = codes.length > 0 && h("span.faults", codes);
    return h("a.tile", attributes, name(node.name), words, h("span.squares", squares), faults);
  });
}

export function nodeList(nodes, state, history) {
  if (!nodes.length) return h("p.muted", "No GPU matches the filter.");
  const charts = nodes.flatMap((node) => node.gpus).length <= MAX_CHARTS ? history : null;
  return nodes.map((node) =>
    h(
      "section.node",
      { "data-key": node.address, id: node.address },
      h(
        "div.heading",
        h("h2", name(node.name)),
        node.simulated && h("span.tag", "simulated"),
        node.recovering && h("span.tag.degraded", "waiting for lease holders"),
        h("span.muted", node.driver ? `${node.address} · driver ${node.driver}` : node.address),
      ),
      problemsOf(node).map((p) => h("p.problem", h("span.tag.unhealthy", p.code), " ", p.message)),
      node.gpus.map((gpu) => gpuRow(node, gpu, state, charts)),
    ),
  );
}

/** Returns the tags for a GPU's health and for who may use it. */
export function tags(gpu) {
  const freeMig = gpu.mig.filter((device) => device.free).length;
  const timesLeft = gpu.tenants.map((tenant) => tenant.linger).filter((seconds) => seconds !== null);
  return [
    gpu.free && h("span.tag.free", "free"),
    gpu.health !== "healthy" && h(`span.tag.${gpu.health}`, gpu.health),
    gpu.processes.some((process) => process.intruder) && h("span.tag.unhealthy", "intruder"),
    gpu.tenants.some((tenant) => tenant.overrunBytes) && h("span.tag.unhealthy", "overrun"),
    gpu.tenants.some((tenant) => tenant.holder) && h("span.tag", "leased"),
    timesLeft.length > 0 && h("span.tag.degraded", lingering(Math.max(...timesLeft))),
    gpu.heldBack && h("span.tag", "held back"),
    gpu.mig.length > 0 && h("span.tag", `MIG: ${freeMig} of ${gpu.mig.length} free`),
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
  // A pod or a lease can hold a GPU without running anything on it.
  if (!gpu.processes.length) {
    return gpu.tenants.map((t) => h("span", name(t.holder || t.workload), idleNote([t])));
  }
  return [...groupBy(gpu.processes, (process) => process.user)].map(([user, processes]) =>
    h("span", name(user), h("span.muted", ` ${gib(sumBytes(processes))}`), idleNote(processes)),
  );
}
