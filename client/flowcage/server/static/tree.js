// @ts-check
/// <reference lib="dom" />
// Makes the document match a tree from the server. Text only ever becomes a text node, and a node that is still
// wanted stays, with its focus, its scroll position and whether it is unfolded.

/** @typedef {[string, Record<string, string>, (string | Tree)[]]} Tree */

const SVG = "http://www.w3.org/2000/svg";
/** @type {WeakMap<Node, string>} */
const keys = new WeakMap();

/**
 * @param {Element} parent
 * @param {(string | Tree)[]} children
 */
export function patchChildren(parent, children) {
  const wanted = keyed(children);
  /** @type {Map<string, ChildNode>} */
  const kept = new Map();
  for (const node of Array.from(parent.childNodes)) {
    const key = keys.get(node) ?? "";
    if (wanted.has(key)) kept.set(key, node);
    else node.remove();
  }
  let next = parent.firstChild;
  for (const [key, child] of wanted) {
    const node = kept.get(key) ?? create(parent, child);
    keys.set(node, key);
    if (typeof child !== "string") patch(/** @type {Element} */ (node), child, !kept.has(key));
    else if (node.nodeValue !== child) node.nodeValue = child;
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/**
 * A child is known by its `data-key`, or else by its name, its first class and its place among its like.
 * @param {(string | Tree)[]} children
 */
function keyed(children) {
  /** @type {Map<string, number>} */
  const counts = new Map();
  return new Map(children.map((child) => {
    const kind = typeof child === "string"
      ? "text"
      : `${child[0]} ${child[1]["data-key"] ?? child[1].class?.split(" ")[0]}`;
    counts.set(kind, (counts.get(kind) ?? 0) + 1);
    return [`${counts.get(kind)} ${kind}`, child];
  }));
}

/**
 * @param {Element} parent
 * @param {string | Tree} child
 */
function create(parent, child) {
  if (typeof child === "string") return document.createTextNode(child);
  const isDrawn = child[0] === "svg" || parent.namespaceURI === SVG;
  return isDrawn ? document.createElementNS(SVG, child[0]) : document.createElement(child[0]);
}

/**
 * @param {Element} element
 * @param {Tree} tree
 * @param {boolean} isNew
 */
function patch(element, [, attributes, children], isNew) {
  if (!isNew && "data-fixed" in attributes) return;
  for (const name of element.getAttributeNames()) {
    if (!(name in attributes) && name !== "open") element.removeAttribute(name);
  }
  for (const [name, value] of Object.entries(attributes)) {
    if ((isNew || name !== "open") && element.getAttribute(name) !== value) element.setAttribute(name, value);
  }
  patchChildren(element, children);
}
