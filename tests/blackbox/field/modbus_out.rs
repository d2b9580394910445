use serde_json::{Value, json};

use super::{Units, counter, printed, refusal};
use crate::support::{Agent, wait_until};

/// Writes the JSON lines of the file `setpoints`, and prints those that were taken.
fn writing(units: &Units, settings: &str) -> Agent {
    Agent::new(&format!(
        "processors:
          lines: {{ type: file_in, paths: [setpoints] }}
          setpoint: {{ type: parse, from: lines, format: json }}
          output: {{ type: modbus_out, from: setpoint, {}, {settings} }}
          show: {{ type: stdout, from: output }}",
        units.bus()
    ))
}

fn unit() -> Value {
    json!({ "holding": { "10": [0, 0, 0], "20": [0xFFFE] }, "coil": { "5": [0] } })
}

#[test]
fn each_field_is_written_in_its_type_and_a_bad_record_writes_nothing() {
    for (mode, multiple, [register, coil]) in [("tcp", false, ["f6", "f5"]), ("rtu", true, ["f16", "f15"])] {
        let units = Units::start(mode, &json!({ "1": unit() }));
        let fields = "fields: { volts: { address: 11, type: f32, order: CDAB }, limit: { address: 10, scale_from: 20, max: 100 }, \
            on: { address: 5, table: coil }, absent: { address: 99 } }";
        let mut agent = writing(&units, &format!("max_age: 1m, timeout: 10s, write_multiple: {multiple}, {fields}"));
        let good = r#"{"on":true,"limit":62.5,"volts":230}"#;
        agent.write("setpoints", format!("{{\"volts\":1,\"limit\":101}}\n{{\"limt\":1}}\n{{\"absent\":1}}\n{good}\n"));
        assert_eq!(printed(agent.start(), 1), [good]);
        assert_eq!(
            units.seen("write"),
            ["1 f16 11 [0, 17254]".into(), format!("1 {register} 10 [6250]"), format!("1 {coil} 5 [1]")]
        );
        let reasons: Vec<_> = agent.stop().dead_letters().iter().map(|it| it["attributes"]["error"].clone()).collect();
        assert_eq!(
            reasons,
            [
                "cannot write `limit`: 101 is above `max`, which is 100",
                "the record has none of the fields in the register map",
                "unit 1 refused `absent`: exception 2 (illegal address)",
            ]
        );
    }
}

#[test]
fn a_sleeping_unit_holds_up_no_other_and_gets_its_setpoints_in_order_when_it_wakes() {
    for mode in ["tcp", "rtu"] {
        let mut units = Units::start(mode, &json!({ "1": unit() }));
        let mut agent =
            writing(&units, "max_age: 10m, timeout: 300ms, unit: this.unit, fields: { v: { address: 10 } }");
        agent.write("setpoints", "{\"unit\":2,\"v\":1}\n{\"unit\":2,\"v\":2}\n{\"unit\":1,\"v\":3}\n");
        agent.start();
        wait_until("unit 1 has its setpoint", || units.seen("write").contains(&"1 f6 10 [3]".into()));
        agent.append("setpoints", "{\"unit\":1,\"v\":4}\n");
        wait_until("it has the next", || units.seen("write").contains(&"1 f6 10 [4]".into()));
        assert!(agent.log().contains("unit 2: no answer in 300ms"));
        units.restart(&json!({ "1": unit(), "2": unit() }));
        assert_eq!(printed(&agent, 4).len(), 4);
        let mut writes = units.seen("write 2");
        writes.dedup();
        assert_eq!(writes, ["f6 10 [1]", "f6 10 [2]"]);
    }
}

#[test]
fn last_nights_setpoint_is_not_written_at_dawn() {
    let mut units = Units::start("tcp", &json!({ "9": unit() }));
    let mut agent = writing(&units, "max_age: 3s, timeout: 300ms, fields: { v: { address: 10 } }");
    agent.write("setpoints", "{\"v\":1}\n");
    agent.start();
    wait_until("it has expired", || counter(&agent, "output", "expired") == 1);
    units.restart(&json!({ "1": unit() }));
    // On a slow machine the next can expire too.
    let mut sent = 0;
    wait_until("a fresh one is taken", || {
        if sent < counter(&agent, "output", "expired") {
            agent.append("setpoints", "{\"v\":2}\n");
            sent += 1;
        }
        !printed(&agent, 0).is_empty()
    });
    assert_eq!(printed(&agent, 1), [r#"{"v":2}"#]);
    assert!(units.seen("write").iter().all(|write| write == "1 f6 10 [2]"));
    assert!(refusal(&writing(&units, "fields: { v: { address: 10 } }")).contains("`max_age` is missing"));
}

#[test]
fn a_record_for_a_sleeping_unit_fails_before_it_would_block_the_queue() {
    let units = Units::start("tcp", &json!({ "1": unit() }));
    let mut agent = writing(&units, "max_age: 1h, timeout: 500ms, unit: this.unit, fields: { v: { address: 10 } }");
    let awake: String = (1..=5000).map(|value| format!("{{\"unit\":1,\"v\":{value}}}\n")).collect();
    agent.write("setpoints", format!("{{\"unit\":2,\"v\":1}}\n{awake}"));
    assert_eq!(printed(agent.start(), 5000), Vec::from_iter(awake.lines()));
    let dead = agent.stop().dead_letters();
    assert!(
        dead.len() == 1 && dead[0].to_string().contains("unit 2: no answer in 500ms, and 4000 records"),
        "{dead:?}"
    );
}
