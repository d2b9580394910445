// Searches what happened to records, and replays what it finds.

import { get } from "../api.js";
import {
  adminButton,
  card,
  empty,
  field,
  fill,
  h,
  heading,
  messageOf,
  notice,
  prose,
  reasonOf,
  select,
  Table,
} from "../dom.js";
import { excerpt, kindOf, recordLink, replay, timeOf } from "../records.js";

const PAGE = 50;
const KINDS = [
  "create",
  "receive",
  "fetch",
  "fork",
  "join",
  "clone",
  "modify",
  "route",
  "drop",
  "send",
  "expire",
  "replay",
];
const LISTS = ["id", "kind", "attr"];

/** @type {(any: string, names: string[]) => [string, string][]} */
const options = (any, names) => [["", any], ...names.map((name) => /** @type {[string, string]} */ ([name, name]))];

/**
 * The form has times in the browser's zone.
 * @param {URLSearchParams} entered
 */
const withZones = (entered) =>
  [...entered].map(([name, value]) => [
    name,
    name === "since" || name === "until" ? new Date(value).toISOString() : value,
  ]);

/** @param {Hit} hit */
const cells = (hit) => [
  ...(hit.node ? [hit.node] : []),
  timeOf(hit.time),
  kindOf(hit),
  recordLink(hit.id),
  hit.processor,
  reasonOf(hit.detail),
  hit.preview !== null && excerpt(hit.preview),
];

/** @type {(page: HTMLElement, visit: Visit) => Promise<void>} */
export async function provenanceScreen(page, { session, query, signal }) {
  /** @type {[Graph, Status]} */
  const [graph, { cluster }] = await Promise.all([get("flow/graph", signal), get("status", signal)]);
  const missing = h("div");
  const table = new Table([...(cluster ? ["Node"] : []), "Time", "Event", "Record", "Processor", "Detail", "Content"]);
  const foot = h("div", { class: "foot" });
  let searches = 0;
  /** @type {(name: string, more: import("../dom.js").Attributes) => HTMLElement} */
  const input = (name, more) =>
    h("input", { name, value: query.get(name) ?? "", spellcheck: "false", autocapitalize: "off", ...more });
  const entered = () =>
    new URLSearchParams(
      [...new FormData(form)].map(([name, value]) => [name, String(value).trim()]).filter(([, value]) => value),
    );

  /**
   * @param {string[][]} filter
   * @param {string | null} after
   */
  async function search(filter, after) {
    const [own, wanted] = [++searches, table.body.rows.length + PAGE];
    fill(foot, empty("Searching…"));
    try {
      let next = after;
      do {
        const paging = [["limit", String(wanted - table.body.rows.length)], ...(next ? [["after", next]] : [])];
        /** @type {Found} */
        const found = await get(`provenance?${new URLSearchParams([...filter, ...paging])}`, signal);
        if (own !== searches) return;
        table.add(found.events.map(cells)).hidden = !table.body.rows.length;
        fill(
          missing,
          found.missing?.map((node) => notice("warn", "Not searched", node)),
        );
        next = found.next;
      } while (next && table.body.rows.length < wanted);
      const none = !table.body.rows.length && empty("No retained event matches.");
      fill(foot, next ? h("button", { click: () => search(filter, next) }, "Show older") : none);
    } catch (error) {
      if (own === searches) fill(foot, h("p", { class: "notice bad", role: "alert" }, prose(messageOf(error))));
    }
  }

  /** @param {SubmitEvent} [event] */
  function submit(event) {
    event?.preventDefault();
    history.replaceState(null, "", `#/provenance?${entered()}`);
    fill(table.body);
    table.element.hidden = true;
    return search(withZones(entered()), null);
  }

  const replayAll = () =>
    replay(
      Object.fromEntries(withZones(entered()).map(([name, value]) => [name, LISTS.includes(name) ? [value] : value])),
    );
  /** @type {HTMLFormElement} */
  const form = h(
    "form",
    { class: "filters", submit },
    field("From", input("since", { type: "datetime-local" })),
    field("Until", input("until", { type: "datetime-local" })),
    field(
      "Processor",
      select(
        { name: "processor" },
        options(
          "Any",
          graph.processors.map(({ name }) => name),
        ),
        query.get("processor"),
      ),
    ),
    field("Event", select({ name: "kind" }, options("Any", KINDS), query.get("kind"))),
    field("Record id", input("id", { placeholder: "3f9a0c1d2e4b5a67-42" })),
    field("Attribute", input("attr", { placeholder: "topic=sensors/a" })),
    field("Content where", input("when", { placeholder: "temp > 20" })),
    h(
      "div",
      { class: "actions" },
      adminButton(session, "Replay…", replayAll),
      h("button", { class: "primary" }, "Search"),
    ),
  );
  fill(page, heading("Provenance"), card("", form), missing, card("", table.element, foot));
  await submit();
}
