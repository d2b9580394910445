use std::collections::BTreeMap;

use super::{Plant, SENSORS, flow};
use crate::support::{noise, wait_until, wait_while_it_moves};

const OWN_FILES: &str = "lines: { type: file_in, paths: [in.txt] }
  reading: { type: parse, from: lines, format: json }
  held: { type: file_in, paths: [held.txt] }
  pile: { type: merge, from: held, count: 1000, age: 1h, format: lines }
  whole: { type: file_in, paths: [big.json], format: whole }";

#[test]
fn an_offload_loses_nothing_though_either_side_is_killed() {
    const LINES: u64 = 4000;
    let mut plant = Plant::new(&flow(&[SENSORS, OWN_FILES], "sensors, reading, pile, whole"));
    plant.nodes.iter().for_each(|node| node.uplink.go_down());
    plant.zookeeper.start().figure("Mode");
    plant.nodes[0].agent.start_with(&[("WEIRGATE_FAILPOINT", "cluster.before_release:2:crash")]);
    plant.nodes[1..]
        .iter_mut()
        .for_each(|node| _ = node.agent.start_with(&[("WEIRGATE_FAILPOINT", "cluster.after_intake:3:crash")]));
    plant.wait_until_whole();
    let leaving = &plant.nodes[0];
    let lines = (1..).zip(noise(LINES as usize, 300)).map(|(n, noise)| format!("{{\"n\":{n},\"x\":\"{noise}\"}}\n"));
    leaving.agent.write("in.txt", lines.collect::<String>() + "no JSON\n");
    leaving.agent.write("held.txt", format!("{{\"n\":{}}}\n", LINES + 1));
    leaving.agent.write("big.new", format!("{{\"n\":{},\"x\":\"{}\"}}", LINES + 2, noise(1, 3 << 20)[0]));
    std::fs::rename(leaving.agent.path("big.new"), leaving.agent.path("big.json")).unwrap();
    plant.publish(LINES + 3..=LINES + 92);
    wait_until("all is queued", || {
        let queued: u64 = plant.nodes.iter().map(|node| node.queued("out")).sum();
        queued >= LINES + 91 && leaving.queued("dead_letters") == 1 && leaving.taken("pile") == 1
    });

    plant.nodes[1].is_refused(&["cluster", "offload", "aa"], "did you mean `a`");
    plant.nodes[1].succeed(&["cluster", "offload", "a", "--no-wait"]);
    wait_while_it_moves("it is offloaded", || {
        plant.nodes.iter_mut().for_each(|node| _ = node.agent.restart_if_ended());
        if plant.nodes[0].sees("a")["state"] == "offloaded" { Ok(()) } else { Err(plant.nodes[0].queued("out")) }
    });
    assert!(plant.nodes[0].agent.log().matches(" running ").count() > 1, "the sender was not killed");
    assert!(
        plant.nodes[1..].iter().any(|node| node.agent.log().matches(" running ").count() > 1),
        "no receiver was killed"
    );
    assert!(plant.nodes[1].succeed(&["cluster", "offload", "a"]).contains("a is empty"));

    // It takes no share any more, and once it is stopped it leaves the list.
    plant.publish(LINES + 93..=LINES + 122);
    assert_eq!(plant.nodes[0].queued("out"), 0);
    plant.nodes[0].agent.stop();
    wait_until("it is off the list", || plant.nodes[1].sees("a").is_null() && !plant.nodes[1].sees("b").is_null());
    assert!(plant.nodes[1..].iter().any(|node| node.queued("dead_letters") == 1));
    for node in &plant.nodes[1..] {
        let exported = node.agent.cli(&["queue", "export", "out"]).stdout;
        let mut ids = BTreeMap::<_, u32>::new();
        exported.lines().for_each(|line| *ids.entry(line.split(',').next()).or_default() += 1);
        assert!(ids.values().all(|count| *count == 1), "{} has taken a record twice", node.id);
        node.uplink.restore();
    }
    plant.expect(1..=LINES + 122);

    let node = &mut plant.nodes[0];
    node.uplink.restore();
    node.agent.start().wait_until_running();
    node.succeed(&["cluster", "resume", "a"]);
    node.agent.append("in.txt", "{\"n\":9000}\n");
    plant.expect(9000..=9000);
}
