use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::zookeeper::ZooKeeper;
use super::{IDS, Plant, ROWS, SENSORS, flow};
use crate::support::{recipe, wait_until};

/// The sensors count from here, and the rows from 1.
const SENSED: u64 = 1_000_000;

fn both() -> String {
    flow(&[ROWS, SENSORS], "rows, sensors")
}

#[test]
fn a_rolling_restart_under_load_loses_nothing() {
    let mut plant = Plant::started(&both());
    let (count, is_over, mut sensor) = (AtomicU64::new(0), AtomicBool::new(false), plant.broker.peer());
    let table = rusqlite::Connection::open(plant.table.path().unwrap()).unwrap();
    std::thread::scope(|scope| {
        let (count, is_over) = (&count, &is_over);
        scope.spawn(move || {
            // The limit ends it after a panic below.
            while !is_over.load(Relaxed) && count.load(Relaxed) < 30_000 {
                let n = count.fetch_add(1, Relaxed) + 1;
                sensor.publish("in/pump", format!("{{\"n\":{}}}", SENSED + n));
                table.execute("INSERT INTO readings VALUES (?)", [n]).unwrap();
                std::thread::sleep(std::time::Duration::from_millis(10));
            }
        });
        for at in 0..IDS.len() {
            wait_until("it is under load", || plant.nodes[at].taken("sensors") > 20);
            plant.nodes[at].agent.stop();
            let away = count.load(Relaxed);
            wait_until("more has come meanwhile", || count.load(Relaxed) > away + 30);
            plant.nodes[at].agent.start();
            plant.wait_until_whole();
        }
        is_over.store(true, Relaxed);
    });
    let count = count.into_inner();
    plant.expect(1..=count);
    plant.expect(SENSED + 1..=SENSED + count);
}

#[test]
fn while_zookeeper_is_away_only_the_primarys_sources_pause_and_its_return_needs_no_hand() {
    let mut plant = Plant::new(&both());
    let mut round = 0;
    let mut goes_on_without = |plant: &mut Plant| {
        for node in &plant.nodes {
            node.wait_for_problem("ZooKeeper");
            wait_until("its rows wait", || node.status()["cluster"]["standing_by"][0] == "rows");
            wait_until("it has subscribed", || node.processor("sensors")["problem"].is_null());
        }
        let (rows, taken) = (round * 30 + 1..=round * 30 + 30, plant.nodes.each_ref().map(|node| node.taken("rows")));
        let sensed = SENSED + rows.start()..=SENSED + rows.end();
        plant.insert(rows.clone());
        plant.publish(sensed.clone());
        plant.expect(sensed);
        assert_eq!(plant.nodes.each_ref().map(|node| node.taken("rows")), taken);
        plant.zookeeper.start();
        plant.expect(1..=*rows.end());
        plant.wait_until_whole();
        round += 1;
    };
    plant.nodes.iter_mut().for_each(|node| _ = node.agent.start());
    goes_on_without(&mut plant);
    plant.zookeeper.kill();
    goes_on_without(&mut plant);

    // Even a ZooKeeper that has lost everything gets the latest flow back, and a node that has none takes that.
    plant.nodes[0].agent.write("next.yaml", both() + "# the latest\n");
    plant.nodes[0].succeed(&["flow", "apply", "next.yaml"]);
    plant.zookeeper.kill().wipe();
    goes_on_without(&mut plant);
    let fresh = &mut plant.nodes[2].agent;
    std::fs::remove_dir_all(fresh.stop().path("data")).unwrap();
    fresh.start().wait_until_running();
    wait_until("it runs the latest", || fresh.cli(&["flow", "show"]).stdout.contains("# the latest"));
}

#[test]
fn the_recipe_runs_zookeeper_beside_each_node_and_outlives_the_loss_of_a_gateway() {
    let (mut servers, mut plant) = (ZooKeeper::ensemble(), Plant::new(&flow(&[ROWS], "rows")));
    let addresses = servers.each_mut().map(|server| format!("127.0.0.1:{}", server.start().port)).join(",");
    for node in &mut plant.nodes {
        let changes = [
            ("id: gw-1", &*format!("id: {}", node.id)),
            ("gw-1:2181,gw-2:2181,gw-3:2181", &addresses),
            ("/etc/weirgate/cluster.password", "password"),
        ];
        let own = node.agent.read("agent.yaml");
        node.agent
            .write("agent.yaml", recipe("cluster/agent.yaml", &changes) + &own[own.find("connections:").unwrap()..]);
    }
    servers.iter().for_each(|server| _ = server.figure("Mode"));
    plant.nodes.iter_mut().for_each(|node| _ = node.agent.start());
    plant.insert(1..=10);
    plant.expect(1..=10);
    let (old, leader) = (plant.primary_where(|_| true), servers.iter().position(|it| it.figure("Mode") == "leader"));
    plant.nodes[old].agent.kill();
    servers[leader.unwrap_or_default()].kill();
    plant.insert(11..=20);
    plant.expect(1..=20);
}
