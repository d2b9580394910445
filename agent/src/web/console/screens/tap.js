// Records as they pass.

import { get, getRecords, repeat } from "../api.js";
import { badge, card, empty, fill, h, heading, messageOf, notice, select, Table } from "../dom.js";
import { counted, grouped } from "../format.js";
import { asText, contentOf, excerpt, recordLink, timeOf } from "../records.js";

const MOST_ROWS = 100;

/**
 * @param {Vertex} processor
 * @returns {[string, string][]}
 */
function outputsOf({ name, role, ports }) {
  /** @type {(port: string) => [string, string]} */
  const one = (port) => [`${name}.${port}`, `${name}.${port}`];
  return [[name, role === "sink" ? `${name}: what reaches it` : `${name}: every port`], ...ports.toReversed().map(one)];
}

/** @param {Tapped["records"][number]} tapped */
function cells({ port, record }) {
  const attributes = Object.entries(record.attributes).map(([name, value]) => `${name}=${asText(value)}`);
  const content = [excerpt(contentOf(record)), h("small", { class: "muted" }, attributes.join(" · "))];
  return [timeOf(record.time), recordLink(record.id), badge(port, port === "failure" ? "bad" : ""), content];
}

/** @type {(page: HTMLElement, visit: Visit) => Promise<void>} */
export async function tapScreen(page, { subject, signal }) {
  /** @type {Graph} */
  const graph = await get("flow/graph", signal);
  const outputs = graph.processors.flatMap(outputsOf);
  if (!outputs.length) return void fill(page, heading("Tap"), card("", empty("This agent has no flow yet.")));
  const [table, tally, note] = [
    new Table(["Received", "Record", "Port", "Content"]),
    h("p", { class: "muted" }),
    h("div"),
  ];
  /** @type {{ output: string, tap?: number, seen: number, missed: number }} */
  let current = { output: subject || outputs[0][0], seen: 0, missed: 0 };
  let isPaused = false;

  const change = () => {
    current = { output: chooser.value, seen: 0, missed: 0 };
    history.replaceState(null, "", `#/tap/${encodeURIComponent(chooser.value)}`);
    fill(table.body);
  };
  const chooser = select({ "aria-label": "What to tap", change }, outputs, current.output);
  const toggle = () => {
    isPaused = !isPaused;
    fill(pause, isPaused ? "Resume" : "Pause");
  };
  const pause = h("button", { click: toggle }, "Pause");
  fill(page, heading("Tap", chooser, pause), card("", tally, table.element, note));

  async function listen() {
    if (isPaused) return;
    const asked = current;
    const query = asked.tap === undefined ? "" : `?tap=${asked.tap}`;
    /** @type {Tapped} */
    const tapped = await getRecords(`tap/${encodeURIComponent(asked.output)}${query}`, signal);
    asked.tap = tapped.tap;
    if (asked !== current || isPaused) return;
    asked.seen += tapped.records.length;
    asked.missed += tapped.missed;
    table.body.prepend(...tapped.records.toReversed().map((one) => table.row(cells(one))));
    for (const row of [...table.body.rows].slice(MOST_ROWS)) row.remove();
    fill(
      tally,
      `${counted(asked.seen, "record")} seen`,
      asked.missed > 0 && `, ${grouped(asked.missed)} passed unseen`,
    );
    fill(note, !asked.seen && empty("Waiting for a record. A tap never holds the flow back."));
  }
  repeat(400, signal, listen, (error) => fill(note, notice("bad", "", messageOf(error))));
}
