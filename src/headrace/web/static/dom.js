// The parts that pages are made of. A string always becomes a text node: nothing here parses markup.

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(element.style, value);
    else if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== null && value !== undefined && value !== false) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

export const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

// h("p.muted", {title: "..."}, "text", otherElement). The attributes may be left out.
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  return filled(document.createElement(tag), { class: classes.join(" ") || null, ...attributes }, rest);
}

export const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export function url(path, parameters = {}) {
  const given = Object.entries(parameters).filter(([, value]) => value || value === 0);
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

// An error has the `status` of the answer, or is `unanswered`.
export async function api(path, parameters) {
  // The page's own address may hold a login, which fetch refuses.
  const address = new URL(url(`api/${path}`, parameters), location.origin + location.pathname);
  let response, text;
  try {
    response = await fetch(address, { signal: AbortSignal.timeout(60_000) });
    text = await response.text();
  } catch (error) {
    throw Object.assign(new Error(error.message), { unanswered: true });
  }
  const body = response.headers.get("content-type")?.includes("json") ? JSON.parse(text) : null;
  if (response.ok && body) return body;
  const message = body?.error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message.charAt(0).toUpperCase() + message.slice(1)), { status: response.status });
}

// Tells an element from its siblings when the page is drawn again.
export function keyed(key, element) {
  element.dataset.key = key;
  return element;
}

export const link = (path, parameters, ...children) => h("a", { href: url(path, parameters) }, children);
export const card = (title, ...children) => h("section.card", { "data-key": title }, title && h("h2", title), children);
export const muted = (...children) => h("p.muted", children);
export const pill = (tone, text) => h(`span.pill.${tone}`, text);

export const heading = (title, badge, ...notes) =>
  h("div.heading", h("div.title", h("h1", title), badge), notes.length > 0 && muted(notes));

export const tiles = (figures) =>
  h("dl.tiles", Object.entries(figures).map(([name, value]) => h("div", h("dt", name), h("dd", value))));

export const pairs = (entries) =>
  h("dl.pairs", Object.entries(entries).map(([name, value]) => keyed(name, h("div", h("dt", name), h("dd", value)))));

export const empty = (title, text, command) =>
  h("section.card.empty", h("h2", title), muted(text), command && h("code.command", command));

// What a remedy has in backticks is to be copied.
const withCode = (text) => text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? h("code.copied", part) : part));

export const finding = ({ verdict, problem, remedy, command }) =>
  h(
    `div.finding.${verdict}`,
    { "data-key": command ?? remedy },
    h("p.problem", problem),
    remedy && h("p", withCode(remedy)),
    command && h("code.command", command),
  );

// A heading that starts with ">" is a column of numbers. On a phone, a `wide` table shows each row as a block.
export function grid(headings, rows, { wide = false } = {}) {
  const names = headings.map((name) => name.replace(">", ""));
  const kind = (index) => (headings[index].startsWith(">") ? ".number" : "");
  const cell = (value, index) => h(`td${kind(index)}`, { "data-label": names[index] }, value);
  return h(
    wide ? "table.wide" : "table",
    h("thead", h("tr", names.map((name, index) => h(`th${kind(index)}`, name)))),
    h("tbody", rows.map((row) => row.map(cell)).map((cells) => keyed(cells[0].firstChild?.textContent, h("tr", cells)))),
  );
}
