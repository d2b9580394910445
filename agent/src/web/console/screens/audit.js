// Who changed what.

import { get } from "../api.js";
import { badge, card, empty, fill, h, heading, reasonOf, Table } from "../dom.js";
import { timeOf } from "../records.js";

/** @param {string} text JSON, or a sentence, or either one cut short. */
function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return text;
  }
}

/**
 * Arguments or an answer without their brackets, and without what is empty.
 * @param {unknown} value
 * @returns {string}
 */
function inWords(value) {
  if (value === null || value === false) return "";
  if (Array.isArray(value)) return value.map((item) => inWords(item?.message ?? item)).join(", ");
  if (typeof value !== "object") return String(value);
  const entries = Object.entries(value).map(([name, inner]) => [name.replaceAll("_", " "), inWords(inner)]);
  return entries.flatMap(([name, words]) => (words ? `${name}: ${words}` : [])).join(" · ");
}

/** @param {string} what */
function describe(what) {
  const { command, confined: _, selection, filter, ...rest } = parsed(what);
  if (!command) return what;
  const details = inWords({ ...selection, ...filter, ...rest });
  return [h("strong", {}, command.replaceAll("_", " ")), h("small", { class: "muted" }, details)];
}

/** @param {Change} change */
function answerTo({ outcome }) {
  const answer = parsed(outcome);
  // Only stopping or starting a processor answers with a list.
  return inWords(Array.isArray(answer) ? { held_back: answer } : answer);
}

/** @type {(page: HTMLElement, visit: Visit) => Promise<void>} */
export async function auditScreen(page, { signal }) {
  /** @type {Change[]} */
  const changes = await get("audit?limit=200", signal);
  const rows = changes.map((change) => {
    const { time, who, what, succeeded } = change;
    return [
      timeOf(time),
      who,
      describe(what),
      succeeded ? badge("done", "good") : badge("failed", "bad"),
      reasonOf(answerTo(change)),
    ];
  });
  const table = new Table(["Time", "Who", "What", "Result", "Answer"]);
  fill(page, heading("Audit log"), card("", rows.length ? table.add(rows) : empty("Nobody has changed anything yet.")));
}
