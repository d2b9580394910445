//! What ends a node's right to be primary, short of its death.

use std::process::Command;

use rustix::process::{Pid, Resource, Rlimit, prlimit};
use zookeeper_client::{Acls, CreateMode};

use super::zookeeper::ZooKeeper;
use super::{Plant, ROWS, flow};
use crate::support::wait_until;

#[test]
fn zookeeper_refuses_the_position_of_a_primary_that_does_not_know_that_its_term_is_over() {
    let mut plant = Plant::with(&flow(&[ROWS], "rows"), ZooKeeper::alone(2000), "timeout: 30s");
    plant.nodes[0].uplink.go_down();
    plant.insert(1..=10);
    plant.zookeeper.start().figure("Mode");
    plant.nodes[0].agent.start();
    let node = &plant.nodes[0];
    wait_until("its position waits for the delivery", || node.queued("out") >= 10);

    // A node whose place is taken keeps its session, and looks no further.
    plant.zookeeper.with_client(async |client| {
        let (place, mut writer) = ("/weirgate/plant/present/a", client.new_multi_writer());
        writer.add_delete(place, None)?;
        writer.add_create(place, &[], &CreateMode::Persistent.with_acls(Acls::creator_all()))?;
        Ok(writer.commit().await?)
    });
    node.wait_for_problem("`a`");
    plant.zookeeper.with_client(async |client| Ok(client.set_data("/weirgate/plant/term", &[], None).await?));
    node.uplink.restore();
    wait_until("it has tried", || node.agent.log().contains("cannot tell the cluster the position of rows"));
    let told =
        plant.zookeeper.with_client(async |client| Ok(client.list_children("/weirgate/plant/positions").await?));
    assert!(told.is_empty() && node.terms() == 1, "{told:?}");
}

#[test]
fn a_primary_whose_disk_takes_no_write_gives_way_and_leaves_no_gap() {
    let mut plant = Plant::new(&flow(&[ROWS], "rows"));
    plant.zookeeper.start().figure("Mode");
    for node in &mut plant.nodes[..2] {
        // The limit below is to fail its writes, and neither to end it nor to reach its log.
        let mut run = Command::new("bash");
        run.args(["-c", r#"trap '' XFSZ; exec "$0" run --config agent.yaml --data-dir data 2> >(cat >&2)"#]);
        run.arg(env!("CARGO_BIN_EXE_weirgate")).current_dir(node.agent.path(""));
        node.agent.spawn(run);
    }
    plant.insert(1..=10);
    plant.expect(1..=10);
    let old = plant.primary_where(|_| true);
    let pid = Pid::from_raw(plant.nodes[old].agent.pid() as i32);
    let limit_files = |bytes| prlimit(pid, Resource::Fsize, Rlimit { current: bytes, maximum: None }).unwrap();
    limit_files(Some(0));
    plant.insert(11..=20);
    plant.expect(1..=20);

    limit_files(None);
    plant.nodes[1 - old].agent.stop();
    plant.insert(21..=30);
    plant.expect(1..=30);
}
