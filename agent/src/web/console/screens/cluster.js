// Every node of this agent's cluster, and the processors of all together.

import { get, post, repeat } from "../api.js";
import {
  adminButton,
  badge,
  card,
  confirmed,
  fill,
  h,
  heading,
  notice,
  reasonOf,
  refresh,
  Table,
  tile,
} from "../dom.js";
import { age, counted, grouped, rate } from "../format.js";

/** Each look is a question to every node, which ZooKeeper writes down. */
const PAUSE_MS = 3000;

const TONES = { connected: "good", connecting: "info", disconnected: "bad", offloading: "warn", offloaded: "off" };

/** @type {Partial<Record<ClusterNode["state"], [verb: string, effect: string]>>} */
const ACTIONS = {
  connected: ["Offload", "Its sources close, and its queued records move to the other nodes."],
  offloading: ["Resume", "It takes in records again. Those that have moved stay where they are."],
  offloaded: ["Resume", "It takes in records again."],
  disconnected: ["Remove", "It leaves the list. What is in its queues stays on its own disk."],
};

/** @type {<T>(items: T[], figure: (item: T) => number) => number} */
const sum = (items, figure) => items.reduce((total, item) => total + figure(item), 0);

/** @type {(statuses: Status[], wanted: (name: string) => boolean) => number} */
const queued = (statuses, wanted) =>
  sum(statuses, ({ queues }) => sum(queues, ({ name, records }) => (wanted(name) ? records : 0)));

/** @param {Status[]} statuses */
const backlog = (statuses) =>
  [false, true].map((dead) => queued(statuses, (name) => (name === "dead_letters") === dead));

/** @param {Cluster} cluster */
function tiles({ nodes, statuses }) {
  const [connected, primary] = [nodes.filter(({ state }) => state === "connected"), nodes.find((it) => it.primary)];
  const [answered, [waiting, dead]] = [counted(Object.keys(statuses).length, "node"), backlog(Object.values(statuses))];
  const isShort = nodes.some(({ state }) => state === "disconnected");
  return [
    tile("Connected", grouped(connected.length), `of ${counted(nodes.length, "node")}`, isShort ? "bad" : ""),
    tile("Primary", primary?.id ?? "none", "runs the sources that run once", primary ? "" : "bad"),
    tile("Queued", grouped(waiting), `records, on ${answered}`),
    tile("Dead letters", grouped(dead), `on ${answered}`, dead ? "bad" : ""),
  ];
}

/** @param {Status} status */
const problemsOf = ({ storage, processors, queues }) => [
  storage.problem && `storage: ${storage.problem}`,
  ...processors.map(({ name, problem }) => problem && `${name}: ${problem}`),
  ...queues.map(({ name, full }) => full && `${name}: its queue is full`),
];

/** @param {Status[]} statuses */
function processorRows(statuses) {
  const everywhere = statuses.flatMap(({ processors }) => processors);
  return [...new Set(everywhere.map(({ name }) => name))].map((name) => {
    const all = everywhere.filter((it) => it.name === name);
    return [
      h("strong", {}, name),
      all[0].type,
      grouped(sum(all, (it) => it.records_in)),
      grouped(sum(all, (it) => it.records_out)),
      grouped(sum(all, (it) => it.failed)),
      grouped(queued(statuses, (queue) => queue === name)),
      rate(sum(all, (it) => it.out_per_second)),
    ];
  });
}

/** @type {(page: HTMLElement, visit: Visit) => Promise<void>} */
export async function clusterScreen(page, { session, signal }) {
  const [problem, summary] = [h("div"), h("div", { class: "tiles" })];
  const nodes = new Table(["Node", "State", "For#", "Flow#", "Queued#", "Dead letters#", "Problems", "Action"]);
  const processors = new Table(["Processor", "Type", "In#", "Out#", "Failed#", "Queued#", "Rate#"]);

  /** @param {ClusterNode} node */
  function button({ id, state }) {
    const [verb, effect] = ACTIONS[state] ?? [];
    if (!verb) return undefined;
    return adminButton(session, `${verb}…`, async () => {
      if (!(await confirmed(`${verb} ${id}?`, h("p", {}, effect), verb))) return;
      await post(`cluster/${encodeURIComponent(id)}/${verb.toLowerCase()}`);
      await load();
    });
  }

  async function load() {
    /** @type {Cluster} */
    const cluster = await get("cluster", signal);
    const statuses = Object.values(cluster.statuses);
    const rows = cluster.nodes.map((node) => {
      const status = statuses.find(({ id }) => id === node.id);
      const roles = [node.primary && badge("primary", "info"), node.coordinator && badge("coordinator")];
      return nodes.row([
        h("strong", {}, node.id),
        h("span", { class: "actions start" }, badge(node.state, TONES[node.state]), roles),
        node.since && age(node.since, statuses[0].time),
        node.flow_version?.toString(),
        ...(status ? backlog([status]).map(grouped) : ["", ""]),
        [node.problem, ...(status ? problemsOf(status) : [])].map((note) => note && reasonOf(note)),
        button(node),
      ]);
    });
    refresh(problem, cluster.problem && notice("bad", "This node is on its own", cluster.problem));
    refresh(summary, tiles(cluster));
    refresh(nodes.body, rows);
    refresh(
      processors.body,
      processorRows(statuses).map((cells) => processors.row(cells)),
    );
    return cluster.name;
  }

  const title = `Cluster ${await load()}`;
  fill(
    page,
    heading(title),
    problem,
    summary,
    card("Nodes", nodes.element),
    card("All nodes together", processors.element),
  );
  setTimeout(() => repeat(PAUSE_MS, signal, async () => void (await load())), PAUSE_MS);
}
