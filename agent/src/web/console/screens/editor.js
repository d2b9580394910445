// Edits the flow: mistakes in place, a dry run on recent input, and the difference before it is applied.

import { call, get, post } from "../api.js";
import { diff, diffLine } from "../diff.js";
import {
  adminButton,
  attempt,
  badge,
  card,
  confirmed,
  empty,
  fill,
  h,
  heading,
  messageOf,
  notice,
  prose,
  Table,
  toast,
} from "../dom.js";
import { counted, grouped } from "../format.js";
import { CodeEditor } from "./code.js";

const TYPING_PAUSE_MS = 500;

/** An edit outlives a look at another screen. @type {string | null} */
let draft = null;
addEventListener("beforeunload", (event) => draft !== null && event.preventDefault());

/** @param {Difference} difference */
function describe({ added, removed, changed }) {
  const parts = [
    ...added.map((name) => `adds ${name}`),
    ...Object.entries(changed).map(([name, keys]) => `changes ${name} (${keys.join(", ")})`),
    ...removed.map((name) => `removes ${name}`),
  ];
  return parts.join(", ") || "changes no processor";
}

/** @param {DryRun["examples"][number]} example */
function showExample({ source, input, running, candidate }) {
  /** @type {(outputs: Output[]) => string[]} */
  const lines = (outputs) =>
    outputs.length
      ? outputs.map(({ to, detail, content }) => `${to}${detail && ` (${detail})`}: ${content}`)
      : ["nothing"];
  const [before, after] = [lines(running), lines(candidate)];
  const gone = before.filter((line) => !after.includes(line)).map((line) => diffLine(["-", line]));
  const come = after.filter((line) => !before.includes(line)).map((line) => diffLine(["+", line]));
  return h("pre", { class: "diff" }, diffLine([" ", `${source}: ${input}`]), gone, come);
}

/** @param {DryRun} run */
function verdict({ inputs, differing, failing }) {
  if (!inputs) return h("p", { class: "notice warn" }, "There is no recent input to try it on.");
  const more = failing.candidate - failing.running;
  const text = `${grouped(differing)} of ${counted(inputs, "recent record")} would end differently.`;
  return h(
    "p",
    { class: `notice ${more > 0 ? "bad" : "good"}` },
    text,
    more > 0 && ` ${grouped(more)} more would be dead letters.`,
  );
}

/** @param {DryRun} run */
function showDryRun(run) {
  const rows = Object.entries(run.outputs).map(([to, counts]) => [
    to,
    grouped(counts.running),
    grouped(counts.candidate),
  ]);
  const untried =
    run.inputs > 0 &&
    run.untried.length > 0 &&
    h("p", { class: "muted" }, `No recent input from ${run.untried.join(", ")}.`);
  return [
    verdict(run),
    rows.length > 0 && new Table(["Reaches", "Now#", "Edited#"]).add(rows),
    untried,
    run.examples.slice(0, 3).map(showExample),
  ];
}

/** @type {(page: HTMLElement, visit: Visit) => Promise<void>} */
export async function editorScreen(page, { session, signal }) {
  /** @type {FlowText} */
  let flow = await get("flow", signal);
  const canEdit = session.role === "admin" && flow.origin !== "pushed";
  const [state, problems, changes, trial] = [h("span", { role: "status" }), h("div"), h("div"), h("div")];
  /** @type {DryRun | null} */
  let dryRun = null;
  let timer = 0;
  const editor = new CodeEditor((canEdit && draft) || flow.text, !canEdit, edited);
  const isEdited = () => editor.text !== flow.text.replaceAll("\r\n", "\n");

  function edited() {
    draft = isEdited() ? editor.text : null;
    [apply.disabled, revert.disabled] = [true, !isEdited()];
    fill(state, badge("checking…"));
    clearTimeout(timer);
    timer = setTimeout(() => attempt(check), TYPING_PAUSE_MS);
  }

  /** @param {Remark} remark */
  const showRemark = (remark) =>
    h(
      "button",
      { class: `notice ${remark.severity === "error" ? "bad" : "warn"}`, click: () => editor.goTo(remark) },
      h("strong", {}, `Line ${remark.line}`),
      prose(remark.message),
      remark.help && h("small", {}, prose(remark.help)),
    );

  async function check() {
    const text = editor.text;
    fill(changes, diff(flow.text, text));
    /** @type {Checked & { failure?: string }} */
    const checked = await post("flow/validate", text).catch((error) => ({
      valid: false,
      findings: [],
      failure: messageOf(error),
    }));
    if (text !== editor.text) return;
    dryRun = checked.dry_run;
    editor.mark(checked.findings);
    apply.disabled = !checked.valid || !isEdited();
    fill(state, checked.valid ? badge("valid", "good") : badge("not valid", "bad"));
    const failure = checked.failure && notice("bad", "", checked.failure);
    fill(problems, failure || (checked.findings.length ? checked.findings.map(showRemark) : empty("No mistakes.")));
    fill(trial, dryRun ? showDryRun(dryRun) : empty("It runs once the flow is valid. Nothing is sent or stored."));
  }

  const apply = adminButton(
    session,
    "Apply…",
    async () => {
      // Somebody else may have changed it since it was opened.
      const [text, opened] = [editor.text, flow.text];
      flow = await get("flow", signal);
      const overtaken =
        flow.text !== opened && h("p", { class: "notice bad" }, "The running flow has changed since you opened it.");
      const body = [
        overtaken,
        dryRun && [h("p", {}, `This ${describe(dryRun.difference)}.`), verdict(dryRun)],
        diff(flow.text, text),
      ];
      if (!(await confirmed("Apply this flow?", body, "Apply"))) return;
      /** @type {Applied} */
      const applied = await call("PUT", "flow", { body: text });
      toast(`Applied: it ${describe(applied)}.`);
      for (const queue of applied.unread_queues)
        toast(`Nothing reads the queue ${queue} now. Its records are kept.`, "bad");
      flow = await get("flow", signal);
      reset();
    },
    "primary",
  );

  function reset() {
    editor.area.value = flow.text;
    editor.mark([]);
    edited();
  }

  const revert = adminButton(session, "Revert", reset);
  if (!canEdit) {
    const why =
      flow.origin === "pushed" ? "This flow was pushed, and only another push changes it." : "Your token is read-only.";
    return void fill(page, heading("Editor", h("span", { class: "muted" }, why)), editor.element);
  }
  const main = h("div", { class: "stack" }, editor.element, card("Changes", changes));
  const side = h("div", { class: "stack" }, card("Mistakes", problems), card("Dry run", trial));
  fill(page, heading("Editor", state, revert, apply), h("div", { class: "columns editor" }, main, side));
  edited();
}
