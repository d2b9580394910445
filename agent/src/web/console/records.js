// What several screens show of records and events.

import { post } from "./api.js";
import { badge, confirmed, facts, h, toast } from "./dom.js";
import { counted, moment, stamp } from "./format.js";

/** A list of many records shows this much of each. */
const MOST_LETTERS = 2000;

/**
 * @param {unknown} value
 * @param {number} [indent]
 */
export const asText = (value, indent) => (typeof value === "string" ? value : JSON.stringify(value, null, indent));

/**
 * @param {StoredRecord} record
 * @param {number} [indent]
 */
export function contentOf(record, indent) {
  if (record.content_file) return `(large content, in ${record.content_file})`;
  return record.content_base64 ? `(not text; in Base64) ${record.content_base64}` : asText(record.content, indent);
}

/** @param {string} text */
export const excerpt = (text) =>
  h("code", { class: "content" }, text.length > MOST_LETTERS ? `${text.slice(0, MOST_LETTERS)}…` : text);

/** @param {StoredRecord} record */
export const attributesOf = (record) =>
  facts(Object.entries(record.attributes).map(([name, value]) => [name, h("code", {}, asText(value))]));

/** @param {string} id */
export const recordAddress = (id) => `#/record/${encodeURIComponent(id)}`;

/** @param {string} id */
export const shortId = (id) => id.replace(/^(.{4}).*(-\d+)$/, "$1…$2");

/** @param {string} id */
export const recordLink = (id) => h("a", { class: "id", href: recordAddress(id), title: id }, shortId(id));

/** @param {string} time */
export const timeOf = (time) => h("time", { datetime: time, title: stamp(time) }, moment(time));

/** @type {Record<string, string>} */
const TONES = {
  create: "info",
  receive: "info",
  fetch: "info",
  send: "good",
  replay: "warn",
  drop: "warn",
  expire: "warn",
};

/** @param {Entry} event */
export const kindOf = ({ kind, detail }) =>
  badge(kind, kind === "route" && detail.startsWith("failure") ? "bad" : TONES[kind]);

/** @param {Moved} moved */
export const leftOut = ({ left }) =>
  Object.entries(left).map(([why, count]) => ` ${counted(count, "record")} left out: ${why}.`);

/**
 * Says how many records it would be, and asks first.
 * @param {object} filter
 * @returns {Promise<Moved | undefined>}
 */
export async function replay(filter) {
  /** @type {Moved} */
  const found = await post("provenance/replay", { ...filter, dry_run: true });
  if (!found.records) return void toast(["Nothing to replay.", leftOut(found)], "bad");
  const body = h("p", {}, "Each goes again to the processor whose queue it left, under a new id.", leftOut(found));
  if (!(await confirmed(`Replay ${counted(found.records, "record")}?`, body, "Replay"))) return;
  /** @type {Moved} */
  const done = await post("provenance/replay", filter);
  toast(`${counted(done.records, "record")} replayed.`);
  return done;
}
