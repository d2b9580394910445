use std::collections::BTreeSet;

use serde_json::Value;

use super::{Plant, ROWS, SENSORS, flow};
use crate::support::browser::Browser;
use crate::support::{curl, free_port, wait_for, wait_until};

#[test]
fn status_provenance_and_the_console_on_one_node_cover_all() {
    let (mut plant, port, token) =
        (Plant::new(&flow(&[SENSORS, ROWS], "sensors, rows")), free_port(), "0123456789abcdef0123");
    plant.nodes[0].agent.append("agent.yaml", format!("web: {{ listen: '127.0.0.1:{port}', token_file: token }}\n"));
    plant.nodes[0].agent.write("token", token);
    plant.start();
    plant.publish(1..=30);
    plant.expect(1..=30);
    let get = |path: &str| {
        curl(
            "GET",
            &format!("http://127.0.0.1:{port}/api/v1/{path}"),
            &["-H", &format!("Authorization: Bearer {token}")],
            b"",
        )
    };
    let node = &plant.nodes[0];
    wait_until("the table has all", || {
        let table = node.succeed(&["cluster", "status"]);
        table.contains("3 of 3 nodes")
            && table.lines().any(|line| line.split_whitespace().take(3).eq(["sensors", "mqtt_in", "30"]))
    });
    wait_until("the status names the roles", || {
        ["primary", "coordinator"].iter().all(|it| node.succeed(&["status"]).contains(it))
    });

    let hits = wait_for("pages of seven hold each event once", || {
        let (mut hits, mut after) = (Vec::<Value>::new(), Some(String::new()));
        while let Some(cursor) = after {
            let page = get(&format!("provenance?kind=receive&limit=7{cursor}")).json();
            hits.extend(page["events"].as_array()?.clone());
            after = page["next"].as_str().map(|next| format!("&after={next}"));
        }
        (hits.len() == 30).then_some(hits)
    });
    let distinct = |key: &str| hits.iter().map(|hit| hit[key].as_str().unwrap()).collect::<BTreeSet<_>>().len();
    assert_eq!((distinct("id"), distinct("node")), (30, 3));
    assert!(hits.iter().map(|hit| hit["time"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap()).rev().is_sorted());
    let far = hits.iter().find(|hit| hit["node"] == "c").unwrap()["id"].as_str().unwrap();
    wait_until("another node's record is found", || {
        node.agent.cli(&["provenance", "lineage", far]).stdout.contains("send")
    });

    let browser = Browser::open(1360, 860);
    browser.go(&format!("http://127.0.0.1:{port}/#token={token}"));
    browser.click("nav a", "Provenance");
    browser.sees("td[data-title=Node]", "c");
    browser.inspect("cluster-provenance");
    plant.nodes[2].agent.kill();
    browser.click("nav a", "Cluster");
    browser.sees("tr", "cdisconnected");
    browser.sees(".badge", "primary");
    browser.sees("tr", "sensorsmqtt_in");
    browser.inspect("cluster");
    let search = || plant.nodes[1].agent.cli(&["provenance", "search"]).stderr;
    wait_until("a search says what it lacks", || search().contains("leaves out c: it is disconnected"));
}
