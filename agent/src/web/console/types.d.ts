// The parts of the API's answers that the console reads. /api/v1/openapi.json has them in full.

type Child = Node | string | false | null | undefined | Child[];

interface Session {
  name: string;
  role: "admin" | "read_only";
  site: "agent" | "fleet";
}

/** What a screen is given. */
interface Visit {
  session: Session;
  /** What follows the screen's name in the address. */
  subject: string;
  query: URLSearchParams;
  /** Aborts when the user leaves the screen. */
  signal: AbortSignal;
  /** Calls back with the latest status, and with each one after it. */
  onStatus(listener: (status: Status) => void): void;
}

interface Processor {
  name: string;
  type: string;
  ended: boolean;
  stopped: boolean;
  held: boolean;
  records_in: number;
  records_out: number;
  dropped: number;
  failed: number;
  in_per_second: number;
  out_per_second: number;
  problem: string | null;
  counters: Record<string, number>;
  never_seen: string[];
  errors: { time: string; message: string; count: number }[];
}
interface Queue {
  name: string;
  records: number;
  bytes: number;
  max_bytes: number | null;
  oldest: string | null;
  full: boolean;
  dropped: number;
  unread: boolean;
}
interface Status {
  id: string;
  version: string;
  time: string;
  uptime_seconds: number;
  flow_version: number;
  processors: Processor[];
  queues: Queue[];
  storage: { used_bytes: number; max_bytes: number; problem: string | null; damage: string[] };
  fleet?: { version: number; on_trial: boolean; stuck: Verdict | null; rejected: Verdict[]; problem: string | null };
  cluster?: { name: string; problem: string | null; nodes: ClusterNode[]; standing_by: string[] };
}
interface ClusterNode {
  id: string;
  state: "connecting" | "connected" | "disconnected" | "offloading" | "offloaded";
  since: string | null;
  primary: boolean;
  coordinator: boolean;
  flow_version: number | null;
  problem: string | null;
}
interface Cluster extends NonNullable<Status["cluster"]> {
  statuses: Record<string, Status>;
}
interface Verdict {
  version: number;
  reason: string;
}
interface Vertex {
  name: string;
  type: string;
  role: "source" | "transform" | "stateful" | "sink";
  ports: string[];
}
interface Connection {
  from: string;
  port: string;
  to: string;
}
interface Graph {
  processors: Vertex[];
  connections: Connection[];
}
interface Series {
  measure: string;
  name: string;
  values: number[];
}
interface Plots {
  step_seconds: number;
  end: string;
  series: Series[];
}

interface StoredRecord {
  id: string;
  time: string;
  attributes: Record<string, unknown>;
  content?: unknown;
  content_base64?: string;
  content_file?: string;
}
interface Records {
  records: StoredRecord[];
  next: number;
  end: number;
}
interface Tapped {
  tap: number;
  missed: number;
  records: { port: string; record: StoredRecord }[];
}
interface Moved {
  records: number;
  left: Record<string, number>;
  ids?: string[];
}

interface Entry {
  time: string;
  kind: string;
  processor: string;
  flow_version: number;
  detail: string;
}
interface Hit extends Entry {
  id: string;
  preview: string | null;
  node?: string;
}
interface Found {
  missing?: string[];
  events: Hit[];
  next: string | null;
}
interface Relative {
  id: string;
  events: Entry[];
  parents: string[];
  parent_count: number;
  children: string[];
  child_count: number;
  waiting_in: string | null;
  preview: string | null;
}
interface Shown {
  events: Entry[];
  record: StoredRecord | null;
  queue: string | null;
  waiting: boolean;
  content_start: string | null;
}

interface FlowText {
  text: string;
  origin: "none" | "local" | "pushed";
}
interface Remark {
  severity: "error" | "warning";
  line: number;
  column: number;
  message: string;
  help: string;
}
interface Difference {
  added: string[];
  removed: string[];
  changed: Record<string, string[]>;
}
interface Pair<T> {
  running: T;
  candidate: T;
}
interface Output {
  to: string;
  detail: string;
  content: string;
}
interface DryRun {
  difference: Difference;
  inputs: number;
  differing: number;
  failing: Pair<number>;
  outputs: Record<string, Pair<number>>;
  untried: string[];
  examples: (Pair<Output[]> & { source: string; input: string })[];
}
interface Checked {
  valid: boolean;
  findings: Remark[];
  dry_run: DryRun | null;
}
interface Applied extends Difference {
  unread_queues: string[];
}
interface Change {
  time: string;
  who: string;
  what: string;
  succeeded: boolean;
  outcome: string;
}

interface Device {
  online: boolean;
  agent: string;
  labels: Record<string, string>;
  version: number;
  origin: string;
  on_trial: boolean;
  stuck: Verdict | null;
  refused: string | null;
  health: { ok: boolean; queued: number; oldest_seconds: number | null; dead_letters: number; problems: string[] };
}
interface Push {
  version: number;
  to: string;
  deed: "push" | "undo" | "keys";
  flow?: string;
  undone?: number;
  message: string | null;
  outcome: string;
  running: number;
  failed: number;
}
interface Fleet {
  devices: Record<string, Device>;
  history: Push[];
  problem: string | null;
  rollout: { push: Push; devices: Record<string, { state: string; reason?: string | null }> } | null;
}

interface JSON {
  rawJSON?(text: string): unknown;
}

interface Timed {
  started: string | null;
  ended: string | null;
}
interface RunSummary extends Timed {
  id: number;
  workflow: string;
  state: string;
  owner: string;
  error: string | null;
  parent: { id: number } | null;
}
interface Jobs {
  workflows: { name: string; triggers: string[] }[];
  runs: RunSummary[];
}
interface RunStep extends Timed {
  name: string;
  type: string;
  after: string[];
  follows_failure: boolean;
  state: string;
  attempts: number;
  error: string | null;
  outputs: Record<string, unknown>;
}
interface Run extends RunSummary {
  params: Record<string, unknown>;
  outputs: Record<string, unknown>;
  steps: RunStep[];
}
interface LogLine {
  number: number;
  time: string;
  step: string;
  text: string;
}
