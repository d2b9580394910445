// Signs in, draws the frame, and shows the screen that the address names.

import { forgetToken, get, hasToken, keepToken, repeat, Unauthorized } from "./api.js";
import { badge, card, field, fill, h, heading, messageOf, notice, refresh, toasts } from "./dom.js";
import { compact } from "./format.js";
import { auditScreen } from "./screens/audit.js";
import { clusterScreen } from "./screens/cluster.js";
import { deadLettersScreen } from "./screens/dead-letters.js";
import { editorScreen } from "./screens/editor.js";
import { fleetScreen } from "./screens/fleet.js";
import { flowScreen } from "./screens/flow.js";
import { historyScreen } from "./screens/history.js";
import { jobScreen } from "./screens/job.js";
import { jobsScreen } from "./screens/jobs.js";
import { provenanceScreen } from "./screens/provenance.js";
import { recordScreen } from "./screens/record.js";
import { tapScreen } from "./screens/tap.js";

/** @typedef {{ name: string, title?: string, under?: string, show: (page: HTMLElement, visit: Visit) => Promise<void> }} Page */

/** @type {Record<Session["site"], Page[]>} */
const PAGES = {
  agent: [
    { name: "flow", title: "Flow", show: flowScreen },
    { name: "cluster", title: "Cluster", show: clusterScreen },
    { name: "history", title: "History", show: historyScreen },
    { name: "tap", title: "Tap", show: tapScreen },
    { name: "dead-letters", title: "Dead letters", show: deadLettersScreen },
    { name: "provenance", title: "Provenance", show: provenanceScreen },
    { name: "record", under: "provenance", show: recordScreen },
    { name: "jobs", title: "Jobs", show: jobsScreen },
    { name: "job", under: "jobs", show: jobScreen },
    { name: "editor", title: "Editor", show: editorScreen },
    { name: "audit", title: "Audit", show: auditScreen },
  ],
  fleet: [{ name: "fleet", title: "Fleet", show: fleetScreen }],
};

const logo = () => h("img", { src: "icon.svg", alt: "", width: 26, height: 26 });

function askForToken(problem = "") {
  forgetToken();
  const input = h("input", { type: "password", name: "token", required: true, pattern: "\\s*[!-~]+\\s*" });
  /** @param {SubmitEvent} event */
  const submit = (event) => {
    event.preventDefault();
    keepToken(input.value.trim());
    return start();
  };
  const hint = [
    "It is set under ",
    h("code", {}, "web"),
    " in agent.yaml, or else is in the file ",
    h("code", {}, "web-token"),
    " in the data folder.",
  ];
  const form = h(
    "form",
    { class: "card sign-in", submit },
    h("h1", {}, logo(), "Weirgate"),
    field("Token", input),
    problem && h("p", { class: "notice bad", role: "alert" }, problem),
    h("button", { class: "primary" }, "Sign in"),
    h("p", { class: "muted" }, hint),
  );
  fill(document.body, h("main", {}, form));
  input.focus();
}

class Console {
  running = new AbortController();
  visit = new AbortController();
  /** @type {Status | undefined} */
  status;
  /** @type {((status: Status) => void)[]} */
  listeners = [];
  main = h("main");
  device = h("span", { class: "device" });
  deadLetters = h("span");
  outage = h("p", { class: "outage", role: "alert", hidden: true });

  /** @param {Session} session */
  constructor(session) {
    this.session = session;
    this.pages = PAGES[session.site];
    this.links = this.pages
      .filter(({ title }) => title)
      .map(({ name, title }) => h("a", { href: `#/${name}` }, title, name === "dead-letters" && this.deadLetters));
    this.offerCluster(false);
    const user = [h("span", {}, session.name), session.role === "read_only" && badge("read-only")];
    const header = h(
      "header",
      {},
      h("span", { class: "brand" }, logo(), h("span", { class: session.site }, "Weirgate"), this.device),
      h("nav", { "aria-label": "Screens" }, this.links),
      h("span", { class: "user" }, user, h("button", { click: () => this.close() }, "Sign out")),
    );
    fill(document.body, header, this.outage, this.main, toasts);
  }

  /** @param {boolean} isNode */
  offerCluster(isNode) {
    for (const link of this.links) link.hidden = link.hash === "#/cluster" && !isNode;
  }

  open() {
    const { signal } = this.running;
    addEventListener("hashchange", () => this.navigate(true), { signal });
    this.navigate(false);
    /** @param {unknown} error */
    const onError = (error) => {
      if (error instanceof Unauthorized) return this.close("That token is no longer valid.");
      refresh(this.outage, `${messageOf(error)} What you see may be out of date.`);
      this.outage.hidden = false;
    };
    repeat(1000, signal, () => this.look(), onError);
  }

  close(problem = "") {
    this.running.abort();
    this.visit.abort();
    askForToken(problem);
  }

  async look() {
    const answer = await get(this.session.site === "agent" ? "status" : "session", AbortSignal.timeout(10000));
    this.outage.hidden = true;
    if (this.session.site !== "agent") return;
    /** @type {Status} */
    const status = answer;
    const dead = status.queues.find(({ name }) => name === "dead_letters")?.records;
    this.status = status;
    this.offerCluster(Boolean(status.cluster));
    document.title = `${status.id} · Weirgate`;
    refresh(this.device, status.id);
    refresh(this.deadLetters, dead ? badge(compact(dead), "bad") : "");
    for (const listener of this.listeners) listener(status);
  }

  /** @param {boolean} movesFocus So that a screen reader says where the user now is. */
  async navigate(movesFocus) {
    if (takeTokenFromLink()) return location.reload();
    this.visit.abort();
    [this.visit, this.listeners] = [new AbortController(), []];
    const [{ signal }, listeners, page] = [this.visit, this.listeners, h("div", { class: "page" })];
    const address = new URL(location.hash.slice(1).replace(/^\/*/, "/"), location.origin);
    const [, name, subject = ""] = address.pathname.split("/");
    const chosen = this.pages.find((page) => page.name === name) ?? this.pages[0];
    for (const link of this.links) link.ariaCurrent = link.hash === `#/${chosen.under ?? chosen.name}` ? "page" : null;
    this.links.find((link) => link.ariaCurrent)?.scrollIntoView({ block: "nearest", inline: "center" });
    fill(this.main, page);
    /** @type {Visit["onStatus"]} */
    const onStatus = (listener) => {
      listeners.push(listener);
      if (this.status) listener(this.status);
    };
    try {
      const visit = { session: this.session, subject: decodeURIComponent(subject), query: address.searchParams };
      await chosen.show(page, { ...visit, signal, onStatus });
    } catch (error) {
      fill(page, heading("Cannot show this"), card("", notice("bad", "", messageOf(error))));
    }
    if (movesFocus && !page.contains(document.activeElement)) page.querySelector("h1")?.focus();
  }
}

/** A link has the token after `#`, which no server is sent. It is taken out of the address at once. */
function takeTokenFromLink() {
  const token = location.hash.match(/^#token=([!-~]+)$/)?.[1];
  if (!token) return false;
  keepToken(token);
  history.replaceState(null, "", "#/");
  return true;
}

async function start() {
  takeTokenFromLink();
  if (!hasToken()) return askForToken();
  try {
    new Console(await get("session")).open();
  } catch (error) {
    askForToken(error instanceof Unauthorized ? "That token is not valid." : messageOf(error));
  }
}

start();
