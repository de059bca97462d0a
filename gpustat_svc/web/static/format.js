// Formats values. An unknown one is null, and is shown as a dash, never as zero.

import { h } from "./dom.js";

const DASH = "–";
const GIB = 2 ** 30;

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

const CLOCK = new Intl.DateTimeFormat([], { weekday: "short", hour: "2-digit", minute: "2-digit" });
export const clock = (seconds) => CLOCK.format(seconds * 1000);

/** Returns the memory of those processes or holdings whose memory is known, or null if none's is. */
export function sumBytes(items) {
  const sizes = items.map((item) => item.usedBytes).filter((size) => size !== null);
  return sizes.length ? sizes.reduce((a, b) => a + b) : null;
}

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

/** Returns a table. A header that ends in ">" marks a column of numbers. */
export function table(headers, rows) {
  const kind = (column) => (headers[column].endsWith(">") ? ".number" : "");
  const head = headers.map((header, column) => h(`th${kind(column)}`, header.replace(/>$/, "")));
  const body = rows.map((row) => h("tr", row.map((cell, column) => h(`td${kind(column)}`, cell))));
  return h("table", h("thead", h("tr", head)), h("tbody", body));
}
