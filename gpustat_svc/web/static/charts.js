// Draws bars, and each GPU's last minutes.

import { h } from "./dom.js";

export const UTILIZATION = 0;
export const MEMORY = 1;
// Samples that are further apart than this have a gap between them.
const MAX_STEP_SECONDS = 5;

export function bar(part, whole) {
  const percent = whole ? Math.min(100, (100 * part) / whole).toFixed(1) : 0;
  return drawing("svg.bar", h("path", { d: `M0 0H${percent}V100H0Z` }));
}

/** The samples of all GPUs, oldest first. */
export class History {
  #samples = [];
  #start = 0;
  #seconds = 1;

  get lastTime() {
    return this.#samples.at(-1)?.time ?? 0;
  }

  add(samples, { time, historySeconds }) {
    [this.#start, this.#seconds] = [time - historySeconds, historySeconds];
    // The server's clock begins anew when its machine reboots.
    const old = this.lastTime > time + MAX_STEP_SECONDS ? [] : this.#samples;
    this.#samples = [...old, ...samples].filter((sample) => sample.time >= this.#start);
  }

  /** Returns a chart from 0 to 100%, in which unknown values leave gaps. */
  chart(node, gpu, series) {
    const runs = [];
    let lastTime = -Infinity;
    for (const { time, nodes } of this.#samples) {
      const value = nodes[node.address]?.[gpu.index]?.[series] ?? null;
      if (value === null) {
        lastTime = -Infinity;
        continue;
      }
      if (time - lastTime > MAX_STEP_SECONDS) runs.push([]);
      runs.at(-1).push([((100 * (time - this.#start)) / this.#seconds).toFixed(1), 100 - value]);
      lastTime = time;
    }
    const lines = runs.map((points) => `M${points.join(" ")}`);
    const areas = runs.map((points, n) => `${lines[n]}V100H${points[0][0]}Z`);
    const paths = [h("path.area", { d: areas.join("") }), h("path.line", { d: lines.join("") })];
    return drawing("svg.chart", paths);
  }
}

function drawing(spec, paths) {
  return h(spec, { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true }, paths);
}
