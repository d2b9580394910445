//! The figures of docs/cluster.md. They take minutes and depend on speed, so they run only when asked for.

use std::process::Command;
use std::time::{Duration, Instant};

use super::takeover::Failure;
use super::zookeeper::ZooKeeper;
use super::{Plant, ROWS, flow};
use crate::support::{Agent, Mosquitto, wait_until};

/// From the failure until a row that was added right after it arrives upstream through another node.
#[test]
#[ignore = "a measurement: cargo test --test blackbox measure_takeover -- --ignored --nocapture"]
fn measure_takeover() {
    let mut plant = Plant::with(&flow(&[ROWS], "rows"), ZooKeeper::alone(1000), "");
    plant.start();
    let mut row = 0;
    for failure in [Failure::Kill, Failure::Freeze, Failure::Partition] {
        let mut round = |_| {
            std::thread::sleep(Duration::from_millis(fastrand::u64(..2000)));
            let old = plant.primary_where(|_| true);
            plant.nodes[old].uplink.go_down();
            failure.strike(&mut plant.nodes[old]);
            let began = Instant::now();
            row += 1;
            plant.insert(row..=row);
            plant.expect(row..=row);
            let seconds = began.elapsed().as_secs_f64();
            failure.mend(&mut plant.nodes[old]);
            plant.nodes[old].uplink.restore();
            plant.wait_until_whole();
            seconds
        };
        println!("{failure:?}: {:.1?} s", (0..5).map(&mut round).collect::<Vec<_>>());
    }
}

/// One real gateway's envelopes are published again under each of many topics, which makes each a sender of its own.
#[test]
#[ignore = "a measurement: cargo test --release --test blackbox measure_upstream -- --ignored --nocapture"]
fn measure_upstream() {
    const SENDERS: u64 = 100_000;
    const READINGS: u64 = 10;
    let mut broker = Mosquitto::stopped();
    let quiet = format!(
        "listener {} 127.0.0.1\nallow_anonymous true\nmax_queued_messages 0\nset_tcp_nodelay true\n",
        broker.port
    );
    std::fs::write(broker.path("mosquitto.conf"), quiet).unwrap();
    let url = broker.resume().url();
    let start = |processors: String| {
        let mut agent = Agent::new(&format!("processors:\n  {processors}"));
        let mut command = Command::new(std::env::var("WEIRGATE").unwrap_or(env!("CARGO_BIN_EXE_weirgate").into()));
        command.arg("run").current_dir(agent.path("")).env("WEIRGATE_DATA_DIR", agent.path("data"));
        agent.spawn(command).wait_until_running();
        agent
    };
    let upstream = start(format!(
        "gateways: {{ type: mqtt_in, url: '{url}', topics: ['up/+'], envelope: true }}
  store: {{ type: file_out, from: gateways, path: received.log }}"
    ));
    let gateway = start(format!(
        "lines: {{ type: file_in, paths: [in.txt] }}
  up: {{ type: mqtt_out, from: lines, url: '{url}', topic: up/first, envelope: true }}"
    ));
    wait_until("it has subscribed", || upstream.processor("gateways")["problem"].is_null());
    let cpu_seconds = || {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", upstream.pid())).unwrap();
        stat.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<f64>().unwrap() / 100.0).sum::<f64>()
    };
    let mut sender = broker.peer();
    for round in 1..=3 {
        let mut first = broker.watch("up/first");
        let reading = |n| {
            format!(
                "{{\"device\":\"pump-{n}\",\"seq\":{round},\"temp\":{:.2},\"site\":\"north\",\"pressure\":{:.3},\"ok\":true}}\n",
                fastrand::f32() * 40.0,
                fastrand::f32()
            )
        };
        gateway.append("in.txt", (0..READINGS).map(reading).collect::<String>());
        let envelope = first.receive().payload;
        let (began, cpu, written) = (Instant::now(), cpu_seconds(), upstream.usage("write_bytes"));
        (0..SENDERS).for_each(|id| _ = sender.publish(&format!("up/{id}"), &envelope));
        wait_until("all is stored", || upstream.processor("store")["records_out"] == round * (SENDERS + 1) * READINGS);
        println!(
            "{:.0} envelopes a second of {} bytes: {:.0} µs of CPU and {} bytes written for each, peak {} MiB",
            SENDERS as f64 / began.elapsed().as_secs_f64(),
            envelope.len(),
            (cpu_seconds() - cpu) * 1e6 / SENDERS as f64,
            (upstream.usage("write_bytes") - written) / SENDERS,
            upstream.usage("VmHWM") >> 10
        );
    }
}
