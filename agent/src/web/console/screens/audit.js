// Who changed what.

import { get } from "../api.js";
import { badge, card, empty, fill, h, heading, Table } from "../dom.js";
import { asText, excerpt, timeOf } from "../records.js";

/** @param {string} what A command in JSON, or a sentence. */
function describe(what) {
  try {
    const { command, ...rest } = JSON.parse(what);
    const given = Object.entries(rest).filter(([, value]) => value !== null && value !== false);
    const details = given.map(([name, value]) => `${name}: ${asText(value)}`).join(" · ");
    return [h("strong", {}, command.replaceAll("_", " ")), h("small", { class: "muted" }, details)];
  } catch {
    return what;
  }
}

/** @type {(page: HTMLElement, visit: Visit) => Promise<void>} */
export async function auditScreen(page, { signal }) {
  /** @type {Change[]} */
  const changes = await get("audit?limit=200", signal);
  const rows = changes.map(({ time, who, what, succeeded, outcome }) => {
    return [
      timeOf(time),
      who,
      describe(what),
      succeeded ? badge("done", "good") : badge("failed", "bad"),
      excerpt(outcome),
    ];
  });
  const table = new Table(["Time", "Who", "What", "Result", "Answer"]);
  fill(page, heading("Audit log"), card("", rows.length ? table.add(rows) : empty("Nobody has changed anything yet.")));
}
