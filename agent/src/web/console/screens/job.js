// One run of a workflow as a live graph, with its values and its log.

import { get, getRecords, post, repeat } from "../api.js";
import { drawDiagram, line } from "../diagram.js";
import { adminButton, card, confirmed, empty, facts, fill, h, heading, notice, refresh } from "../dom.js";
import { moment } from "../format.js";
import { asText, excerpt, timeOf } from "../records.js";
import { runLink, stateBadge, took } from "./jobs.js";

/** The link that is taken when the rest of the run has failed. No step has this name. */
const FAILURE = "failure";
const MOST_LINES = 1000;

/** @type {Record<string, string[]>} */
const ACTIONS = {
  held: ["Start", "Kill"],
  queued: ["Suspend", "Kill"],
  running: ["Suspend", "Kill"],
  suspended: ["Resume", "Kill"],
};

/** @type {(values: Record<string, unknown>) => [string, Child][]} */
const pairs = (values) => Object.entries(values).map(([name, value]) => [name, excerpt(asText(value))]);

/**
 * @param {RunStep} step
 * @param {string} now
 */
const boxContent = (step, now) => [
  h("span", { class: "name" }, h("strong", {}, step.name)),
  h("code", {}, step.type, step.attempts > 1 && `, attempt ${step.attempts}`),
  h("span", { class: "name" }, stateBadge(step.state), took(step, now)),
];

/** @param {RunStep[]} steps */
function arrowsOf(steps) {
  const written = steps.flatMap(({ name, after }) =>
    after.map((link) => {
      const [from, port] = link.split(".");
      const label = port && port !== "success" ? h("span", { class: "label" }, port) : undefined;
      return { from, to: name, line: line([from, port].includes(FAILURE) ? "failure faint" : ""), label };
    }),
  );
  if (!written.some(({ from }) => from === FAILURE)) return written;
  const mainPath = steps.filter((step) => !step.follows_failure);
  const isLast = (/** @type {RunStep} */ step) =>
    !written.some(({ from, to }) => from === step.name && mainPath.some(({ name }) => name === to));
  return [...written, ...mainPath.filter(isLast).map(({ name }) => ({ from: name, to: FAILURE, line: line("faint") }))];
}

/** @type {(page: HTMLElement, visit: Visit) => Promise<void>} */
export async function jobScreen(page, { session, subject, signal, onStatus }) {
  const path = `jobs/${encodeURIComponent(subject)}`;
  /** @type {Run} */
  let run = await getRecords(path, signal);
  /** @type {LogLine[]} */
  let lines = [];
  let [now, chosen] = [new Date().toISOString(), ""];
  const [tools, problem, frame] = [h("div", { class: "actions" }), h("div"), h("div")];
  const [details, log] = [h("div"), h("div")];

  /** @param {string} action */
  async function act(action) {
    const warning = h("p", {}, "Its programs are ended at once, and no error path runs.");
    if (action === "Kill" && !(await confirmed(`Kill run ${run.id}?`, warning, action, "danger"))) return;
    await post(`${path}/${action.toLowerCase()}`);
    run = await getRecords(path, signal);
    draw();
  }

  /** @param {string} name */
  function choose(name) {
    chosen = chosen === name ? "" : name;
    draw();
  }

  /** @type {Map<string, HTMLElement>} */
  const boxes = new Map(run.steps.map(({ name }) => [name, h("button", { class: "box", click: () => choose(name) })]));
  const arrows = arrowsOf(run.steps);
  if (arrows.some(({ from }) => from === FAILURE))
    boxes.set(FAILURE, h("div", { class: "box gate" }, "if any step fails"));

  /** @returns {[string, Child][]} */
  function about() {
    const step = run.steps.find(({ name }) => name === chosen);
    const { started, error, outputs } = step ?? run;
    /** @type {[string, Child][]} */
    const own = step
      ? [["Error", error]]
      : [["Started by", run.parent ? runLink(run.parent.id) : run.owner], ...pairs(run.params)];
    return [["Started", started && timeOf(started)], ["Took", took(step ?? run, now)], ...own, ...pairs(outputs)];
  }

  function draw() {
    const actions = run.parent ? [] : (ACTIONS[run.state] ?? ["Rerun"]);
    refresh(tools, stateBadge(run.state), ...actions.map((action) => adminButton(session, action, () => act(action))));
    refresh(problem, run.error && notice("bad", "", run.error));
    for (const step of run.steps) {
      const box = /** @type {HTMLElement} */ (boxes.get(step.name));
      box.className = `box ${step.state === "failed" ? "failing" : ""} ${step.started ? "" : "idle"}`;
      box.ariaPressed = String(step.name === chosen);
      refresh(box, ...boxContent(step, now));
    }
    refresh(details, h("h2", {}, chosen || "This run"), facts(about().filter(([, value]) => value)));
    const shown = lines.filter(({ step }) => !chosen || step === chosen);
    const text = shown.map(({ time, step, text }) => `${moment(time)} ${step}: ${text}`).join("\n");
    refresh(log, text ? h("pre", {}, text) : empty("Nothing is logged yet."));
  }

  onStatus((status) => {
    now = status.time;
  });
  fill(
    page,
    heading(`Run ${run.id} of ${run.workflow}`, tools),
    problem,
    card("", frame),
    card("", details),
    card("Log", log),
  );
  draw();
  drawDiagram(frame, boxes, arrows);
  repeat(700, signal, async () => {
    const news = await get(`${path}/logs?after=${lines.at(-1)?.number ?? 0}`, signal);
    lines = [...lines, ...news.lines].slice(-MOST_LINES);
    run = await getRecords(path, signal);
    draw();
  });
}
