// Keeps the user's choices in the URL, so that a reload, a link and the Back button all keep them.

const DEFAULTS = { filter: "", by: "owner", routine: "", gpu: "" };

/** Returns the choices in the URL. `gpu` is the key of the GPU whose details are open. */
export function currentView() {
  const query = new URLSearchParams(location.search);
  const view = { ...DEFAULTS, ...Object.fromEntries(query) };
  return { ...view, by: view.by === "workload" ? view.by : DEFAULTS.by };
}

/** Returns the relative URL of a view, which names only what differs from the defaults. */
export function urlOf(view) {
  const names = Object.keys(DEFAULTS).filter((name) => name in view && view[name] !== DEFAULTS[name]);
  const query = new URLSearchParams(names.map((name) => [name, view[name]])).toString();
  return query ? `?${query}` : location.pathname;
}
