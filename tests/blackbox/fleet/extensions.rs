//! Tables, modules and programs in a pushed flow.

use super::*;

fn flow(step: &str) -> String {
    format!(
        "processors:
  lines: {{ type: file_in, paths: [in.txt] }}
  step: {{ from: lines, {step} }}
  cloud: {{ type: file_out, from: step, path: out.txt }}"
    )
}

#[test]
fn a_module_and_a_table_travel_with_the_flow_and_are_there_after_a_restart() {
    let fleet = Fleet::new();
    let mut device = fleet.started("gw");
    fleet.desk.write("decode.c", include_str!("../../../examples/wasm/decode.c"));
    crate::extensions::compile(&fleet.desk, "decode");
    let flow = flow("type: wasm, module: decode.wasm").replace("from: step", "from: named")
        + "\n  named: { type: lookup, from: step, table: rooms.csv, key: channel }";
    for room in ["attic", "cellar"] {
        fleet.desk.write("rooms.csv", format!("channel,room\n65,{room}\n"));
        fleet.push(&flow, &[]);
        device.append("in.txt", "A\x01\x01\n");
        wait_until("the room is named", || device.read("out.txt").contains(room));
    }
    fleet.desk.write("rooms.csv", "id,room\n65,loft\n");
    assert!(fleet.push_in_vain(&flow, &[]).contains("it has no column `channel`"));
    device.stop().append("in.txt", "A\x01\x02\n");
    device.start();
    wait_until("it runs again", || device.read("out.txt").contains(r#"{"channel":65,"temp":25.8,"room":"cellar"}"#));
}

#[test]
fn a_pushed_flow_neither_reads_a_table_nor_runs_a_program_that_is_not_allowed() {
    let fleet = Fleet::new();
    let device = fleet.started_with("gw", "allow: { files: [in.txt, out.txt] }");
    device.write("private.csv", "confidential,b\n1,2\n");
    let reason = fleet.push_in_vain(&flow("type: lookup, table: private.csv, key: this"), &[]);
    assert!(reason.contains("allow.files") && !reason.contains("confidential"), "{reason}");
    assert!(fleet.push_in_vain(&flow("type: exec, program: /bin/cat"), &[]).contains("allow.programs"));
}
