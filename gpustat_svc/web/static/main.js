// Polls the server, and redraws the page. A stream would take one of the six connections that a
// browser allows for each host, so a seventh tab would hang.

import { History } from "./charts.js";
import { detail } from "./detail.js";
import { h, update } from "./dom.js";
import { applyFilter } from "./filter.js";
import { name } from "./format.js";
import { freeCount, gpuKey, nodeList, overview, summary } from "./nodes.js";
import * as panels from "./panels.js";

const POLL_MS = 1000;
const STALE_AFTER_MS = 4000;

const byId = (id) => document.getElementById(id);
const history = new History();
let state = null;
let receivedAt = Date.now();
let shownAt = Date.now(); // A hidden tab does not poll, so it needs a moment when it is shown again.
let selected = null; // The key of the GPU in the detail view.

async function poll() {
  try {
    if (!document.hidden) {
      const signal = AbortSignal.timeout(STALE_AFTER_MS);
      const body = await (await fetch(`state?after=${history.lastTime}`, { signal })).json();
      history.add(body.history, body.state);
      [state, receivedAt] = [body.state, Date.now()];
      draw();
    }
  } catch (error) {
    console.warn("The state could not be updated.", error); // `checkConnection` tells the user.
  }
  setTimeout(poll, POLL_MS);
}

/** Hides the figures while they are old, so that nobody takes a GPU for free that no longer is. */
function checkConnection() {
  const isStale = Date.now() - receivedAt > STALE_AFTER_MS;
  document.body.classList.toggle("stale", isStale);
  byId("connection").hidden = !isStale || Date.now() - shownAt < STALE_AFTER_MS;
  if (isStale) {
    const time = new Date(receivedAt).toLocaleTimeString();
    update(byId("connection"), `This page has had no update since ${time}. Reconnecting…`);
    document.title = "GPUs";
  }
}

function draw() {
  if (!state) return;
  const { nodes, events } = applyFilter(state, byId("filter").value);
  const grouping = document.querySelector("#grouping :checked").value;
  const listed = events.filter((event) => byId("routine").checked || !event.routine);
  document.title = `${freeCount(state.nodes)} free · GPUs`;
  update(byId("summary"), summary(state.nodes));
  update(byId("overview"), state.nodes.length > 1 && overview(state.nodes));
  update(byId("nodes"), nodeList(nodes, state, history));
  update(byId("problems"), panels.problems(state.nodes));
  update(byId("usage"), panels.usage(nodes, grouping));
  update(byId("queue"), panels.queue(nodes));
  update(byId("events"), panels.events(listed, state.eventsMissing));
  if (selected) drawDetail();
  checkConnection();
}

function drawDetail() {
  for (const node of state.nodes) {
    const gpu = node.gpus.find((each) => gpuKey(node, each) === selected);
    if (gpu) {
      update(byId("detail-title"), name(node.name), ` GPU ${gpu.index}`);
      update(byId("detail-body"), detail(node, gpu, state, history));
      return;
    }
  }
  update(byId("detail-body"), h("p.bad", "This GPU's node is unavailable."));
}

byId("nodes").addEventListener("click", (event) => {
  selected = event.target.closest(".gpu")?.dataset.key;
  if (selected) {
    drawDetail();
    byId("detail").showModal();
  }
});
byId("close").addEventListener("click", () => byId("detail").close());
byId("detail").addEventListener("close", () => (selected = byId("detail").open ? selected : null));
document.addEventListener("input", draw);
document.addEventListener("visibilitychange", () => {
  shownAt = Date.now();
  checkConnection();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "/" && document.activeElement !== byId("filter") && !selected) {
    event.preventDefault();
    byId("filter").focus();
  }
});
setInterval(checkConnection, POLL_MS);
poll();
