//! Runs that a schedule or a message starts.

use rumqttc::v5::mqttbytes::v5::PingResp;
use serde_json::json;

use super::{runs, shell, started, until_there, wait_for_run, workflow};
use crate::support::{Agent, MockBroker, Mosquitto, Packet, Packets, Publish, libfaketime, message, wait_until};

#[test]
fn a_slot_that_passed_while_the_agent_was_down_is_made_up_once_and_an_idle_agent_writes_nothing() {
    let say = shell("say", "echo {{ run.time }} >> trace", "");
    let mut agent = Agent::new(&workflow("schedule: { cron: '30 2 * * *', time_zone: Europe/Berlin }", &[&say]));
    let start_on = |agent: &mut Agent, day: &str| {
        let (library, time) = (libfaketime(), format!("@{day} 12:00:00"));
        agent.start_with(&[("LD_PRELOAD", &library), ("FAKETIME", &time), ("FAKETIME_DONT_FAKE_MONOTONIC", "1")]);
    };
    start_on(&mut agent, "2027-07-01");
    wait_until("the schedule has begun", || agent.read("data/queues.db-wal").contains("Europe/Berlin"));
    start_on(agent.stop(), "2027-07-04");
    assert_eq!(wait_for_run(&agent, 1, "succeeded")["owner"], "schedule");
    start_on(agent.stop(), "2027-07-04");
    agent.wait_until_queued("main-schedule-runs", 0);
    let log = || std::fs::read(agent.path("data/queues.db-wal")).unwrap_or_default();
    wait_until("nothing is written", || {
        let before = log();
        std::thread::sleep(std::time::Duration::from_millis(1500));
        log() == before
    });
    assert_eq!((agent.read("trace"), runs(&agent).len()), ("2027-07-04T00:30:00Z\n".into(), 1));
}

#[test]
fn scheduled_runs_do_not_overlap_and_of_the_slots_between_only_the_latest_is_made_up() {
    let work = shell("work", &format!("echo {{{{ run.time | unix }}}} >> trace; {}", until_there("go")), "");
    let agent = started(&workflow("schedule: '* * * * * *'", &[&work]));
    wait_until("two slots were given up", || agent.processor("main-schedule-runs")["dropped"].as_u64() >= Some(2));
    assert_eq!(runs(&agent).len(), 1);
    agent.write("go", "");
    wait_until("the next run has begun", || agent.lines("trace").len() >= 2);
    let slots: Vec<u64> = agent.lines("trace").iter().map(|line| line.parse().unwrap()).collect();
    assert!(slots[1] >= slots[0] + 3, "{slots:?}");
}

#[test]
fn each_message_starts_one_run_wherever_the_agent_is_killed_and_a_bad_one_is_a_dead_letter() {
    let broker = Mosquitto::start();
    let trigger =
        format!("message: {{ url: '{}', topics: ['jobs/{{line}}'] }}\nparams: {{ line: , batch: 0 }}", broker.url());
    let say = shell("say", "echo {{ params.line }} {{ params.batch }}", "retries: 1, retry_delay: 1ms");
    let mut agent = Agent::new(&workflow(&trigger, &[&say]));
    agent.start();
    wait_until("it has subscribed", || broker.log().contains("Sending SUBACK"));
    agent.stop();
    let points = ["append.before_commit", "append.after_commit", "workflow.before_commit", "workflow.after_commit"];
    for (batch, point) in (1..).zip(points) {
        broker.peer().publish("jobs/a", json!({ "batch": batch, "other": true }).to_string());
        assert_eq!(agent.start_with(&[("WEIRGATE_FAILPOINT", &format!("{point}:1:crash"))]).wait().code(), None);
        let run = wait_for_run(agent.start(), batch, "succeeded");
        assert_eq!(run["steps"][0]["outputs"]["stdout"], format!("a {batch}"));
        agent.wait_until_queued("main-message-runs", 0);
        agent.stop();
    }
    broker.peer().publish("jobs/a", r#"{"batch": "many"}"#);
    agent.start().wait_until_queued("dead_letters", 1);
    assert!(agent.dead_letters()[0]["attributes"]["error"].as_str().unwrap().contains("must be a number"));
    assert_eq!(runs(&agent).len(), points.len());
}

#[test]
fn a_resent_message_starts_no_second_run_and_a_new_one_with_the_same_packet_id_does() {
    let broker = MockBroker::new();
    let trigger = format!("message: {{ url: '{}', topics: [go] }}", broker.url());
    let agent = started(&workflow(&trigger, &["a: { type: decision, routes: { yes: 'true' } }"]));
    let mut packets = broker.welcome(false, &[]);
    let grant = packets.suback(1);
    packets.send_bytes(&grant);
    // No ping is answered meanwhile, so the agent cannot know that its acknowledgement has arrived.
    let send = |packets: &mut Packets, dup, pkid| {
        packets.send(Packet::Publish(Publish { dup, pkid, ..message("go", "") }));
        while !matches!(packets.next(), Packet::PubAck(_)) {}
    };
    send(&mut packets, false, 1);
    drop(packets);
    let mut packets = broker.welcome(true, &[]);
    [(true, 1), (true, 2), (false, 1)].into_iter().for_each(|(dup, pkid)| send(&mut packets, dup, pkid));
    agent.wait_until_queued("main-message-runs", 0);
    assert_eq!((runs(&agent).len(), &agent.processor("main-message")["counters"]["resent_skipped"]), (3, &json!(1)));

    // Once the broker has the acknowledgement, the id is free for a message whose first sending is lost.
    drop(packets);
    let mut packets = broker.welcome(true, &[]);
    wait_until("one starts a run", || {
        packets.send(Packet::Publish(Publish { dup: true, pkid: 1, ..message("go", "") }));
        assert!(matches!(packets.next_but_pings(), Packet::PubAck(_)));
        while let Ok(Packet::PingReq(_)) = packets.next_within(std::time::Duration::from_millis(300)) {
            packets.send(Packet::PingResp(PingResp));
        }
        runs(&agent).len() > 3
    });
}

#[test]
fn a_reload_names_the_changed_workflow_and_a_flow_can_start_it_from_any_point() {
    let flow = |word: &str| {
        let say = shell("say", &format!("echo {word} {{{{ params.n }}}} >> trace"), "");
        workflow("params: { n: }", &[&say])
            + "processors:
  lines: { type: file_in, paths: [in.txt] }
  go: { type: start_workflow, from: lines, workflow: main }"
    };
    let agent = started(&flow("old"));
    agent.write("in.txt", "{\"n\": 1}\n{\"n\": 2}\n");
    wait_for_run(&agent, 2, "succeeded");
    agent.write("flow.yaml", flow("new"));
    assert_eq!(agent.cli(&["reload"]).stdout, "running: changed workflows (main)\n");
    agent.append("in.txt", "{\"n\": 3}\n");
    wait_for_run(&agent, 3, "succeeded");
    assert_eq!(agent.lines("trace"), ["old 1", "old 2", "new 3"]);
}
