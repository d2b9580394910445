// Rates, queues and storage over time.

import { get, repeat } from "../api.js";
import { fill, h, heading, select } from "../dom.js";
import { bytes, compact, rate } from "../format.js";
import { Plot } from "../plot.js";

/** More lines than this cannot be told apart, so the highest are shown. */
const MOST_LINES = 8;

/** @type {[string, string][]} */
const SPANS = [
  ["600", "Last 10 minutes"],
  ["7200", "Last 2 hours"],
  ["86400", "Last 24 hours"],
];

/** @param {Series[]} series */
function highest(series) {
  const peaks = series.map((one) => ({ one, peak: Math.max(...one.values, 0) })).sort((a, b) => b.peak - a.peak);
  const shown = new Set(peaks.slice(0, MOST_LINES).map(({ one }) => one));
  return series.filter((one) => shown.has(one));
}

/** @type {(page: HTMLElement, visit: Visit) => Promise<void>} */
export async function historyScreen(page, { signal }) {
  /** @type {Graph} */
  const graph = await get("flow/graph", signal);
  /** @type {(measure: string, role?: string) => (series: Series) => boolean} */
  const of = (measure, role) => (series) =>
    series.measure === measure && (!role || graph.processors.some((it) => it.name === series.name && it.role === role));
  /** @type {[Plot, (series: Series) => boolean][]} */
  const plots = [
    [new Plot("Received", rate), of("in_per_second", "source")],
    [new Plot("Delivered", rate), of("out_per_second", "sink")],
    [new Plot("Queued records", compact), of("queued_records")],
    [new Plot("Failed", rate), (series) => of("failed_per_second")(series) && series.values.some(Boolean)],
    [
      new Plot("Passed on by transforms", rate),
      (it) => of("out_per_second", "transform")(it) || of("out_per_second", "stateful")(it),
    ],
    [new Plot("Storage", bytes, 1024), of("storage_bytes")],
  ];
  async function load() {
    /** @type {Plots} */
    const history = await get(`history?seconds=${span.value}`, signal);
    for (const [plot, isOwn] of plots) plot.show({ ...history, series: highest(history.series.filter(isOwn)) });
  }
  const span = select({ "aria-label": "Span of time", change: load }, SPANS, null);
  fill(
    page,
    heading("History", span),
    h(
      "div",
      { class: "columns" },
      plots.map(([plot]) => plot.element),
    ),
  );
  repeat(2000, signal, load);
}
