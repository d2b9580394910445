// Every device of a fleet, and how its last rollout is going.

import { get, repeat } from "../api.js";
import { badge, card, empty, fill, h, heading, notice, reasonOf, refresh, Table, tile } from "../dom.js";
import { counted, describeStuck, duration, grouped } from "../format.js";

/** The table shows this many devices, the troubled ones first. The filter finds any other. */
const MOST_ROWS = 200;

/** @type {Record<string, string>} In the order of the progress bar. */
const TONES = { done: "good", on_trial: "info", failed: "bad", reverted: "warn", waiting: "", offline: "off" };

/**
 * @param {Device} device
 * @returns {[word: string, tone: string]}
 */
function stateOf({ online, on_trial, health, stuck }) {
  if (!online) return ["offline", "bad"];
  if (on_trial) return ["on trial", "info"];
  return health.ok && !stuck ? ["ok", "good"] : ["degraded", "warn"];
}

/** @param {Device[]} devices */
function tiles(devices) {
  /** @type {(figure: (device: Device) => number | boolean) => number} */
  const total = (figure) => devices.reduce((sum, device) => sum + Number(figure(device)), 0);
  const [offline, degraded] = ["offline", "degraded"].map((word) => total((device) => stateOf(device)[0] === word));
  const [queued, dead] = [total(({ health }) => health.queued), total(({ health }) => health.dead_letters)];
  return [
    tile("Online", grouped(devices.length - offline), `of ${counted(devices.length, "device")}`),
    tile("Offline", grouped(offline), "as the broker tells", offline ? "bad" : ""),
    tile("Degraded", grouped(degraded), "online, with a problem", degraded ? "bad" : ""),
    tile("Queued", grouped(queued), "records, at the last reports"),
    tile("Dead letters", grouped(dead), "at the last reports", dead ? "bad" : ""),
  ];
}

/** @param {Push} push */
const deedOf = ({ deed, flow, undone }) =>
  ({ push: flow, undo: `rollback of ${undone}`, keys: "change of keys" })[deed];

/** @param {Fleet["rollout"]} rollout */
function progress(rollout) {
  if (!rollout) return empty("Nothing has been pushed.");
  const [{ push }, devices] = [rollout, Object.entries(rollout.devices)];
  const groups = Object.entries(TONES)
    .map(([state, tone]) => ({
      word: state.replace("_", " "),
      tone,
      count: devices.filter(([, it]) => it.state === state).length,
    }))
    .filter(({ count }) => count);
  const segments = groups.map(({ tone, count }) => {
    const segment = h("span", { class: tone });
    segment.style.flexGrow = String(count);
    return segment;
  });
  const done = groups.find(({ word }) => word === "done")?.count ?? 0;
  const bar = {
    class: "progress",
    role: "progressbar",
    "aria-label": "Devices done",
    "aria-valuenow": done,
    "aria-valuemax": devices.length,
  };
  const reasons = devices.filter(([, { reason }]) => reason).slice(0, 5);
  return [
    h(
      "p",
      {},
      h("strong", {}, push.flow),
      ` to ${push.to}, as version ${push.version}`,
      push.message && `: ${push.message}`,
    ),
    h("div", bar, segments),
    h(
      "div",
      { class: "actions start" },
      groups.map(({ word, tone, count }) => badge(`${grouped(count)} ${word}`, tone)),
    ),
    reasons.map(([id, { state, reason }]) => notice(state === "failed" ? "bad" : "warn", id, reason ?? "")),
  ];
}

/** @param {Device} device */
const labelsOf = ({ labels }) => Object.entries(labels).map(([name, value]) => `${name}=${value}`);

/** @param {[string, Device]} entry */
function cells([id, device]) {
  const { health, stuck, refused } = device;
  const notes = [stuck && describeStuck(stuck), refused && `refused a push: ${refused}`, ...health.problems];
  return [
    [h("strong", {}, id), h("small", { class: "muted" }, labelsOf(device).join(" · "))],
    badge(...stateOf(device)),
    device.origin === "pushed" ? String(device.version) : device.origin,
    grouped(health.queued),
    health.oldest_seconds === null ? "" : duration(health.oldest_seconds),
    grouped(health.dead_letters),
    notes.map((note) => note && reasonOf(note)),
  ];
}

/** @type {(page: HTMLElement, visit: Visit) => Promise<void>} */
export async function fleetScreen(page, { signal }) {
  const [problem, summary, rollout, count] = [
    h("div"),
    h("div", { class: "tiles" }),
    h("div"),
    h("div", { class: "foot muted" }),
  ];
  const devices = new Table(["Device", "State", "Flow", "Queued#", "Oldest#", "Dead letters#", "Problems"]);
  const pushes = new Table(["Version", "What", "To", "Message", "Outcome", "Done#", "Failed#"]);
  const filter = h("input", {
    type: "search",
    placeholder: "Filter by id, label or state",
    "aria-label": "Filter the devices",
    input: load,
  });

  async function load() {
    /** @type {Fleet} */
    const fleet = await get("fleet", signal);
    const [all, wanted] = [Object.entries(fleet.devices), filter.value.trim().toLowerCase()];
    const isWell = (/** @type {Device} */ device) => Number(stateOf(device)[0] === "ok");
    const matching = all
      .filter(([id, device]) => [id, stateOf(device)[0], ...labelsOf(device)].join(" ").toLowerCase().includes(wanted))
      .sort(([a, one], [b, other]) => isWell(one) - isWell(other) || a.localeCompare(b, "en", { numeric: true }));
    refresh(problem, fleet.problem && notice("bad", "broker", fleet.problem));
    refresh(summary, tiles(all.map(([, device]) => device)));
    refresh(rollout, progress(fleet.rollout));
    refresh(
      devices.body,
      matching.slice(0, MOST_ROWS).map((entry) => devices.row(cells(entry))),
    );
    refresh(count, `${grouped(Math.min(MOST_ROWS, matching.length))} of ${counted(all.length, "device")}`);
    const rows = fleet.history.slice(0, 10).map((push) => {
      const outcome = badge(push.outcome, TONES[push.outcome]);
      return pushes.row([
        String(push.version),
        deedOf(push),
        push.to,
        push.message,
        outcome,
        grouped(push.running),
        grouped(push.failed),
      ]);
    });
    refresh(pushes.body, rows);
  }

  document.title = "Fleet · Weirgate";
  fill(
    page,
    heading("Fleet", filter),
    problem,
    summary,
    card("Last rollout", rollout),
    card("Devices", devices.element, count),
    card("Pushes", pushes.element),
  );
  repeat(1000, signal, load);
}
