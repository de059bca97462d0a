// Builds elements and updates them in place. Strings only ever become text, never markup.

const SVG_TAGS = new Set(["svg", "path", "title"]);

/** Returns an element. `spec` is a tag with classes, such as "p.muted". Absent values are skipped. */
export function h(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) element.setAttribute("class", classes.join(" "));
  if (children[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(children.shift())) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

/** Gives an element new children, but keeps those that match, with their focus and selection. */
export function update(element, ...children) {
  const wanted = present(children).map((child) => (child instanceof Node ? child : new Text(child)));
  const keys = new Set(wanted.map(keyOf));
  const byKey = new Map([...element.children].filter(keyOf).map((old) => [keyOf(old), old]));
  for (const [key, old] of byKey) {
    if (!keys.has(key)) old.remove();
  }
  const focused = document.activeElement;
  let old = element.firstChild;
  for (const child of wanted) {
    const moved = byKey.get(keyOf(child));
    if (moved && moved !== old) {
      old = element.insertBefore(moved, old);
      if (moved.contains(focused)) focused.focus({ preventScroll: true }); // Moving it took that away.
    }
    if (old?.nodeName === child.nodeName && keyOf(old) === keyOf(child)) {
      patch(old, child);
      old = old.nextSibling;
    } else {
      element.insertBefore(child, old);
    }
  }
  while (old) {
    const next = old.nextSibling;
    old.remove();
    old = next;
  }
}

function patch(old, child) {
  if (old.isEqualNode(child)) return;
  if (old.nodeType === Node.TEXT_NODE) {
    old.data = child.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!child.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of child.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  update(old, [...child.childNodes]);
}

function keyOf(node) {
  return node.dataset?.key;
}

function present(children) {
  return children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");
}
