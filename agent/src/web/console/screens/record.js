// One record: its lineage as a picture, its content and its events.

import { get, getRecords } from "../api.js";
import { drawDiagram, line } from "../diagram.js";
import { adminButton, badge, card, empty, fill, h, heading, reasonOf, Table } from "../dom.js";
import { counted } from "../format.js";
import { attributesOf, contentOf, kindOf, recordAddress, replay, shortId, timeOf } from "../records.js";

/**
 * @param {Relative} record
 * @param {boolean} isChosen
 */
function box({ id, events, waiting_in, preview }, isChosen) {
  const step = (/** @type {Entry} */ event) =>
    h(
      "span",
      { class: "step", title: event.detail },
      kindOf(event),
      h("span", {}, event.processor, event.kind === "route" && ` → ${event.detail.split(":")[0]}`),
    );
  return h(
    "a",
    { class: "box relative", href: recordAddress(id), "aria-current": isChosen && "true", title: id },
    h("span", { class: "name" }, h("strong", { class: "id" }, shortId(id))),
    events.length ? events.map(step) : h("span", { class: "muted" }, "no longer retained"),
    waiting_in &&
      h(
        "span",
        { class: "step" },
        badge("waits", waiting_in === "dead_letters" ? "bad" : "warn"),
        h("span", {}, waiting_in),
      ),
    preview !== null && h("code", {}, preview),
  );
}

/**
 * @param {HTMLElement} frame
 * @param {Relative[]} records
 */
function drawLineage(frame, records) {
  /** @type {Map<string, HTMLElement>} */
  const boxes = new Map(records.map((record, at) => [record.id, box(record, at === 0)]));
  const arrows = records.flatMap((child) =>
    records
      .filter((parent) => child.parents.includes(parent.id) || parent.children.includes(child.id))
      .map((parent) => ({ from: parent.id, to: child.id, line: line() })),
  );
  for (const { id, parent_count, child_count } of records) {
    const [parents, children] = [`before ${id}`, `after ${id}`];
    const unshown = [
      { key: parents, from: parents, to: id, count: parent_count - arrows.filter(({ to }) => to === id).length },
      { key: children, from: id, to: children, count: child_count - arrows.filter(({ from }) => from === id).length },
    ];
    for (const { key, from, to, count } of unshown.filter(({ count }) => count > 0)) {
      boxes.set(key, h("span", { class: "box others" }, counted(count, "other record")));
      arrows.push({ from, to, line: line("faint") });
    }
  }
  drawDiagram(frame, boxes, arrows);
}

/** @param {Shown} shown */
function stored({ record, content_start }) {
  if (!record) return empty("Its content is not stored: it never reached a queue, or has left the archive.");
  const text = [contentOf(record, 2), content_start].filter((part) => part !== null).join("\n");
  return [h("pre", { class: "content", tabindex: 0 }, text), attributesOf(record)];
}

/** @type {(page: HTMLElement, visit: Visit) => Promise<void>} */
export async function recordScreen(page, { session, subject, signal }) {
  const path = `provenance/${encodeURIComponent(subject)}`;
  /** @type {[Shown, { records: Relative[] }]} */
  const [shown, { records }] = await Promise.all([getRecords(path, signal), get(`${path}/lineage`, signal)]);
  const again = async () => {
    const [id] = (await replay({ id: [subject] }))?.ids ?? [];
    if (id) location.hash = recordAddress(id);
  };
  const place =
    shown.queue &&
    badge(`${shown.waiting ? "waiting in" : "has left"} ${shown.queue}`, shown.waiting ? "warn" : "good");
  const tools = [
    h("code", {}, subject),
    place,
    shown.record && !shown.waiting && adminButton(session, "Replay…", again),
  ];
  const rows = shown.events.map((event) => [
    timeOf(event.time),
    kindOf(event),
    event.processor,
    reasonOf(event.detail),
    String(event.flow_version),
  ]);
  const [events, frame] = [new Table(["Time", "Event", "Processor", "Detail", "Flow#"]).add(rows), h("div")];
  const panels = h("div", { class: "columns" }, card("Content and attributes", stored(shown)), card("Events", events));
  fill(page, heading("Record", tools), h("section", { class: "card graph" }, h("h2", {}, "Lineage"), frame), panels);
  drawLineage(frame, records);
}
