use std::io::{Read, Write};
use std::time::Duration;

use super::{Cable, counter, printed, printing, refusal, wait_for_line};
use crate::support::{Agent, wait_until};

/// Sends `frame` until the agent prints something new, since what comes before it has the port open is not heard.
fn greet(agent: &Agent, cable: &Cable, frame: &str) {
    let before = printed(agent, 0).len();
    wait_until("the agent hears the device", || {
        cable.far_end().write_all(frame.as_bytes()).unwrap();
        std::thread::sleep(Duration::from_millis(200));
        printed(agent, 0).len() > before
    });
}

/// An agent that was kept from running hears no silence between one greeting and what follows it.
fn after_greetings(agent: &Agent) -> Vec<String> {
    let rest = |line: &String| line.trim_start_matches("hello").to_owned();
    printed(agent, 0).iter().map(rest).filter(|rest| !rest.is_empty()).collect()
}

#[test]
fn frames_end_at_a_line_break_a_delimiter_or_silence() {
    for (framing, hello, stream, expected) in [
        ("parity: even", "hello\r", "a\r\nb\rc\n", &["a", "b", "c"][..]),
        ("delimiter: \"\\x03\"", "hello\x03", "a\tb\x03c\x03", &["a\tb", "c"]),
        ("silence: 50ms", "hello", "a\x03c", &["a\x03c"]),
    ] {
        let cable = Cable::new();
        let mut agent = printing(&format!("type: serial_in, device: {}, {framing}", cable.end("near")));
        greet(agent.start(), &cable, hello);
        cable.far_end().write_all(stream.as_bytes()).unwrap();
        wait_until("the frames are printed", || after_greetings(&agent).len() >= expected.len());
        assert_eq!(after_greetings(&agent), expected);
    }
}

#[test]
fn a_replugged_adapter_is_opened_again_and_the_partial_frame_is_dropped() {
    let mut cable = Cable::new();
    let mut agent = printing(&format!("type: serial_in, device: {}", cable.end("near")));
    greet(agent.start(), &cable, "hello\n");
    let partial_frames = counter(&agent, "input", "partial_frames");
    cable.far_end().write_all(b"10.0 kg\n12").unwrap();
    wait_for_line(&agent, "10.0 kg");
    cable.unplug();
    wait_until("the loss is counted", || counter(&agent, "input", "partial_frames") == partial_frames + 1);
    cable.plug_in();
    greet(&agent, &cable, "hello\n");
    cable.far_end().write_all(b"30.0 kg\n").unwrap();
    wait_for_line(&agent, "30.0 kg");
    assert_eq!(after_greetings(&agent), ["10.0 kg", "30.0 kg"]);
    assert!(agent.processor("input")["problem"].is_null());
}

#[test]
fn records_wait_for_an_absent_port_and_a_source_on_it_hears_the_answers() {
    let mut cable = Cable::new();
    cable.unplug();
    let mut agent = Agent::new(&format!(
        "connections:\n  scale: {{ device: {} }}
processors:
  asks: {{ type: generate, count: 3, content: 'P{{{{ attr.sequence }}}}' }}
  output: {{ type: serial_out, from: asks, connection: scale, delimiter: \"\\r\\n\" }}
  input: {{ type: serial_in, connection: scale }}
  show: {{ type: stdout, from: input }}",
        cable.end("near")
    ));
    agent.start();
    wait_until("the absence is reported", || agent.processor("output")["problem"].to_string().contains("cannot open"));
    cable.plug_in();
    let mut asked = [0; 12];
    cable.far_end().read_exact(&mut asked).unwrap();
    assert_eq!(&asked, b"P1\r\nP2\r\nP3\r\n");
    greet(&agent, &cable, "hello\r\n");
    wait_until("the queue is empty", || agent.queued("output") == 0);
}

#[test]
fn a_port_has_one_reader() {
    let flow = "processors:\n  a: { type: serial_in, device: tty }\n  b: { type: serial_in, device: tty }\n  c: { type: stdout, from: [a, b] }";
    assert!(refusal(&Agent::new(flow)).contains("both use the input of"));
}
