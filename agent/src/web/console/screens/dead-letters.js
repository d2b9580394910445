// Records that failed, with their reasons, to retry or to delete.

import { get, getRecords, post } from "../api.js";
import {
  adminButton,
  card,
  confirmed,
  empty,
  field,
  fill,
  h,
  heading,
  reasonOf,
  select,
  Table,
  toast,
} from "../dom.js";
import { counted } from "../format.js";
import { asText, contentOf, excerpt, leftOut, recordLink, timeOf } from "../records.js";

const PAGE = 50;

/** @type {(page: HTMLElement, visit: Visit) => Promise<void>} */
export async function deadLettersScreen(page, { session, signal, onStatus }) {
  /** @type {Graph} */
  const graph = await get("flow/graph", signal);
  /** @type {[string, string][]} */
  const processors = graph.processors.map(({ name }) => [name, name]);
  const failedIn = select({ change: reload }, [["", "Any processor"], ...processors], null);
  const reason = h("input", { type: "search", change: reload, placeholder: "Any reason" });
  const to = select({}, [["", "Where each failed"], ...processors], null);
  const table = new Table(["Received", "Record", "Failed in", "Reason", "Content", ""]);
  const [total, foot] = [h("span", { class: "muted" }), h("div", { class: "foot" })];
  let loads = 0;

  /** @returns {Record<string, string>} */
  const conditions = () =>
    Object.fromEntries(
      [
        ["failed_in", failedIn.value],
        ["reason", reason.value],
      ].filter(([, value]) => value),
    );

  /** @param {object} choice */
  async function retry(choice) {
    /** @type {Moved} */
    const moved = await post("dead-letters/retry", { ...choice, to: to.value || undefined });
    toast([`${counted(moved.records, "record")} queued again.`, leftOut(moved)], moved.records ? "good" : "bad");
    await reload();
  }

  /**
   * @param {object} choice
   * @param {string} what
   */
  async function purge(choice, what) {
    if (!(await confirmed(`Delete ${what}?`, h("p", {}, "This cannot be undone."), "Delete", "danger"))) return;
    toast(`${counted((await post("dead-letters/purge", { ...choice, all: true })).records, "record")} deleted.`);
    await reload();
  }

  /** @param {StoredRecord} record */
  const cells = (record) => [
    timeOf(record.time),
    recordLink(record.id),
    asText(record.attributes.failed_in),
    reasonOf(asText(record.attributes.error)),
    excerpt(contentOf(record)),
    h(
      "div",
      { class: "actions tight" },
      adminButton(session, "Retry", () => retry({ id: [record.id] })),
      adminButton(session, "Delete", () => purge({ id: [record.id] }, "this dead letter")),
    ),
  ];

  /** @param {number} from */
  async function load(from) {
    const [own, records] = [++loads, /** @type {StoredRecord[]} */ ([])];
    let [next, end] = [from, Infinity];
    while (records.length < PAGE && next < end) {
      const query = new URLSearchParams({ ...conditions(), from: String(next), limit: String(PAGE - records.length) });
      /** @type {Records} */
      const part = await getRecords(`dead-letters?${query}`, signal);
      records.push(...part.records);
      ({ next, end } = part);
    }
    if (own !== loads) return;
    if (!from) fill(table.body);
    table.add(records.map(cells)).hidden = !table.body.rows.length;
    const none = Object.keys(conditions()).length ? "No dead letter matches." : "There are no dead letters.";
    fill(
      foot,
      next < end ? h("button", { click: () => load(next) }, "Show more") : !table.body.rows.length && empty(none),
    );
  }

  function reload() {
    return load(0);
  }

  const describeAll = () => (Object.keys(conditions()).length ? "all dead letters that match" : "all dead letters");
  const bulk = [
    h("button", { click: reload }, "Refresh"),
    adminButton(session, "Delete all", () => purge(conditions(), describeAll())),
    adminButton(session, "Retry all", () => retry(conditions()), "primary"),
  ];
  const filters = [field("Failed in", failedIn), field("Reason contains", reason), field("Retry in", to)];
  fill(
    page,
    heading("Dead letters", total),
    card("", h("div", { class: "filters" }, filters, h("div", { class: "actions" }, bulk))),
    card("", table.element, foot),
  );
  onStatus(({ queues }) =>
    fill(total, counted(queues.find(({ name }) => name === "dead_letters")?.records ?? 0, "record")),
  );
  await reload();
}
