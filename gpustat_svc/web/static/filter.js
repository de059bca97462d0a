// Applies the filter box. model/word_filter.py has the rule, and gives everything its `terms`.

import { gpuKey } from "./format.js";

const WORD_END = "(?![a-z0-9])";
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
  const typed = text
    .toLowerCase()
    .split(/\s+/)
    .map((word) => word.replace(PUNCTUATION, ""))
    .filter(Boolean);
  const words = typed.map((word) => (word === "free" && typed.includes("mig") ? "free-mig" : word));
  const things = nodes.flatMap((node) => [node, ...node.gpus, ...node.waiters]);
  const isKnown = (word, kind) => things.some((thing) => thing.terms[kind].includes(word));
  const pairs = words.slice(1).map((second, position) => [words[position], second]);
  return words.map((word) => {
    const kind = filterStates.includes(word)
      ? "states"
      : ["names", "model"].find((each) => isKnown(word, each));
    const pattern = wordPattern(word, kind ? WORD_END : "");
    const phrases = pairs
      .filter((pair) => pair.includes(word))
      .map((pair) => wordPattern(pair.join(" "), WORD_END));
    const isAloneIn = (terms) =>
      kind
        ? terms[kind].includes(word)
        : pattern.test([terms.states, terms.names, terms.model, terms.text].join(" ")) ||
          terms.uuid.startsWith(word);
    return {
      isIn: (terms) => isAloneIn(terms) || phrases.some((phrase) => phrase.test(terms.text)),
      isInText: (message) => pattern.test(message),
    };
  });
}

function wordPattern(word, end) {
  return new RegExp(`(^|[^a-z0-9])${word.replace(/[.*+?^${}()|[\]\\]/g, "\\$&")}${end}`, "i");
}
