// Workflows, and the list of their runs.

import { get, post, repeat } from "../api.js";
import { adminButton, badge, card, empty, fill, h, heading, reasonOf, refresh, Table } from "../dom.js";
import { duration } from "../format.js";
import { timeOf } from "../records.js";

/** @type {Record<string, string>} */
const TONES = {
  running: "info",
  succeeded: "good",
  retrying: "warn",
  suspended: "warn",
  failed: "bad",
  killed: "bad",
};

/** @param {string} state */
export const stateBadge = (state) => badge(state, TONES[state]);

/** @param {number} id */
export const runLink = (id) => h("a", { href: `#/job/${id}` }, `Run ${id}`);

/**
 * @param {Timed} timed
 * @param {string} now The agent's time.
 */
export function took({ started, ended }, now) {
  if (!started) return "";
  const seconds = Math.max(0, Date.parse(ended ?? now) - Date.parse(started)) / 1000;
  return seconds < 10 ? `${seconds.toFixed(1)}s` : duration(seconds);
}

/** @type {(page: HTMLElement, visit: Visit) => Promise<void>} */
export async function jobsScreen(page, { session, signal, onStatus }) {
  const [known, runs] = [h("div"), h("div")];
  const table = new Table(["Run", "Workflow", "State", "Started by", "Started", "Took#", "Error"]);
  let now = new Date().toISOString();

  /** @param {string} workflow */
  async function start(workflow) {
    location.hash = `#/job/${(await post("jobs", { workflow })).id}`;
  }

  /** @param {RunSummary} run */
  const cells = (run) => [
    runLink(run.id),
    run.workflow,
    stateBadge(run.state),
    run.parent ? runLink(run.parent.id) : run.owner,
    run.started && timeOf(run.started),
    took(run, now),
    reasonOf(run.error ?? ""),
  ];

  async function look() {
    /** @type {Jobs} */
    const jobs = await get("jobs?limit=100", signal);
    const workflows = jobs.workflows.map(({ name, triggers }) => [
      h("strong", {}, name),
      triggers.join(", ") || "hand",
      adminButton(session, "Start", () => start(name)),
    ]);
    const none = "The running flow has no workflows.";
    refresh(known, workflows.length ? new Table(["Workflow", "Started by", ""]).add(workflows) : empty(none));
    refresh(table.body, ...jobs.runs.map((run) => table.row(cells(run))));
    table.element.hidden = !jobs.runs.length;
    refresh(runs, !jobs.runs.length && empty("There are no runs."));
  }

  onStatus((status) => {
    now = status.time;
  });
  await look();
  fill(page, heading("Jobs"), card("Workflows", known), card("Runs", table.element, runs));
  repeat(1000, signal, look);
}
