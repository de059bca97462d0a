// Applies the filter box. Each of its words must begin a word of a GPU, its node or its users.

/** Returns the nodes with only their matching GPUs, and the events that concern those or their nodes. */
export function applyFilter({ nodes, events }, text) {
  const patterns = text.toLowerCase().split(/\s+/).filter(Boolean).map(wordPattern);
  if (!patterns.length) return { nodes, events };
  const matches = (...words) => {
    const joined = words.flat(Infinity).join(" ").toLowerCase();
    return patterns.every((pattern) => pattern.test(joined));
  };
  const kept = nodes.flatMap((node) => {
    const own = [node.name, node.address, node.faults.map((fault) => [fault.code, "fault"])];
    if (node.problem) return matches(own, node.problem.code, "unavailable") ? [node] : [];
    const gpus = node.gpus.filter((gpu) => matches(own, gpuWords(gpu)));
    // A node that has lost all its GPUs must still be found.
    return gpus.length || (node.faults.length && matches(own)) ? [{ ...node, gpus }] : [];
  });
  const shown = new Set(kept.flatMap((node) => node.gpus.map((gpu) => `${node.address}/${gpu.index}`)));
  const addresses = new Set(kept.map((node) => node.address));
  const isShown = (e) => (e.index === null ? addresses.has(e.address) : shown.has(`${e.address}/${e.index}`));
  const concerns = (e) => isShown(e) || matches(e.node, e.code, e.message);
  return { nodes: kept, events: events.filter(concerns) };
}

function gpuWords(gpu) {
  return [
    gpu.name,
    gpu.health,
    gpu.free ? "free" : "",
    gpu.conditions.map((condition) => condition.code),
    gpu.processes.map((process) => [process.pid, process.name, process.user, process.workload]),
    gpu.tenants.map((tenant) => [tenant.holder, tenant.user, tenant.workload]),
  ];
}

function wordPattern(word) {
  return new RegExp(`(^|[^a-z0-9])${word.replace(/[.*+?^${}()|[\]\\]/g, "\\$&")}`);
}
