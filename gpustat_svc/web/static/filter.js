// Applies the filter box. model/word_filter.py has the rule, and gives everything its `terms`.

import { gpuKey } from "./format.js";

const PUNCTUATION = /^[,.:;()"“”]+|[,.:;()"“”]+$/g;

/**
 * Returns the part of the state that matches: `nodes`, each with only its matching `gpus` and
 * `waiters` and with itself unfiltered as `whole`, the `keys` of those GPUs, and `events`.
 */
export function applyFilter(state, text) {
  const words = parse(text, state);
  const matches = (...parts) => words.every((word) => parts.some((part) => word.isIn(part.terms)));
  const nodes = state.nodes.flatMap((whole) => {
    const gpus = whole.gpus.filter((gpu) => matches(whole, gpu));
    const waiters = whole.waiters.filter((waiter) => matches(whole, waiter));
    // A node that is unavailable, or has lost all its GPUs, must still be found.
    return gpus.length || waiters.length || matches(whole) ? [{ ...whole, gpus, waiters, whole }] : [];
  });
  const keys = new Set(nodes.flatMap((node) => node.gpus.map((gpu) => gpuKey(node, gpu))));
  const shown = new Set(nodes.map((node) => node.address));
  const byAddress = new Map(state.nodes.map((node) => [node.address, node]));
  const events = state.events.filter((event) => {
    if (event.index === null ? shown.has(event.address) : keys.has(gpuKey(event, event))) return true;
    const { terms } = byAddress.get(event.address);
    return words.every((word) => word.isIn(terms) || word.isInText(`${event.code} ${event.message}`));
  });
  return { isActive: words.length > 0, nodes, keys, events };
}

function parse(text, { nodes, filterStates }) {
  const typed = text.toLowerCase().split(/\s+/).map((word) => word.replace(PUNCTUATION, ""));
  const things = nodes.flatMap((node) => [node, ...node.gpus, ...node.waiters]);
  const names = new Set(things.flatMap((thing) => thing.terms.names));
  return typed
    .filter(Boolean)
    .map((word) => (word === "free" && typed.includes("mig") ? "free-mig" : word))
    .map((word) => {
      if (filterStates.includes(word)) return exactWord(word, "states");
      return names.has(word) ? exactWord(word, "names") : beginning(word);
    });
}

function exactWord(word, kind) {
  const pattern = wordPattern(word, "(?![a-z0-9])");
  return { isIn: (terms) => terms[kind].includes(word), isInText: (text) => pattern.test(text) };
}

function beginning(word) {
  const pattern = wordPattern(word, "");
  const isIn = ({ states, names, text, uuid }) =>
    pattern.test([...states, ...names, text].join(" ")) || uuid.startsWith(word);
  return { isIn, isInText: (text) => pattern.test(text) };
}

function wordPattern(word, end) {
  return new RegExp(`(^|[^a-z0-9])${word.replace(/[.*+?^${}()|[\]\\]/g, "\\$&")}${end}`, "i");
}
