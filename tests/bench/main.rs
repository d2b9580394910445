//! `cargo bench --bench peers [-- NAME…]` measures Weirgate beside its peers, in turns, and prints the medians.

mod ends;
mod forwarders;
#[path = "../blackbox/support/programs.rs"]
mod programs;
mod readings;
mod scenarios;

use std::fmt::Debug;

use self::forwarders::Forwarder::{Mosquitto, NodeRed, Weirgate};
use self::forwarders::Job;
use self::scenarios::{Figures, Flood, flood, outage, trickle, two_agents};

fn main() {
    let relay = Flood { job: Job::Relay, count: 300_000, padding: 0, has_slow_disk: false };
    let floods = [
        ("relay", Mosquitto, relay),
        ("slow-disk", Mosquitto, Flood { has_slow_disk: true, ..relay }),
        ("large", Mosquitto, Flood { count: 20_000, padding: 16 << 10, ..relay }),
        ("tail", NodeRed, Flood { job: Job::Tail, ..relay }),
        ("transform", NodeRed, Flood { job: Job::Transform, ..relay }),
    ];
    for (name, peer, work) in floods {
        compare(name, 3, [Weirgate, peer], |forwarder| flood(forwarder, work));
    }
    compare("outage", 1, [Weirgate, Mosquitto], outage);
    compare("trickle", 1, [Weirgate, Mosquitto], trickle);
    compare("envelopes", 3, [Way::Envelopes, Way::Plain], |way| two_agents(way == Way::Envelopes));
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Envelopes,
    Plain,
}

fn compare<T: Copy + Debug>(name: &str, rounds: usize, rivals: [T; 2], run: impl Fn(T) -> Figures) {
    let chosen: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    if !chosen.is_empty() && !chosen.iter().any(|wanted| wanted == name) {
        return;
    }
    let results: Vec<_> = (0..rounds).map(|_| rivals.map(&run)).collect();
    let [one, other] = rivals.map(|rival| format!("{rival:?}"));
    println!("\n{name:<18}{one:>12}{other:>12}{:>9}", "ratio");
    for (at, (figure, _)) in results[0][0].iter().enumerate() {
        let [one, other] = [0, 1].map(|rival| {
            let mut values: Vec<_> = results.iter().map(|round| round[rival][at].1).collect();
            values.sort_by(f64::total_cmp);
            values[rounds / 2]
        });
        let digits = if one.max(other) < 100.0 { 2 } else { 0 };
        println!("  {figure:<16}{one:>12.digits$}{other:>12.digits$}{:>9.2}", one / other);
    }
}
