// The running flow as a live graph.

import { get, post } from "../api.js";
import { drawDiagram, line } from "../diagram.js";
import { adminButton, attempt, badge, card, empty, facts, fill, h, heading, notice, refresh, tile } from "../dom.js";
import { age, bytes, compact, counted, describeStuck, duration, grouped, rate } from "../format.js";

/** @typedef {[tone: "bad" | "warn" | "info", who: string, text: string]} Concern */

/** An error that is older than this no longer marks its processor. */
const FRESH_ERROR_MS = 60000;

/** @type {(status: Status, name: string) => Processor | undefined} */
const processorOf = (status, name) => status.processors.find((it) => it.name === name);

/** @type {(status: Status, name: string) => Queue | undefined} */
const queueOf = (status, name) => status.queues.find((it) => it.name === name);

/**
 * @param {Status} status
 * @param {Processor} processor
 * @returns {[word: string, tone: string]}
 */
function stateOf(status, { name, stopped, problem, held, ended, errors }) {
  if (stopped) return ["stopped", "warn"];
  if (problem) return ["failing", "bad"];
  if (queueOf(status, name)?.full) return ["full", "bad"];
  if (held) return ["held back", "warn"];
  if (errors.some(({ time }) => Date.parse(status.time) - Date.parse(time) < FRESH_ERROR_MS)) return ["errors", "warn"];
  return ended ? ["ended", ""] : ["running", "good"];
}

/** @param {number} share */
function meter(share) {
  const filled = h("span", { class: share > 0.9 ? "bad" : share > 0.6 ? "warn" : "" });
  filled.style.width = share > 0 ? `${Math.min(100, Math.max(4, share * 100)).toFixed(0)}%` : "0";
  return h("span", { class: "meter" }, filled);
}

/**
 * What passes along a connection, where the processors' own figures tell it.
 * @param {Status} status
 * @param {Graph} graph
 * @param {Connection} connection
 */
function rateAlong(status, graph, { from, port, to }) {
  const [sender, receiver] = [from, to].map((name) => graph.processors.find((it) => it.name === name));
  const [sent, received] = [from, to].map((name) => processorOf(status, name));
  if (port !== "failure" && sender?.ports.length === 2) return sent?.out_per_second;
  const isOnlyInput = graph.connections.filter((it) => it.to === to).length === 1;
  const keepsUp = receiver?.role === "transform" || !(received?.problem || received?.stopped);
  return isOnlyInput && keepsUp ? received?.in_per_second : undefined;
}

/**
 * @param {Status} status
 * @param {Graph} graph
 */
function tiles(status, graph) {
  /** @type {(role: string, figure: (processor: Processor) => number) => number} */
  const total = (role, figure) =>
    graph.processors
      .flatMap((it) => (it.role === role && processorOf(status, it.name)) || [])
      .reduce((sum, processor) => sum + figure(processor), 0);
  const waiting = status.queues.filter(({ name, records }) => name !== "dead_letters" && records);
  const oldest = waiting.flatMap((queue) => queue.oldest ?? []).sort()[0];
  const [dead, { used_bytes, max_bytes }] = [queueOf(status, "dead_letters")?.records ?? 0, status.storage];
  return [
    tile(
      "Received",
      rate(total("source", (it) => it.in_per_second)),
      `${grouped(total("source", (it) => it.records_in))} in all`,
    ),
    tile(
      "Delivered",
      rate(total("sink", (it) => it.out_per_second)),
      `${grouped(total("sink", (it) => it.records_out))} in all`,
    ),
    tile(
      "Queued",
      grouped(waiting.reduce((sum, { records }) => sum + records, 0)),
      oldest ? `oldest ${age(oldest, status.time)}` : "nothing waits",
    ),
    tile(
      "Dead letters",
      grouped(dead),
      dead ? h("a", { href: "#/dead-letters" }, "See why") : "none",
      dead ? "bad" : "",
    ),
    tile("Storage", bytes(used_bytes), `of ${bytes(max_bytes)}`),
  ];
}

/**
 * @param {Status} status
 * @returns {(Concern | "" | false | null)[]}
 */
function fleetConcerns({ fleet }) {
  if (!fleet) return [];
  const [rejected] = fleet.rejected;
  return [
    fleet.stuck && ["bad", "fleet", describeStuck(fleet.stuck)],
    fleet.problem && ["bad", "fleet", fleet.problem],
    fleet.on_trial && ["warn", "fleet", `Version ${fleet.version} is on trial.`],
    rejected?.version > fleet.version && ["warn", "fleet", `rejected version ${rejected.version}: ${rejected.reason}`],
  ];
}

/**
 * @param {Status} status
 * @returns {(Concern | "" | false | null)[]}
 */
function clusterConcerns({ cluster }) {
  if (!cluster) return [];
  const waiting = cluster.standing_by.join(", ");
  return [
    cluster.problem && ["bad", "cluster", cluster.problem],
    waiting && ["info", "cluster", `Only the primary runs ${waiting}, and this node is not the primary.`],
  ];
}

/** @param {Status} status */
function concerns(status) {
  /** @type {(Concern | "" | 0 | false | null)[]} */
  const all = [status.storage.problem && ["bad", "storage", status.storage.problem], ...fleetConcerns(status)];
  all.push(...clusterConcerns(status));
  for (const damage of status.storage.damage) all.push(["bad", "storage", damage]);
  for (const { name, full, unread, dropped, records } of status.queues) {
    all.push(full && ["bad", name, "Its queue is full, and holds its senders back."]);
    all.push(unread && ["warn", name, `No processor reads this queue, which holds ${counted(records, "record")}.`]);
    all.push(dropped && ["warn", name, `${counted(dropped, "record")} dropped to make room.`]);
  }
  for (const { name, stopped, problem, never_seen, errors } of status.processors) {
    all.push(stopped && ["warn", name, "It is stopped."]);
    const last = errors.at(-1);
    all.push(
      problem
        ? ["bad", name, problem]
        : last
          ? ["warn", name, `${last.message} (${age(last.time, status.time)} ago)`]
          : null,
    );
    for (const field of never_seen) all.push(["warn", name, `No record has had “${field}”. Is it misspelt?`]);
  }
  const found = all.flatMap((concern) => (concern ? [concern] : [])).sort(([a], [b]) => a.localeCompare(b));
  if (!found.length) return empty("Nothing needs attention.");
  return found.map((concern) => notice(...concern));
}

/**
 * @param {Status} status
 * @param {Processor} processor
 */
function boxContent(status, processor) {
  const [[state, tone], queue] = [stateOf(status, processor), queueOf(status, processor.name)];
  const failed = processor.failed > 0 && h("span", { class: "failed" }, `${compact(processor.failed)} failed`);
  return [
    h(
      "span",
      { class: "name" },
      h("strong", {}, processor.name),
      h("span", { class: `dot ${tone}`, role: "img", "aria-label": state }),
    ),
    h(
      "span",
      { class: "line" },
      h("code", {}, processor.type),
      state !== "running" && h("span", { class: tone }, state),
    ),
    h("span", { class: "line" }, `${compact(processor.records_out)} out`, failed),
    queue &&
      h(
        "span",
        { class: "queue" },
        meter(queue.bytes / (queue.max_bytes ?? Infinity)),
        `${compact(queue.records)} queued`,
      ),
  ];
}

/**
 * @param {Status} status
 * @param {Processor} processor
 */
function details(status, processor) {
  const queue = queueOf(status, processor.name);
  /** @type {[string, Child][]} */
  const pairs = [
    ["State", badge(...stateOf(status, processor))],
    ["In", `${grouped(processor.records_in)}, at ${rate(processor.in_per_second)}`],
    ["Out", `${grouped(processor.records_out)}, at ${rate(processor.out_per_second)}`],
    ["Dropped", grouped(processor.dropped)],
    ["Failed", grouped(processor.failed)],
  ];
  if (queue)
    pairs.push([
      "Queue",
      `${counted(queue.records, "record")}, ${bytes(queue.bytes)} of ${bytes(queue.max_bytes ?? 0)}`,
    ]);
  for (const [name, count] of Object.entries(processor.counters))
    pairs.push([name.replaceAll("_", " "), grouped(count)]);
  const errors = processor.errors.toReversed().map(({ time, message, count }) => {
    const when = `${age(time, status.time)} ago${count > 1 ? `, ${grouped(count)} times` : ""}`;
    return notice("warn", when, message);
  });
  return [facts(pairs), errors];
}

/** @type {(page: HTMLElement, visit: Visit) => Promise<void>} */
export async function flowScreen(page, { session, signal, onStatus }) {
  const [summary, frame, uptime] = [h("div", { class: "tiles" }), h("div"), h("span", { class: "muted" })];
  const [attention, title, figures, tools] = [h("div"), h("h2"), h("div"), h("div", { class: "actions" })];
  const panels = [h("section", { class: "card" }, title, figures, tools), card("Needs attention", attention)];
  panels[1].classList.add("attention");
  fill(
    page,
    heading("Flow", uptime),
    summary,
    h("section", { class: "card graph" }, frame),
    h("div", { class: "columns" }, panels),
  );
  /** @type {Graph} */
  let graph = { processors: [], connections: [] };
  /** @type {Map<string, HTMLElement>} */
  let boxes = new Map();
  /** @type {(import("../diagram.js").Arrow & Connection & { label: HTMLElement })[]} */
  let arrows = [];
  /** @type {Status | undefined} */
  let latest;
  let [selected, looks] = ["", 0];

  const switchButton = adminButton(session, "Stop", async () => {
    const verb = latest && processorOf(latest, selected)?.stopped ? "start" : "stop";
    await post(`processors/${encodeURIComponent(selected)}/${verb}`);
    update(await get("status", signal));
  });

  /** @param {string} name */
  function choose(name) {
    selected = name;
    const [tap, events] = [
      `#/tap/${encodeURIComponent(name)}`,
      `#/provenance?${new URLSearchParams({ processor: name })}`,
    ];
    const links = [
      h("a", { class: "button", href: tap }, "Tap"),
      h("a", { class: "button", href: events }, "Provenance"),
    ];
    fill(title, name);
    fill(tools, name && [links, switchButton]);
    for (const [other, box] of boxes) box.ariaPressed = String(other === name);
    if (latest) update(latest);
  }

  async function load() {
    /** @type {Graph} */
    const loaded = await get("flow/graph", signal);
    panels[0].hidden = !loaded.processors.length;
    if (panels[0].hidden) fill(frame, empty("No flow is running."));
    if (JSON.stringify(loaded) === JSON.stringify(graph)) return;
    graph = loaded;
    /** @param {string} name */
    const pick = (name) => {
      choose(name);
      tools.scrollIntoView({ block: "nearest", behavior: "smooth" });
    };
    boxes = new Map(
      graph.processors.map(({ name, role }) => [name, h("button", { class: `box ${role}`, click: () => pick(name) })]),
    );
    arrows = graph.connections.map((connection) => {
      const output = `${connection.from}.${connection.port}`;
      const label = h("a", { class: "label", href: `#/tap/${encodeURIComponent(output)}`, title: `Tap ${output}` });
      return { ...connection, line: line(connection.port === "failure" ? "failure" : ""), label };
    });
    choose(boxes.has(selected) ? selected : (graph.processors[0]?.name ?? ""));
    if (boxes.size) drawDiagram(frame, boxes, arrows);
  }

  /** @param {Status} status */
  function update(status) {
    latest = status;
    refresh(uptime, `Up ${duration(status.uptime_seconds)} · Weirgate ${status.version}`);
    refresh(summary, tiles(status, graph));
    refresh(attention, concerns(status));
    for (const processor of status.processors) {
      const box = boxes.get(processor.name);
      if (box) refresh(box, boxContent(status, processor));
      box?.classList.toggle("failing", stateOf(status, processor)[1] === "bad");
      if (processor.name !== selected) continue;
      refresh(figures, details(status, processor));
      refresh(switchButton, processor.stopped ? "Start" : "Stop");
    }
    for (const arrow of arrows) {
      const passing = rateAlong(status, graph, arrow);
      arrow.line.classList.toggle("flowing", Boolean(passing));
      refresh(
        arrow.label,
        arrow.port !== "success" && h("strong", {}, arrow.port),
        passing === undefined ? "tap" : rate(passing),
      );
    }
  }

  await load();
  onStatus((status) => {
    update(status);
    // The status does not show a change that only moves a connection.
    if (status.processors.length !== boxes.size || ++looks % 5 === 0) attempt(load);
  });
}
