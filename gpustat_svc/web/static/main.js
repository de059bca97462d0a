// Polls the server, and redraws the page. A stream would take one of the six connections that a
// browser allows for each host, so a seventh tab would hang.

import { History } from "./charts.js";
import { detail } from "./detail.js";
import { update } from "./dom.js";
import { recentEvents } from "./events.js";
import { applyFilter } from "./filter.js";
import { clock, parseGpuKey } from "./format.js";
import { countIn, mostFreeFirst, nodeList, overview, shownCount, summary } from "./nodes.js";
import * as panels from "./panels.js";
import { currentView, urlOf } from "./view.js";

const POLL_MS = 1000;
const STALE_AFTER_MS = 4000;

const byId = (id) => document.getElementById(id);
const samples = new History();
let view = currentView();
let state = null;
let receivedAt = -Infinity;
let shownAt = Date.now(); // A hidden tab does not poll, so it needs a moment when it is shown again.
let isPolling = false;

async function poll() {
  if (document.hidden || isPolling) return;
  isPolling = true;
  try {
    const query = new URLSearchParams({ after: samples.lastTime, node: parseGpuKey(view.gpu).address });
    const response = await fetch(`state?${query}`, { signal: AbortSignal.timeout(STALE_AFTER_MS) });
    const body = await response.json();
    samples.add(body.history, body.state);
    state = { ...body.state, nodes: mostFreeFirst(body.state.nodes), nodeEvents: body.nodeEvents };
    const fetchedAt = Date.now();
    draw();
    receivedAt = fetchedAt; // Figures that could not be drawn must not count as new.
  } catch (error) {
    console.warn("The state could not be updated.", error); // `checkConnection` tells the user.
  }
  isPolling = false;
  checkConnection();
}

/** Hides the figures while they are old, so that nobody takes a GPU for free that no longer is. */
function checkConnection() {
  const isStale = Math.abs(Date.now() - receivedAt) > STALE_AFTER_MS;
  const since = state ? `has had no update since ${clock(receivedAt / 1000)}` : "gets no answer";
  const isLate = Math.abs(Date.now() - shownAt) > STALE_AFTER_MS;
  const message = isLate ? `This page ${since}. Reconnecting…` : "Loading…";
  document.body.classList.toggle("stale", isStale);
  for (const element of document.querySelectorAll(".connection")) update(element, isStale && message);
  document.title = isStale ? "GPUs" : `${countIn(state.nodes, "free")} free · GPUs`;
}

function draw() {
  if (!state) return;
  const shown = applyFilter(state, view.filter);
  update(byId("summary"), summary(state.nodes));
  update(byId("shown"), shownCount(state, shown));
  update(byId("overview"), state.nodes.length > 1 && overview(shown));
  update(byId("nodes"), nodeList(shown.nodes, state, samples));
  update(byId("problems"), panels.problems(state.nodes));
  update(byId("usage"), panels.usage(state, shown, view.by));
  update(byId("queue"), panels.queue(state, shown));
  update(byId("events"), recentEvents(state, shown, Boolean(view.routine)));
  drawDetail();
}

function drawDetail() {
  const dialog = byId("detail");
  if (!view.gpu) return dialog.close();
  const { title, body } = detail(view.gpu, state, samples);
  update(byId("detail-title"), title);
  update(byId("detail-body"), body);
  byId("link").href = urlOf({ gpu: view.gpu });
  if (!dialog.open) dialog.showModal();
}

/** Makes the controls and the page follow the URL. */
function showView() {
  view = currentView();
  byId("filter").value = view.filter;
  byId("routine").checked = Boolean(view.routine);
  document.querySelector(`#grouping [value=${view.by}]`).checked = true;
  draw();
  poll();
}

document.addEventListener("input", ({ target }) => {
  const by = document.querySelector("#grouping :checked").value;
  view = { ...view, filter: byId("filter").value, by, routine: byId("routine").checked ? "1" : "" };
  draw();
  if (target === byId("filter")) scrollTo(0, 0);
  history.replaceState(null, "", urlOf(view));
});
byId("nodes").addEventListener("click", (event) => {
  const gpu = event.target.closest(".gpu")?.dataset.key;
  if (gpu) {
    history.pushState({ isOpenedHere: true }, "", urlOf({ ...view, gpu }));
    showView();
  }
});
byId("close").addEventListener("click", () => byId("detail").close());
byId("detail").addEventListener("close", () => {
  if (!view.gpu || byId("detail").open) return; // The URL has changed already.
  view = { ...view, gpu: "" };
  // After a link to the details, the previous page is another site's.
  if (history.state?.isOpenedHere) history.back();
  else history.replaceState(null, "", urlOf(view));
});
addEventListener("popstate", showView);
document.addEventListener("visibilitychange", () => {
  shownAt = Date.now();
  checkConnection();
  poll();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "/" && document.activeElement !== byId("filter") && !view.gpu) {
    event.preventDefault();
    byId("filter").focus();
  }
});
setInterval(() => {
  checkConnection();
  poll();
}, POLL_MS);
checkConnection();
showView();
