//! Three agents with a real ZooKeeper and a real Mosquitto.
//!
//! On a busy machine a short session can time out at any moment, so no test counts on a role staying where it is.

mod access;
mod advice;
mod flows;
mod measures;
mod offload;
mod outages;
mod primacy;
mod sharing;
mod takeover;
mod views;
pub mod zookeeper;

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::ops::RangeInclusive;
use std::os::unix::net::UnixStream;

use serde_json::Value;
use tempfile::TempDir;

use self::zookeeper::{PASSWORD, ZooKeeper};
use crate::support::{Agent, Mosquitto, Peer, Proxy, wait_for, wait_until};

const IDS: [&str; 3] = ["a", "b", "c"];
const SENSORS: &str = "sensors: { type: mqtt_in, connection: plant, topics: ['in/#'], share: true }";
const ROWS: &str = "rows: { type: sql_in, connection: db, table: readings, cursor: n, every: 100ms }";

/// A flow of these processors, and a sink `out` that publishes what `from` gives.
fn flow(processors: &[&str], from: &str) -> String {
    format!(
        "processors:\n  {}\n  out: {{ type: mqtt_out, from: [{from}], connection: hq, topic: up }}\n",
        processors.join("\n  ")
    )
}

struct Node {
    id: &'static str,
    agent: Agent,
    to_zookeeper: Proxy,
    /// Its connection `hq` to the broker. `plant` goes there directly.
    uplink: Proxy,
}

impl Node {
    /// Null while it does not answer. It asks the socket, since a process for each look would load the machine.
    fn status(&self) -> Value {
        let ask = || {
            let (mut socket, mut line) =
                (UnixStream::connect(self.agent.path("data/control.sock")).ok()?, String::new());
            socket.write_all(b"{\"command\":\"status\"}\n").ok()?;
            BufReader::new(socket).read_line(&mut line).ok()?;
            Some(serde_json::from_str::<Value>(&line).ok()?["ok"].take())
        };
        std::thread::sleep(std::time::Duration::from_millis(10));
        ask().unwrap_or_default()
    }

    fn entry(&self, list: &str, key: &str, name: &str) -> Value {
        let status = self.status();
        status
            .pointer(list)
            .and_then(|list| list.as_array()?.iter().find(|it| it[key] == name).cloned())
            .unwrap_or_default()
    }

    /// What this node knows of that one.
    fn sees(&self, id: &str) -> Value {
        self.entry("/cluster/nodes", "id", id)
    }

    fn processor(&self, name: &str) -> Value {
        self.entry("/processors", "name", name)
    }

    fn taken(&self, source: &str) -> u64 {
        self.processor(source)["records_in"].as_u64().unwrap_or_default()
    }

    fn queued(&self, queue: &str) -> u64 {
        self.entry("/queues", "name", queue)["records"].as_u64().unwrap_or_default()
    }

    fn is_primary(&self) -> bool {
        self.sees(self.id)["primary"] == true && self.status()["cluster"]["standing_by"] == serde_json::json!([])
    }

    fn terms(&self) -> usize {
        self.agent.log().matches("this node is the primary").count()
    }

    #[track_caller]
    fn wait_for_problem(&self, cause: &str) {
        wait_until(&format!("{} says `{cause}`", self.id), || self.status()["cluster"].to_string().contains(cause));
    }

    /// Tries again while a node is out of touch.
    #[track_caller]
    fn succeed(&self, arguments: &[&str]) -> String {
        wait_for(&format!("{arguments:?} succeeds"), || {
            let ran = self.agent.cli(arguments);
            assert!(ran.code == Some(0) || is_passing(&ran.stderr), "{ran:?}");
            (ran.code == Some(0)).then_some(ran.stdout)
        })
    }

    #[track_caller]
    fn is_refused(&self, arguments: &[&str], cause: &str) {
        wait_until(&format!("{arguments:?} is refused for `{cause}`"), || {
            let ran = self.agent.cli(arguments);
            ran.code == Some(2) && ran.stderr.contains(cause)
        });
    }
}

fn is_passing(error: &str) -> bool {
    [
        "in touch",
        "out of touch",
        "does not answer",
        "is disconnected",
        "no other node",
        "connection to server",
        "session expired",
    ]
    .iter()
    .any(|words| error.contains(words))
}

struct Plant {
    nodes: [Node; 3],
    zookeeper: ZooKeeper,
    broker: Mosquitto,
    table: rusqlite::Connection,
    /// Subscribed to what the nodes send.
    upstream: Peer,
    arrived: Vec<u64>,
    _folder: TempDir,
}

impl Plant {
    /// Nothing but the broker is started.
    fn new(flow: &str) -> Self {
        Self::with(flow, ZooKeeper::alone(250), "timeout: 4s")
    }

    fn with(flow: &str, zookeeper: ZooKeeper, timeout: &str) -> Self {
        let (broker, folder) = (Mosquitto::start(), TempDir::new().unwrap());
        let path = folder.path().join("plant.db");
        let table = rusqlite::Connection::open(&path).unwrap();
        table.execute_batch("PRAGMA journal_mode = WAL; CREATE TABLE readings (n INTEGER PRIMARY KEY)").unwrap();
        let nodes = IDS.map(|id| {
            let (agent, to_zookeeper, uplink) = (Agent::new(flow), Proxy::to(zookeeper.port), Proxy::to(broker.port));
            let settings = format!(
                "id: {id}\ncluster: {{ name: plant, zookeeper: '127.0.0.1:{}', password_file: password, {timeout} }}
connections:
  plant: {{ url: '{}' }}
  hq: {{ url: '{}', max_backoff: 500ms }}
  db: {{ url: 'sqlite://{}' }}\n",
                to_zookeeper.port,
                broker.url(),
                uplink.url(),
                path.display()
            );
            agent.write("agent.yaml", settings);
            agent.write("password", format!("{PASSWORD}\n"));
            Node { id, agent, to_zookeeper, uplink }
        });
        Self { nodes, zookeeper, upstream: broker.watch("up"), broker, table, arrived: Vec::new(), _folder: folder }
    }

    fn started(flow: &str) -> Self {
        let mut plant = Self::new(flow);
        plant.start();
        plant
    }

    fn start(&mut self) {
        self.zookeeper.start().figure("Mode");
        self.nodes.iter_mut().for_each(|node| _ = node.agent.start());
        self.wait_until_whole();
    }

    #[track_caller]
    fn wait_until_whole(&self) {
        for node in &self.nodes {
            wait_until(&format!("{} sees all connected", node.id), || {
                IDS.iter().all(|id| node.sees(id)["state"] == "connected")
            });
            wait_until("it has no problem", || node.status()["cluster"]["problem"].is_null());
            wait_until("it has subscribed", || node.processor("sensors")["problem"].is_null());
        }
    }

    #[track_caller]
    fn primary_where(&self, holds: impl Fn(&Node) -> bool) -> usize {
        wait_for("there is such a primary", || self.nodes.iter().position(|node| holds(node) && node.is_primary()))
    }

    fn insert(&self, rows: RangeInclusive<u64>) {
        let values: Vec<_> = rows.map(|n| format!("({n})")).collect();
        self.table.execute(&format!("INSERT INTO readings VALUES {}", values.join(",")), []).unwrap();
    }

    fn publish(&self, numbers: RangeInclusive<u64>) {
        let mut sensor = self.broker.peer();
        numbers.for_each(|n| _ = sensor.publish("in/pump", format!("{{\"n\":{n}}}")));
    }

    /// Receives until each of these numbers has come as a field `n`. Gives those that came meanwhile, repeats included.
    #[track_caller]
    fn expect(&mut self, numbers: RangeInclusive<u64>) -> Vec<u64> {
        let (before, mut missing) = (self.arrived.len(), BTreeSet::from_iter(numbers));
        self.arrived.iter().for_each(|n| _ = missing.remove(n));
        while !missing.is_empty() {
            let message: Value = serde_json::from_slice(&self.upstream.receive().payload).unwrap();
            for record in message.as_array().map_or(std::slice::from_ref(&message), Vec::as_slice) {
                self.arrived.push(record["n"].as_u64().unwrap());
                missing.remove(&self.arrived[self.arrived.len() - 1]);
            }
        }
        self.arrived[before..].into()
    }

    /// Adds two rows after `last`, and returns once the cluster's position is past `last`.
    fn pass_position(&mut self, last: u64) {
        self.expect(1..=last);
        let mut written = self.zookeeper.wait_for_position(0);
        // The first write after now may still be of an earlier position.
        for row in [last + 1, last + 2] {
            self.insert(row..=row);
            written = self.zookeeper.wait_for_position(written);
        }
        self.expect(1..=last + 2);
    }
}
