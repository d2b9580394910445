// Builds the page. Strings only ever become text nodes, and the content policy forbids parsing any as HTML.

/** @typedef {Record<string, string | number | boolean | undefined | ((event: any) => unknown)>} Attributes */

/**
 * Replaces what is in an element.
 * @template {Element} E
 * @param {E} element
 * @param {...Child} children
 */
export function fill(element, ...children) {
  /** @type {(child: Child) => (Node | string)[]} */
  const flat = (child) => (Array.isArray(child) ? child.flatMap(flat) : child ? [child] : []);
  element.replaceChildren(...flat(children));
  return element;
}

/**
 * Like `fill`, but keeps each child that has not changed, so that focus and selected text survive.
 * @param {Element} element
 * @param {...Child} children
 */
export function refresh(element, ...children) {
  const [old, next] = [[...element.childNodes], [...fill(document.createElement("div"), ...children).childNodes]];
  for (const [at, child] of next.entries()) {
    if (!old[at]) element.append(child);
    else if (!old[at].isEqualNode(child)) old[at].replaceWith(child);
  }
  for (const surplus of old.slice(next.length)) surplus.remove();
}

/**
 * @template {Element} E
 * @param {E} element
 * @param {Attributes} attributes A function listens for the event of its key's name.
 * @param {Child[]} children
 */
function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, (event) => attempt(() => value(event)));
    else if (value !== undefined && value !== false) element.setAttribute(name, value === true ? "" : String(value));
  }
  return fill(element, ...children);
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} attributes
 * @param {...Child} children
 */
export const h = (tag, attributes = {}, ...children) => build(document.createElement(tag), attributes, children);

/**
 * @template {keyof SVGElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} attributes
 * @param {...Child} children
 */
export const svg = (tag, attributes = {}, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** @param {unknown} error */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));

/**
 * Shows a failure, unless it only means that the user has moved on.
 * @param {() => unknown} work
 */
export async function attempt(work) {
  try {
    await work();
  } catch (error) {
    if (!(error instanceof DOMException && error.name === "AbortError")) toast(prose(messageOf(error)), "bad");
  }
}

export const toasts = h("div", { class: "toasts", role: "status" });

/**
 * @param {Child} message
 * @param {"good" | "bad"} tone
 */
export function toast(message, tone = "good") {
  const note = toasts.appendChild(h("p", { class: `toast ${tone}` }, message));
  setTimeout(() => note.remove(), tone === "good" ? 6000 : 12000);
}

/**
 * @param {string} title
 * @param {Child} body
 * @param {string} verb
 * @param {"primary" | "danger"} tone
 * @returns {Promise<boolean>}
 */
export function confirmed(title, body, verb, tone = "primary") {
  /** @type {HTMLElement[]} */
  const buttons = [
    h("button", { autofocus: true, click: () => dialog.close() }, "Cancel"),
    h("button", { class: tone, click: () => dialog.close("yes") }, verb),
  ];
  const dialog = h(
    "dialog",
    { "aria-label": title },
    h("h2", {}, title),
    body,
    h("div", { class: "actions" }, buttons),
  );
  document.body.appendChild(dialog).showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    });
  });
}

/**
 * A button for something that a read-only token may not do.
 * @param {Session} session
 * @param {string} label
 * @param {() => unknown} click
 */
export function adminButton(session, label, click, tone = "") {
  const disabled = session.role !== "admin";
  return h(
    "button",
    { type: "button", class: tone, disabled, title: disabled && "Your token is read-only", click },
    label,
  );
}

/**
 * @param {string} title
 * @param {...Child} tools
 */
export const heading = (title, ...tools) =>
  h("div", { class: "heading" }, h("h1", { tabindex: -1 }, title), h("div", { class: "actions" }, tools));

/**
 * @param {string} title
 * @param {...Child} body
 */
export const card = (title, ...body) => h("section", { class: "card" }, title && h("h2", {}, title), body);

/**
 * @param {string} text
 * @param {string} tone
 */
export const badge = (text, tone = "") => h("span", { class: `badge ${tone}` }, text);

/**
 * A message of the agent's, which sets off names and code with backticks.
 * @param {string} message
 */
export const prose = (message) => message.split(/`([^`]+)`/).map((part, at) => (at % 2 ? h("code", {}, part) : part));

/**
 * @param {string} tone
 * @param {string} subject
 * @param {string} message
 */
export const notice = (tone, subject, message) =>
  h("p", { class: `notice ${tone}` }, subject && h("strong", {}, subject), prose(message));

/** @param {string} message */
export const reasonOf = (message) => message && h("span", { class: "reason" }, prose(message));

/** @param {...Child} text */
export const empty = (...text) => h("p", { class: "empty" }, text);

/**
 * @param {string} label
 * @param {HTMLElement} control
 */
export const field = (label, control) => h("label", { class: "field" }, h("span", {}, label), control);

/**
 * @param {Attributes} attributes
 * @param {[value: string, label: string][]} options
 * @param {string | null} chosen
 */
export const select = (attributes, options, chosen) =>
  h(
    "select",
    attributes,
    options.map(([value, label]) => h("option", { value, selected: value === chosen }, label)),
  );

/**
 * @param {string} label
 * @param {string} value
 * @param {Child} note
 */
export const tile = (label, value, note, tone = "") =>
  h("div", { class: `tile ${tone}` }, h("span", {}, label), h("strong", {}, value), h("small", {}, note));

/** @param {[string, Child][]} pairs */
export const facts = (pairs) =>
  h(
    "dl",
    { class: "facts" },
    pairs.map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]),
  );

/** A table whose rows become cards on a phone. A title that ends in `#` heads figures. */
export class Table {
  /** @param {string[]} titles */
  constructor(titles) {
    this.columns = titles.map((title) => ({ title: title.replace("#", ""), class: title.endsWith("#") && "figure" }));
    this.body = h("tbody");
    const head = this.columns.map((column) => h("th", { scope: "col", class: column.class }, column.title));
    this.element = h("table", {}, h("thead", {}, h("tr", {}, head)), this.body);
  }

  /** @param {Child[]} cells */
  row(cells) {
    return h(
      "tr",
      {},
      this.columns.map((column, at) => h("td", { "data-title": column.title, class: column.class }, cells[at])),
    );
  }

  /** @param {Child[][]} rows */
  add(rows) {
    this.body.append(...rows.map((cells) => this.row(cells)));
    return this.element;
  }
}
