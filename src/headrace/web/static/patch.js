// Brings the page in line with newly made content by changing only what differs, so that a selection, the focus,
// scrolling and an open <details> all survive. Listeners stay those of the first drawing.

// Siblings of one kind take each other's place. `data-key` says more exactly which is which.
const kind = (node) => (node instanceof Element ? `${node.nodeName} ${node.classList[0]} ${node.dataset.key}` : "");

const inUse = (node) => node.contains(getSelection().isCollapsed ? document.activeElement : getSelection().anchorNode);

export function patchChildren(parent, fresh) {
  const unused = new Set(parent.childNodes);
  const take = (fits) => {
    const found = [...unused].find(fits);
    unused.delete(found);
    return found;
  };
  const equal = fresh.map((node) => take((old) => old.isEqualNode(node)));
  const wanted = fresh.map((node, index) => equal[index] ?? patched(take((old) => kind(old) === kind(node)), node));
  unused.forEach((node) => node.remove());
  // A node that moves loses its selection and focus, so the others move round the one that has them.
  let fixed = wanted.findIndex((node) => node.parentNode === parent && inUse(node));
  if (fixed < 0 && wanted.length && wanted[(fixed = 0)] !== parent.firstChild) parent.prepend(wanted[0]);
  for (let at = fixed - 1; at >= 0; at--) if (wanted[at].nextSibling !== wanted[at + 1]) wanted[at + 1].before(wanted[at]);
  for (let at = fixed + 1; at < wanted.length; at++) if (wanted[at - 1].nextSibling !== wanted[at]) wanted[at - 1].after(wanted[at]);
}

function patched(old, fresh) {
  if (!old) return fresh;
  if (old instanceof Text) return patchText(old, fresh.data);
  for (const name of old.getAttributeNames()) if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    // The content security policy refuses a style attribute, but not the property.
    if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
  }
  if (old instanceof HTMLInputElement && old !== document.activeElement) old.value = fresh.value;
  patchChildren(old, [...fresh.childNodes]);
  return old;
}

// Only the middle that differs is replaced: "5 s ago" changes beside a path that is being copied.
function patchText(node, text) {
  const [old, most] = [node.data, Math.min(node.length, text.length)];
  let [start, end] = [0, 0];
  while (start < most && old[start] === text[start]) start++;
  while (start + end < most && old.at(-1 - end) === text.at(-1 - end)) end++;
  node.replaceData(start, old.length - start - end, text.slice(start, text.length - end));
  return node;
}
