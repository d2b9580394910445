use rustix::process::Signal;

use super::{Node, Plant, ROWS, flow};
use crate::support::wait_until;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    Kill,
    Freeze,
    Partition,
}

impl Failure {
    pub fn strike(self, node: &mut Node) {
        match self {
            Self::Kill => _ = node.agent.kill(),
            Self::Freeze => node.agent.signal(Signal::STOP),
            Self::Partition => {
                // Every request to ZooKeeper starts with a zero byte.
                node.to_zookeeper.mute_at([0]);
                wait_until("the link is silent", || node.to_zookeeper.is_mute());
            }
        }
    }

    pub fn mend(self, node: &mut Node) {
        match self {
            Self::Kill => _ = node.agent.start(),
            Self::Freeze => node.agent.signal(Signal::CONT),
            Self::Partition => node.to_zookeeper.restore(),
        }
    }
}

fn another_takes_over_with_no_gap(failure: Failure) {
    let mut plant = Plant::started(&flow(&[ROWS], "rows"));
    plant.insert(1..=98);
    plant.pass_position(98);

    plant.nodes.iter().for_each(|node| node.uplink.go_down());
    plant.insert(101..=300);
    let old = plant.primary_where(|node| node.queued("out") >= 200);
    // Time in which a position that did not wait for delivery would be written.
    std::thread::sleep(std::time::Duration::from_millis(2500));
    let (id, taken, terms) = (plant.nodes[old].id, plant.nodes[old].taken("rows"), plant.nodes[old].terms());
    failure.strike(&mut plant.nodes[old]);
    plant.nodes.iter().filter(|node| node.id != id).for_each(|node| node.uplink.restore());
    let new = plant.primary_where(|node| node.id != id);
    plant.insert(301..=398);
    let again = plant.expect(1..=398);
    assert!(again.iter().all(|n| *n > 98), "it went back behind the cluster's position: {again:?}");
    wait_until("the old one is disconnected", || plant.nodes[new].sees(id)["state"] == "disconnected");

    // Back as an ordinary node, it reads nothing, and its backlog leaves without moving the position.
    plant.pass_position(398);
    failure.mend(&mut plant.nodes[old]);
    plant.nodes[old].uplink.restore();
    plant.wait_until_whole();
    wait_until("its backlog is sent", || plant.nodes[old].queued("out") == 0);
    let (taken_since, terms_since) = (plant.nodes[old].taken("rows"), plant.nodes[old].terms());
    let expected = if failure == Failure::Kill { 0 } else { taken };
    assert!(taken_since == expected || terms_since > terms, "it took {taken_since} rows, and had {taken}");

    // As the primary again, it goes on from the cluster's position and not from its own.
    plant.nodes.iter_mut().filter(|node| node.id != id).for_each(|node| _ = node.agent.stop());
    plant.insert(401..=410);
    let again = plant.expect(1..=410);
    assert!(!again.iter().any(|n| (301..=398).contains(n)), "{again:?}");
}

#[test]
fn after_the_primary_is_killed_with_a_backlog_another_reads_on_with_no_gap() {
    another_takes_over_with_no_gap(Failure::Kill);
}

#[test]
fn after_the_primary_is_frozen_with_a_backlog_another_reads_on_with_no_gap() {
    another_takes_over_with_no_gap(Failure::Freeze);
}

#[test]
fn after_the_primary_is_cut_off_with_a_backlog_another_reads_on_with_no_gap() {
    another_takes_over_with_no_gap(Failure::Partition);
}

#[test]
fn rows_that_a_merge_still_holds_do_not_count_as_delivered() {
    let mut plant = Plant::started(&flow(&[ROWS, "fifty: { type: merge, from: rows, count: 50, age: 1h }"], "fifty"));
    plant.insert(1..=30);
    let old = plant.primary_where(|node| node.taken("fifty") >= 30 && node.queued("fifty") == 0);
    // Time in which a position that did not wait for the merge would be written.
    std::thread::sleep(std::time::Duration::from_millis(2500));
    plant.nodes[old].agent.kill();
    plant.insert(31..=150);
    plant.expect(1..=50);
}

#[cfg(feature = "workflows")]
#[test]
fn a_schedule_runs_on_the_primary_and_the_next_makes_up_for_the_slots_between() {
    let mut plant = Plant::started(
        "workflows:
  tick:
    schedule: { cron: '*/2 * * * * *', missed: all }
    steps:
      tell: { type: mqtt, connection: hq, topic: up, content: '{{ run.time }}' }",
    );
    let slot_of = |plant: &mut Plant| {
        crate::support::text(&plant.upstream.receive().payload).parse::<jiff::Timestamp>().unwrap().as_second()
    };
    let mut slots = std::collections::BTreeSet::from([slot_of(&mut plant)]);
    plant.zookeeper.wait_for_position(0);
    let old = plant.primary_where(|node| node.taken("tick-schedule") > 0);
    let is_idle = |node: &Node| node.taken("tick-schedule") == 0 || node.terms() > 0;
    assert!(plant.nodes.iter().all(is_idle));
    plant.nodes[old].agent.kill();
    plant.primary_where(|_| true);
    let (first, end) = (slots.first().copied().unwrap(), jiff::Timestamp::now().as_second());
    let began = std::time::Instant::now();
    while !(first..=end).step_by(2).all(|slot| slots.contains(&slot)) {
        assert!(began.elapsed() < 2 * crate::support::PATIENCE, "a slot is missing: {slots:?}");
        slots.insert(slot_of(&mut plant));
    }
}
