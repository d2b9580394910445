//! Files that are larger than any packet.

use std::fs::{self, File};
use std::io::Write;
use std::process::Command;

use super::*;
use crate::support::wait_while_it_moves;

const WHOLE: &str = "format: whole, complete_after: 0s";

fn write_noise(agent: &Agent, megabytes: u64) -> u64 {
    let (mut file, mut block) = (File::create(agent.path("input")).unwrap(), vec![0; 1_000_000]);
    fastrand::Rng::with_seed(1).fill(&mut block);
    for number in 0..megabytes {
        block[..8].copy_from_slice(&number.to_le_bytes());
        file.write_all(&block).unwrap();
    }
    megabytes * 1_000_000
}

/// How much of a file has reached the upstream agent.
fn arrived(upstream: &Agent) -> u64 {
    let files = fs::read_dir(upstream.path("data/content")).into_iter().flatten().flatten();
    files.filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum()
}

#[track_caller]
fn expect_a_copy(gateway: &Agent, upstream: &Agent) {
    wait_while_it_moves("the file is there", || match upstream.path("output").exists() {
        true => Ok(()),
        false => Err(upstream.usage("wchar") >> 20),
    });
    gateway.wait_until_queued("up", 0);
    assert!(Command::new("cmp").args([gateway.path("input"), upstream.path("output")]).status().unwrap().success());
}

#[test]
fn a_gigabyte_crosses_in_32_mb_on_each_side_and_resumes_after_a_cut() {
    let broker = Mosquitto::as_installed();
    let link = Proxy::to(broker.port);
    let (mut gateway, mut upstream) = (gateway(&link.url(), WHOLE, ""), upstream(&broker.url(), "format: whole"));
    let size = write_noise(&gateway, 1000);
    [&gateway, &upstream].iter().for_each(|agent| agent.write("agent.yaml", "storage: { max_size: 2 GB }"));
    start_healthy(&mut upstream, "gateways");
    gateway.start();
    let mut most_kib = 0;
    for tenths in 1..10 {
        wait_while_it_moves("another tenth has arrived", || {
            // A debug build has three times the code, so that is left out, and a release build's 12 MB allowed for.
            most_kib = most_kib.max(gateway.usage("RssAnon")).max(upstream.usage("RssAnon"));
            let so_far = arrived(&upstream);
            (so_far > size / 10 * tenths || upstream.path("output").exists()).then_some(()).ok_or(so_far)
        });
        if tenths == 5 {
            link.cut();
        }
    }
    expect_a_copy(&gateway, &upstream);
    assert_eq!(link.connections(), 2);
    assert!((size..size + size / 20).contains(&bytes_on_the_wire(&gateway)));
    assert!(most_kib < 19_000, "{most_kib} KiB");
}

#[test]
fn a_file_resumes_after_both_agents_are_killed() {
    let broker = Mosquitto::as_installed();
    let link = Proxy::to(broker.port);
    let (mut gateway, mut upstream) = (gateway(&link.url(), WHOLE, ""), upstream(&broker.url(), "format: whole"));
    let size = write_noise(&gateway, 16);
    link.limit_to(4_000_000);
    start_healthy(&mut upstream, "gateways");
    gateway.start();
    wait_until("a quarter has arrived", || arrived(&upstream) > size / 4);
    // So that a pause of this test does not let all of it through.
    link.limit_to(1_000_000);
    wait_until("over half has arrived", || arrived(&upstream) > size / 8 * 5);
    _ = (gateway.kill(), upstream.kill());
    link.limit_to(4_000_000);
    expect_a_copy(gateway.start(), upstream.start());
    assert!(bytes_on_the_wire(&gateway) < size / 8 * 5, "{}", bytes_on_the_wire(&gateway));
}

#[test]
fn a_file_that_the_upstream_agent_can_never_hold_stays_on_the_gateway_as_a_dead_letter() {
    let broker = Mosquitto::start();
    let (mut gateway, mut upstream) = (gateway(&broker.url(), WHOLE, ""), upstream(&broker.url(), "max_size: 1 MB"));
    write_noise(&gateway, 2);
    start_healthy(&mut upstream, "gateways");
    gateway.start().wait_until_queued("dead_letters", 1);
    let reason = gateway.json(&["queue", "peek"])[0]["attributes"]["error"].to_string();
    assert!(reason.contains("the receiving agent refused it: the content is"), "{reason}");
    assert_eq!((gateway.queued("up"), arrived(&upstream)), (0, 0));
}
