// Draws everything that is known about one GPU.

import { MEMORY, UTILIZATION } from "./charts.js";
import { h } from "./dom.js";
import { gpuEvents } from "./events.js";
import { duration, gib, memory, name, note, parseGpuKey, table, unit } from "./format.js";
import { problemsOf, tags } from "./nodes.js";
import { conditionsOf, holder, leasedSize, problem } from "./panels.js";

/** Returns the `title` and the `body` for a GPU's key, or says why there is no such GPU now. */
export function detail(key, state, history) {
  const { address, index } = parseGpuKey(key);
  const node = state.nodes.find((each) => each.address === address);
  if (!node)
    return { title: "Unknown GPU", body: note("The link names a node that this page does not show.") };
  const gpu = node.gpus.find((each) => each.index === index);
  const problems = [
    ...problemsOf(node).map((each) => problem("Node", each, "unhealthy")),
    ...(gpu ? conditionsOf(gpu) : []).map((each) => problem(null, each, gpu.health)),
  ];
  const body = [
    gpu && h("p.use", name(gpu.name), tags(gpu), h("code.muted", gpu.uuid)),
    !gpu && note(node.problem ? "This GPU's node is unavailable." : "The node does not list this GPU."),
    problems.length > 0 && h("ul", problems),
    gpu && [
      charts(node, gpu, state, history),
      facts(gpu),
      migDevices(gpu),
      leases(node, gpu),
      processes(gpu),
    ],
    h("h3", "Recent events"),
    gpuEvents(state, node, index, gpu?.uuid),
  ];
  return { title: [name(node.name), ` GPU ${index}`], body };
}

function charts(node, gpu, state, history) {
  const chart = (title, value, series, top, bottom) =>
    h(
      "figure",
      h("figcaption", `${title} `, h("b", value)),
      h("div.scale.muted", h("span", top), h("span", bottom)),
      history.chart(node, gpu, series),
      h("div.axis.muted", h("span", `${duration(state.historySeconds)} ago`), h("span", "now")),
    );
  return h(
    "div.charts",
    chart("Utilization", unit(gpu.utilization, "%"), UTILIZATION, "100%", "0%"),
    chart("Memory", memory(gpu), MEMORY, gib(gpu.totalBytes), "0"),
  );
}

function facts(gpu) {
  const values = {
    Temperature: unit(gpu.celsius, " °C"),
    Power: `${unit(gpu.watts, " W")} of ${unit(gpu.limitWatts, " W")}`,
    "Tensor cores": unit(gpu.tensor, "%"),
    // Only the devices of a GPU in MIG mode can be leased.
    "Left to lease": gpu.isMig ? "by MIG device" : gib(gpu.availableBytes),
  };
  return h(
    "dl",
    Object.entries(values).map(([term, value]) => h("div", h("dt.muted", term), h("dd", value))),
  );
}

function migDevices(gpu) {
  const rows = gpu.mig.map((device) => [
    [device.profile, device.free && [" ", h("span.tag.free", "free")]],
    memory(device),
    gib(device.availableBytes),
  ]);
  return rows.length > 0 && [h("h3", "MIG devices"), table(["Profile", "Memory>", "Left to lease>"], rows)];
}

function leases(node, gpu) {
  const rows = gpu.tenants.map((tenant) => [
    [
      tenant.holder && holder(tenant),
      tenant.workload && h("div", name(tenant.workload)),
      tenant.mig && h("div.muted", `MIG ${tenant.mig}`),
    ],
    tenant.holder && leasedSize(tenant),
    gib(tenant.usedBytes),
    tenant.holder && duration(tenant.age),
    tenant.idle !== null && duration(tenant.idle),
  ]);
  const caveat = node.recovering && note("The server is waiting for lease holders, so some may be missing.");
  const list = rows.length > 0 && table(["Holder", "Leased>", "Used>", "Held>", "Idle>"], rows);
  return (caveat || list) && [h("h3", "Leases, pods and jobs"), caveat, list];
}

function processes(gpu) {
  const rows = gpu.processes.map((process) => [
    [
      name(process.name),
      process.intruder && [" ", h("span.tag.unhealthy", "intruder")],
      h("div.muted", `PID ${process.pid}, `, name(process.user)),
      process.workload && h("div.muted", name(process.workload)),
    ],
    gib(process.usedBytes),
    unit(process.utilization, "%"),
    duration(process.age),
    !process.utilization && duration(process.idle),
  ]);
  const parts = [
    rows.length > 0 && table(["Process", "Memory>", "SM>", "Age>", "Idle>"], rows),
    !gpu.processesKnown && note("The driver did not list them."),
    gpu.unlistedBytes > 0 && note(`The listed processes do not account for ${gib(gpu.unlistedBytes)}.`),
  ];
  return [h("h3", "Processes"), parts.some(Boolean) ? parts : h("p.muted", "None.")];
}
