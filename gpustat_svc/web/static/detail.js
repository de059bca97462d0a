// Draws everything that is known about one GPU.

import { MEMORY, UTILIZATION } from "./charts.js";
import { h } from "./dom.js";
import { duration, gib, memory, name, table, unit } from "./format.js";
import { tags } from "./nodes.js";
import { events, problem } from "./panels.js";

export function detail(node, gpu, state, history) {
  const chart = (title, series) =>
    h(
      "figure",
      h("figcaption", title),
      history.chart(node, gpu, series),
      h("div.axis.muted", h("span", `${duration(state.historySeconds)} ago`), h("span", "now")),
    );
  const facts = {
    Temperature: unit(gpu.celsius, " °C"),
    Power: `${unit(gpu.watts, " W")} of ${unit(gpu.limitWatts, " W")}`,
    "Tensor cores": unit(gpu.tensor, "%"),
    "Left to lease": gib(gpu.availableBytes),
  };
  const mig = gpu.mig.map((device) => [device.profile, memory(device), device.free && "free"]);
  return [
    h("p.use", name(gpu.name), tags(gpu), h("code.muted", gpu.uuid)),
    node.faults.length > 0 && h("ul", node.faults.map((f) => problem("Node", f, "unhealthy"))),
    gpu.conditions.length > 0 && h("ul", gpu.conditions.map((c) => problem(null, c, gpu.health))),
    h(
      "div.charts",
      chart(["Utilization ", h("b", unit(gpu.utilization, "%"))], UTILIZATION),
      chart(["Memory ", h("b", memory(gpu))], MEMORY),
    ),
    h("dl", Object.entries(facts).map(([term, value]) => h("div", h("dt.muted", term), h("dd", value)))),
    mig.length > 0 && [h("h3", "MIG devices"), table(["Profile", "Memory>", "State"], mig)],
    h("h3", "Processes"),
    processes(gpu),
    h("h3", "Recent events"),
    events(state.events.filter((e) => e.address === node.address && e.index === gpu.index)),
  ];
}

function processes(gpu) {
  if (!gpu.processes.length) {
    return h("p.muted", gpu.processesKnown ? "None." : "The driver did not list them.");
  }
  const rows = gpu.processes.map((process) => [
    [
      name(process.name),
      process.intruder && [" ", h("span.tag.unhealthy", "intruder")],
      h("div.muted", `PID ${process.pid}`),
      process.workload && h("div.muted", name(process.workload)),
    ],
    name(process.user),
    gib(process.usedBytes),
    unit(process.utilization, "%"),
    duration(process.age),
    !process.utilization && duration(process.idle),
  ]);
  return table(["Process", "User", "Memory>", "SM>", "Age>", "Idle>"], rows);
}
