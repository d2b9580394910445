use crate::support::{Agent, Ran, recipe};

const CLUSTER: &str = "cluster: { name: plant, zookeeper: '127.0.0.1:2181' }";

fn check(settings: &str, processors: &str) -> Ran {
    let agent = Agent::new(&format!("processors:\n  {processors}\n"));
    agent.write("agent.yaml", settings);
    agent.cli(&["check"])
}

#[test]
fn check_says_where_sharing_breaks_order_or_a_window() {
    let flow = |keys: &str| {
        format!(
            "sensors: {{ type: mqtt_in, url: 'mqtt://127.0.0.1', topics: ['in/#'], {keys} }}
  reading: {{ type: parse, from: sensors, format: json }}
  minute: {{ type: window, from: reading, size: 1m, fields: {{ n: count() }} }}
  out: {{ type: mqtt_out, from: minute, url: 'mqtt://127.0.0.1', topic: 'in/{{{{ n }}}}' }}"
        )
    };
    let said = check(CLUSTER, &flow("")).stderr;
    for words in ["lose their order", "in `minute` each node sums up its own part", "go round", "run_on: primary"] {
        assert!(said.contains(words), "{said}");
    }
    let said = check(CLUSTER, &flow("share: true")).stderr;
    assert!(!said.contains("lose their order") && said.contains("`minute`"), "{said}");
    for (settings, keys) in [(CLUSTER, "run_on: primary"), (CLUSTER, "share: false"), ("id: alone", "")] {
        let ran = check(settings, &flow(keys));
        assert!(ran.code == Some(0) && !ran.stderr.contains("warning"), "{ran:?}");
    }
    assert!(check(CLUSTER, &flow("client_id: gw, share: false")).stderr.contains("evict each other"));
    assert!(check(CLUSTER, &flow("run_on: leader")).stderr.contains("primary"));
}

#[test]
fn wrong_cluster_settings_are_refused_with_their_cause() {
    for (settings, cause) in [
        ("name: a/b, zookeeper: localhost", "cannot be part of a topic"),
        ("name: a, zookeeper: 'zk1:2181/chroot', password: x", "no list of servers"),
        ("name: a, zookeeper: localhost, timeout: 10ms", "out of range"),
        ("name: a, zookeeper: 'zk1:2181, zk2:2181'", "with no password"),
    ] {
        let ran = check(&format!("cluster: {{ {settings} }}"), "tick: { type: generate, count: 1 }");
        assert!(ran.code == Some(2) && ran.stderr.contains(cause), "{ran:?}");
    }
}

#[test]
fn the_recipes_flow_passes_check_without_a_warning() {
    let agent = Agent::new(&recipe("cluster/flow.yaml", &[]));
    agent.write("agent.yaml", recipe("cluster/agent.yaml", &[]));
    let ran = Ran::of(agent.command(&["check"]).env("HQ_HOST", "127.0.0.1"));
    assert!(ran.code == Some(0) && !ran.stderr.contains("warning"), "{ran:?}");
}
