use serde_json::json;

use super::{Units, counter, printed, printing, refusal, wait_for_line};
use crate::support::{Agent, wait_until};

fn polling(units: &Units, settings: &str) -> Agent {
    let mut agent = printing(&format!("type: modbus_in, {}, every: 100ms, {settings}", units.bus()));
    agent.start();
    agent
}

fn problem(agent: &Agent) -> String {
    agent.processor("input")["problem"].as_str().unwrap_or_default().into()
}

#[test]
fn a_float_is_ieee_in_either_word_order_and_neighbours_are_read_together() {
    let layout = json!({ "1": {
        "holding": { "100": [0x4366, 0, 0, 0x4366, 0xFFF6] },
        "input": { "0": [0x7FC0, 0] },
        "coil": { "8": [0, 1] },
        "discrete": { "3": [1] },
    }});
    let fields = "fields: { a: { address: 100, type: f32 }, b: { address: 0x66, type: f32, order: CDAB }, \
        c: { address: 104, type: i16, scale: 0.1 }, nan: { address: 0, table: input, type: f32 }, \
        off: { address: 8, table: coil }, on: { address: 9, table: coil }, door: { address: 3, table: discrete } }";
    for mode in ["tcp", "rtu", "rtu+tcp"] {
        let units = Units::start(mode, &layout);
        let agent = polling(&units, &format!("timeout: 10s, {fields}"));
        let expected = r#"{"unit":1,"a":230.0,"b":230.0,"c":-1.0,"nan":null,"off":false,"on":true,"door":true}"#;
        assert_eq!(printed(&agent, 1)[0], expected, "{mode}");
        assert_eq!(units.seen("read")[..4], ["1 8 2", "1 3 1", "1 100 5", "1 0 2"]);
        assert!(!agent.log().contains("WARN"), "{}", agent.log());
    }
}

#[test]
fn the_raw_read_command_shows_each_order_and_names_an_exception() {
    for mode in ["tcp", "rtu"] {
        let units = Units::start(mode, &json!({ "7": { "holding": { "100": [0, 0x4366], "200": vec![9; 130] } } }));
        let read = |arguments: &[&str]| {
            Agent::new("")
                .cli(&[&["modbus", "read", &units.address(), "--unit", "7", "--timeout", "10s"], arguments].concat())
        };
        let table = read(&["100"]).stdout;
        assert_eq!(
            table.lines().nth(1).unwrap().split_whitespace().collect::<Vec<_>>(),
            ["100", "0000", "0", "0", "17254", "1130758144", "-", "230.0", "-", "-"]
        );
        let long: serde_json::Value = serde_json::from_str(&read(&["200", "130", "--json"]).stdout).unwrap();
        assert_eq!(long["values"], json!(vec![9; 130]));
        let refused = read(&["5"]);
        assert!(refused.code == Some(1) && refused.stderr.contains("exception 2 (illegal address)"), "{refused:?}");
        assert_eq!(read(&["65535", "2"]).code, Some(2));
    }
}

#[test]
fn an_illegal_address_costs_only_its_own_field() {
    for (setting, first_request) in [("", "1 100 1"), ("max_gap: 10,", "1 100 3")] {
        let units = Units::start("tcp", &json!({ "1": { "holding": { "100": [1], "500": [5] } } }));
        let fields = "fields: { a: { address: 100 }, b: { address: 102 }, c: { address: 500 } }";
        let agent = polling(&units, &format!("timeout: 10s, {setting} {fields}"));
        assert_eq!(printed(&agent, 2)[..2], [r#"{"unit":1,"a":1,"b":null,"c":5}"#; 2]);
        assert_eq!(problem(&agent), "unit 1: b: exception 2 (illegal address)");
        assert_eq!(agent.log().matches("illegal address").count(), 1, "it is logged once");
        assert_eq!(units.seen("read")[0], first_request);
    }
}

#[test]
fn each_unit_has_its_own_alarm_and_deadband_without_a_key() {
    let units = Units::start("tcp", &json!({ "1": { "holding": { "0": [90] } }, "2": { "holding": { "0": [20] } } }));
    let mut agent = Agent::new(&format!(
        "processors:
          input: {{ type: modbus_in, {}, every: 20ms, timeout: 10s, units: [1, 2], fields: {{ t: {{ address: 0 }} }} }}
          changed: {{ type: deadband, from: input }}
          hot: {{ type: alarm, from: input, when: t > 80, hold: 300ms }}
          raised: {{ type: set, from: hot, keep: [unit, state] }}
          show: {{ type: stdout, from: [changed, raised] }}",
        units.bus()
    ));
    let mut lines = printed(agent.start(), 3);
    lines.sort();
    assert_eq!(lines, [r#"{"unit":1,"state":"raised"}"#, r#"{"unit":1,"t":90}"#, r#"{"unit":2,"t":20}"#]);
}

#[test]
fn a_unit_that_is_switched_off_is_marked_and_costs_no_other_its_readings() {
    for mode in ["tcp", "rtu"] {
        let unit = |value| json!({ "holding": { "0": [value] } });
        let mut units = Units::start(mode, &json!({ "1": unit(11), "3": unit(33) }));
        let agent = polling(&units, "timeout: 300ms, units: [1, 2, 3], fields: { v: { address: 0 } }");
        let round = [r#"{"unit":1,"v":11}"#, r#"{"unit":2,"v":null}"#, r#"{"unit":3,"v":33}"#];
        wait_until("whole rounds are read", || printed(&agent, 3).chunks(3).filter(|it| *it == round).count() >= 5);
        assert!(agent.log().contains("unit 2: no answer in 300ms"));
        assert!(counter(&agent, "input", "offline_polls") >= 5);
        assert!(printed(&agent, 0).iter().all(|line| round.contains(&&**line) || line.contains("null")));
        units.restart(&json!({ "1": unit(11), "2": unit(22), "3": unit(33) }));
        wait_for_line(&agent, r#"{"unit":2,"v":22}"#);
        wait_until("all is well again", || problem(&agent).is_empty());
    }
}

#[test]
fn a_late_answer_is_never_taken_for_the_next_one() {
    std::thread::scope(|scope| {
        for (mode, late) in [("tcp", 100), ("rtu", 100), ("rtu", 200)] {
            scope.spawn(move || {
                let units =
                    Units::start(mode, &json!({ "1": { "holding": { "100": [1], "200": [2] }, "late": late } }));
                let agent = polling(&units, "timeout: 1s, fields: { a: { address: 100 }, b: { address: 200 } }");
                let good = r#"{"unit":1,"a":1,"b":2}"#;
                let after_the_miss = || printed(&agent, 0).into_iter().skip_while(|line| !line.contains("null"));
                wait_until("it has recovered", || after_the_miss().filter(|line| line == good).count() >= 3);
                let lines = printed(&agent, 0);
                assert!(!lines.iter().any(|line| line.contains(r#""a":2"#) || line.contains(r#""b":1"#)), "{lines:?}");
            });
        }
    });
}

#[test]
fn two_sources_share_one_adapter_by_any_name_unless_their_settings_differ() {
    let units = Units::start("rtu", &json!({ "1": { "holding": { "0": [11] } }, "2": { "holding": { "0": [22] } } }));
    let flow = |baud| {
        let (link, map) =
            (units.address(), "type: modbus_in, every: 10ms, timeout: 10s, pause: 5ms, fields: { v: { address: 0 } }");
        let resolved = std::fs::canonicalize(&link).unwrap().display().to_string();
        format!(
            "processors:\n  one: {{ {map}, device: {link} }}\n  two: {{ {map}, device: {resolved}, units: 2, baud: {baud} }}\n  \
             show: {{ type: stdout, from: [one, two] }}"
        )
    };
    assert!(refusal(&Agent::new(&flow(19200))).contains("both use the serial port /dev/pts/"));
    let mut agent = Agent::new(&flow(9600));
    let mut lines = printed(agent.start(), 40);
    lines.sort();
    lines.dedup();
    assert_eq!(lines, [r#"{"unit":1,"v":11}"#, r#"{"unit":2,"v":22}"#]);
    let intruder = agent.cli(&["modbus", "read", &units.address(), "0"]);
    assert!(intruder.stderr.contains("such as a running agent, has it open"), "{intruder:?}");

    agent.write("flow.yaml", flow(19200).replace("near }", "near, baud: 19200 }").replace("{ v:", "{ w:"));
    assert_eq!(agent.cli(&["reload"]).code, Some(0));
    wait_for_line(&agent, r#"{"unit":1,"w":11}"#);
    wait_for_line(&agent, r#"{"unit":2,"w":22}"#);
}

#[test]
fn polling_goes_on_after_the_adapter_is_replugged() {
    let layout = |value| json!({ "1": { "holding": { "0": [value] } } });
    let mut units = Units::start("rtu", &layout(1));
    let agent = polling(&units, "fields: { v: { address: 0 } }");
    wait_for_line(&agent, r#"{"unit":1,"v":1}"#);
    units.cable.as_mut().unwrap().unplug();
    wait_until("the loss is reported", || problem(&agent).contains("cannot open"));
    units.cable.as_mut().unwrap().plug_in();
    units.restart(&layout(2));
    wait_for_line(&agent, r#"{"unit":1,"v":2}"#);
}

#[test]
fn a_map_that_cannot_work_is_refused_at_its_place() {
    for (settings, message) in [
        ("url: 'modbus://plc', fields: { v: { address: 0 } }", "nothing says when to poll"),
        ("every: 1s, fields: { v: { address: 0 } }", "there is no bus"),
        ("every: 1s, url: 'modbus://plc', fields: { v: { address: 400101 } }", "address 100 of the table"),
        ("every: 1s, url: 'modbus://plc', fields: { v: { address: 65535, type: f32 } }", "past the last register"),
        ("every: 1s, url: 'modbus://plc', fields: { v: { address: 0, bit: 16 } }", "no such bit"),
        ("every: 1s, url: 'modbus://plc', fields: { v: { address: 0, type: float } }", "not a choice"),
        ("every: 1s, device: tty, units: 0, fields: { v: { address: 0 } }", "broadcast"),
    ] {
        let said = refusal(&printing(&format!("type: modbus_in, {settings}")));
        assert!(said.contains(message), "{said}");
    }
}
