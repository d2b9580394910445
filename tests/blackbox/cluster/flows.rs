use super::{Node, Plant, SENSORS, flow};
use crate::support::{Ran, noise, wait_until};

fn marked(mark: &str) -> String {
    flow(&[SENSORS], "sensors") + &format!("# {mark}\n")
}

#[track_caller]
fn wait_for_flow(node: &Node, mark: &str) {
    node.agent.wait_until_running();
    wait_until(&format!("{} runs `{mark}`", node.id), || node.agent.cli(&["flow", "show"]).stdout.contains(mark));
}

#[test]
fn a_flow_changed_through_any_node_reaches_all_within_what_each_allows() {
    let mut plant = Plant::started(&marked("first"));
    let [a, b, c] = &plant.nodes;
    let reading = flow(&[SENSORS, "own: { type: file_in, paths: [in.txt] }"], "sensors, own");
    b.agent.write("next.yaml", &reading);
    b.is_refused(&["flow", "apply", "next.yaml"], "allow.files");
    b.agent
        .write("next.yaml", marked("secret").replace("connection: hq", "url: 'mqtt://127.0.0.1', password: hunter2"));
    b.is_refused(&["flow", "apply", "next.yaml"], "is written out");
    assert_eq!(b.agent.read("flow.yaml"), marked("first"));

    // A node that is away keeps its queue, and takes a flow whose table is larger than ZooKeeper's values.
    c.uplink.go_down();
    plant.publish(1..=30);
    wait_until("it has a backlog", || c.queued("out") == 10);
    let rows: String = noise(100, 9000).iter().map(|row| row.replace(' ', ",") + "\n").collect();
    let steps = [
        SENSORS,
        "reading: { type: parse, from: sensors, format: json }",
        "named: { type: lookup, from: reading, table: names.csv, key: n }",
    ];
    a.agent.write("names.csv", format!("n,name\n{rows}"));
    a.agent.write("next.yaml", flow(&steps, "named") + "# second\n");
    plant.nodes[2].agent.stop();
    plant.nodes[0].succeed(&["flow", "apply", "next.yaml"]);
    plant.nodes[2].agent.start();
    plant.nodes.iter().for_each(|node| wait_for_flow(node, "# second"));
    assert!(plant.nodes[2].queued("out") >= 10);
    plant.nodes[2].uplink.restore();
    plant.publish(31..=60);
    plant.expect(1..=60);
    assert!(plant.nodes[1].agent.cli(&["audit"]).stdout.contains("node a"));
    plant.nodes[1].is_refused(&["reload"], "reload --local");

    // One that cannot run the cluster's flow says so, runs on with the last, and is not the primary.
    plant.nodes[2].agent.stop();
    plant.nodes[0].agent.stop().append("agent.yaml", "allow: { files: [.] }\n");
    plant.nodes[0].agent.start().wait_until_running();
    plant.nodes[1].agent.write("next.yaml", reading + "# third\n");
    plant.nodes[1].succeed(&["flow", "apply", "next.yaml"]);
    wait_for_flow(&plant.nodes[0], "# third");
    plant.nodes[2].agent.start();
    wait_until("the others know why", || {
        plant.nodes[0].sees("c")["problem"].as_str().is_some_and(|it| it.contains("allow.files"))
    });
    wait_for_flow(&plant.nodes[2], "# second");
    plant.nodes[1].agent.stop();
    plant.primary_where(|node| node.id == "a");

    // With ZooKeeper away a node starts with the cluster's flow, and takes no change.
    plant.zookeeper.kill();
    plant.nodes[0].agent.stop().start();
    wait_for_flow(&plant.nodes[0], "# third");
    plant.nodes[0].is_refused(&["reload", "--local"], "not in touch");
}

#[test]
fn a_push_to_one_node_reaches_those_that_trust_its_key_and_nothing_unsigned_does() {
    let mut plant = Plant::new(&marked("first"));
    let (desk, url) = (crate::support::Agent::new(&marked("pushed")), plant.broker.url());
    ["ops", "other"].iter().for_each(|key| _ = desk.json(&["fleet", "keygen", key]));
    for (node, key) in plant.nodes.iter().zip(["ops.pub", "ops.pub", "other.pub"]) {
        node.agent.write("trusted.pub", desk.read(key));
        node.agent.append("agent.yaml", format!("fleet: {{ url: '{url}', trusted_keys: [trusted.pub] }}\n"));
    }
    let mut heartbeats = plant.broker.watch("weirgate/devices/a/heartbeat");
    plant.start();
    heartbeats.receive();
    let fleet = |arguments: &[&str]| {
        let mut command = desk.command(&[&["fleet"], arguments].concat());
        let ran = Ran::of(command.env("WEIRGATE_FLEET_URL", &url).env("WEIRGATE_FLEET_KEY", "ops.key"));
        assert_eq!(ran.code, Some(0), "{ran:?}");
    };
    let [a, b, c] = &plant.nodes;
    b.is_refused(&["flow", "apply", "flow.yaml"], "only signed flows");
    fleet(&["push", "flow.yaml", "--to", "a", "--trial", "0s"]);
    wait_for_flow(b, "# pushed");
    a.wait_for_problem("not trusted");
    wait_for_flow(c, "# first");
    fleet(&["rollback"]);
    wait_for_flow(b, "# first");
}
