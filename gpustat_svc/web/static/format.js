// Formats values. An unknown one is null, and is shown as a dash, never as zero.

import { h } from "./dom.js";

export const UNKNOWN_OWNER = "unknown";
const DASH = "–";
const GIB = 2 ** 30;
const MAX_LISTED_NAMES = 4;

export const gpuKey = (node, gpu) => `${node.address}/${gpu.index}`;

export function parseGpuKey(key) {
  const [, address = "", index] = key.match(/^(.*)\/(\d+)$/) ?? [];
  return { address, index: Number(index) };
}

export const gib = (bytes) => (bytes === null ? DASH : `${(bytes / GIB).toFixed(1)} GiB`);
export const mib = (bytes) => `${Math.floor(bytes / 2 ** 20).toLocaleString("en")} MiB`;
export const unit = (value, suffix) => (value === null ? DASH : `${Math.round(value)}${suffix}`);
export const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;

export function memory({ usedBytes, totalBytes, hostMemory }) {
  if (usedBytes === null) return DASH;
  return `${hostMemory ? "host " : ""}${(usedBytes / GIB).toFixed(1)} / ${gib(totalBytes)}`;
}

export function duration(seconds) {
  if (seconds === null) return DASH;
  if (seconds >= 2 * 86400) return `${Math.floor(seconds / 86400)} d`;
  if (seconds >= 3600) return `${Math.floor(seconds / 3600)} h`;
  return seconds >= 60 ? `${Math.floor(seconds / 60)} min` : `${Math.max(0, Math.floor(seconds))} s`;
}

export const lingering = (seconds) => `lingering (${duration(seconds)} left)`;

export const demand = ({ gpuCount, bytes }) => `${gpuCount} × ${bytes === null ? "whole" : gib(bytes)}`;

const TIME = { hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" };
const DATE_AND_TIME = { month: "short", day: "numeric", ...TIME };
const THIS_YEAR = new Intl.DateTimeFormat([], DATE_AND_TIME);
const OTHER_YEAR = new Intl.DateTimeFormat([], { ...DATE_AND_TIME, year: "numeric" });

export function clock(seconds) {
  const date = new Date(seconds * 1000);
  return (date.getFullYear() === new Date().getFullYear() ? THIS_YEAR : OTHER_YEAR).format(date);
}

/** Returns a sum of memory, which is only a lower bound if some of its parts are unknown. */
export const total = (bytes, isPartial) => (isPartial && bytes !== null ? "≥ " : "") + gib(bytes);

/** Returns a map from each key to the items that have it. */
export function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    if (!groups.has(keyOf(item))) groups.set(keyOf(item), []);
    groups.get(keyOf(item)).push(item);
  }
  return groups;
}

/** Returns a name that others chose, isolated so that it cannot reverse the text around it. */
export const name = (text) => h("bdi", text || DASH);

/** Returns the names of the first few nodes, such as "a, b and 3 more". */
export function nameList(nodes) {
  const names = nodes
    .slice(0, MAX_LISTED_NAMES)
    .map((node, position) => [position > 0 && ", ", name(node.name)]);
  return [names, nodes.length > names.length && ` and ${nodes.length - names.length} more`];
}

/** Returns a sentence about what a list or a figure leaves out. */
export const note = (...words) => h("p.note", words);

/** Returns the program's own advice, with the commands that it has in backticks set as code. */
export const withCode = (text) =>
  text.split("`").map((part, position) => (position % 2 ? h("code", part) : part));

/** Returns a table. A header that ends in ">" marks a column of numbers. */
export function table(headers, rows) {
  const kind = (column) => (headers[column].endsWith(">") ? ".number" : "");
  const head = headers.map((header, column) => h(`th${kind(column)}`, header.replace(/>$/, "")));
  const body = rows.map((row) =>
    h(
      "tr",
      row.map((cell, column) => h(`td${kind(column)}`, cell)),
    ),
  );
  return h("table", h("thead", h("tr", head)), h("tbody", body));
}
