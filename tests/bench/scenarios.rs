//! One run of one forwarder gives a list of named figures.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::ends::Ends;
use crate::forwarders::{Forwarder, Job, Running, agent, mosquitto, scratch, weirgate, with_slow_disk};
use crate::readings;

pub type Figures = Vec<(&'static str, f64)>;

#[derive(Clone, Copy)]
pub struct Flood {
    pub job: Job,
    pub count: usize,
    pub padding: usize,
    pub has_slow_disk: bool,
}

/// As fast as it goes, from the start of the process to the last arrival.
pub fn flood(forwarder: Forwarder, Flood { job, count, padding, has_slow_disk }: Flood) -> Figures {
    let (folder, readings) = (scratch("forwarder"), readings::make(count, padding));
    let expected = readings.iter().filter(|reading| job != Job::Transform || readings::is_warm(reading)).count();
    let bytes: usize = readings.iter().map(String::len).sum();
    if job != Job::Relay {
        fs::write(folder.join("readings.jsonl"), readings.join("\n") + "\n").unwrap();
    }
    let ends = Ends::start(readings);
    ends.offer(count);
    let command = forwarder.command(job, &ends, &folder);
    let command = if has_slow_disk { with_slow_disk(&command) } else { command };
    let (began, running) = (Instant::now(), Running::start(command, &folder));
    let seconds = (ends.wait_for(expected, |tally| tally.arrivals.len()) - began).as_secs_f64();
    assert_eq!(ends.tally().astray, 0, "some readings came twice or out of order");
    vec![
        ("messages/s", count as f64 / seconds),
        ("CPU µs each", running.cpu_seconds() * 1e6 / count as f64),
        ("peak MiB", running.peak_mib()),
        ("written/payload", running.bytes_written() / bytes as f64),
    ]
}

pub fn outage(forwarder: Forwarder) -> Figures {
    const COUNT: usize = 1_000_000;
    let (folder, ends) = (scratch("forwarder"), Ends::start(readings::make(COUNT, 0)));
    ends.tally().is_uplink_down = true;
    ends.offer(COUNT);
    let (began, running) = (Instant::now(), Running::start(forwarder.command(Job::Relay, &ends, &folder), &folder));
    let storing = ends.wait_for(COUNT, |tally| tally.taken) - began;
    let on_disk = running.bytes_on_disk();
    ends.tally().is_uplink_down = false;
    let draining = ends.wait_for(COUNT, |tally| tally.arrivals.len()) - ends.tally().arrivals[0];
    vec![
        ("stored/s", COUNT as f64 / storing.as_secs_f64()),
        ("drained/s", COUNT as f64 / draining.as_secs_f64()),
        ("peak MiB", running.peak_mib()),
        ("disk B each", on_disk / COUNT as f64),
    ]
}

/// Idle, and then 20 readings a second for a little over a minute.
pub fn trickle(forwarder: Forwarder) -> Figures {
    const COUNT: usize = 1300;
    let (folder, ends) = (scratch("forwarder"), Ends::start(readings::make(COUNT, 0)));
    let running = Running::start(forwarder.command(Job::Relay, &ends, &folder), &folder);
    ends.wait_for(1, |tally| tally.is_subscribed.into());
    sleep(Duration::from_secs(2));
    let (idle_mib, written_before) = (running.peak_mib(), running.bytes_written());
    let offer = |_| {
        sleep(Duration::from_millis(50));
        (Instant::now(), ends.offer(1)).0
    };
    let offers: Vec<_> = (0..COUNT).map(offer).collect();
    ends.wait_for(COUNT, |tally| tally.arrivals.len());
    let mut delays: Vec<_> =
        ends.tally().arrivals.iter().zip(offers).map(|(arrival, offer)| *arrival - offer).collect();
    delays.sort();
    vec![
        ("median ms", delays[COUNT / 2].as_secs_f64() * 1e3),
        ("p99 ms", delays[COUNT * 99 / 100].as_secs_f64() * 1e3),
        ("written B each", (running.bytes_written() - written_before) / COUNT as f64),
        ("peak MiB before", idle_mib),
    ]
}

/// From a sender to a gateway, through Mosquitto to an upstream agent, and on. The bytes are those of the gateway's uplink.
pub fn two_agents(in_envelopes: bool) -> Figures {
    const COUNT: usize = 50_000;
    let ends = Ends::start(readings::make(COUNT, 0));
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let folders = ["broker", "upstream", "forwarder"].map(scratch);
    let settings =
        format!("listener {port} 127.0.0.1\nallow_anonymous true\nmax_queued_messages 0\nset_tcp_nodelay true");
    let _broker = Running::start(mosquitto(&folders[0], &settings), &folders[0]);
    while TcpStream::connect(("127.0.0.1", port)).is_err() {
        sleep(Duration::from_millis(10));
    }
    let relay = |folder, from: u16, to: u16, keys: String| {
        let source = format!("in: {{type: mqtt_in, url: 'mqtt://127.0.0.1:{from}', topics: ['#']}}");
        let sink = format!("up: {{type: mqtt_out, from: in, url: 'mqtt://127.0.0.1:{to}', {keys}}}");
        Running::start(agent(folder, &[source, sink]), folder)
    };
    let _upstream = relay(&folders[1], port, ends.uplink_port, "topic: up".into());
    let keys = if in_envelopes { "topic: up/gw, envelope: true" } else { "topic: 'up/gw/{{ attr.topic }}'" };
    let _gateway = relay(&folders[2], ends.sender_port, port, format!("client_id: gateway, {keys}"));
    sleep(Duration::from_secs(1));
    let began = (Instant::now(), ends.offer(COUNT)).0;
    let seconds = (ends.wait_for(COUNT, |tally| tally.arrivals.len()) - began).as_secs_f64();
    let status = weirgate().args(["status", "--json", "--data-dir"]).arg(folders[2].join("data")).output().unwrap();
    let status: serde_json::Value = serde_json::from_slice(&status.stdout).unwrap();
    let uplink = status["connections"].as_array().unwrap().iter().find(|it| it["client_id"] == "gateway").unwrap();
    let bytes: f64 = ["bytes_sent", "bytes_received"].map(|way| uplink[way].as_f64().unwrap()).iter().sum();
    vec![("messages/s", COUNT as f64 / seconds), ("wire B each", bytes / COUNT as f64)]
}
