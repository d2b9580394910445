use weirgate_core::json;
use weirgate_core::settings::{Findings, Node, SourceFile};

use super::*;

fn field(yaml: &str) -> Field {
    let node = Node::parse(&SourceFile::new("flow.yaml", format!("{{ address: 0x10, {yaml} }}"))).unwrap();
    weirgate_core::settings::read(&node, &mut Findings::default()).unwrap()
}

fn write(yaml: &str, value: &str) -> Result<Vec<u16>, String> {
    field(yaml).write(Order::Abcd, &json::parse(value.as_bytes()).unwrap(), 0)
}

#[test]
fn each_type_reads_and_writes_exactly_in_each_order() {
    for (yaml, words, value) in [
        ("type: f32", &[0x4366, 0x199A][..], "230.1"),
        ("type: f32, order: CDAB", &[0x199A, 0x4366], "230.1"),
        ("type: f32, order: BADC", &[0x6643, 0x9A19], "230.1"),
        ("type: f32, order: DCBA", &[0x9A19, 0x6643], "230.1"),
        ("type: f64, order: CDAB", &[0, 0, 0, 0xC004], "-2.5"),
        ("type: i32", &[0xFFFF, 0xFFFE], "-2"),
        ("type: i64", &[0x8000, 0, 0, 1], "-9223372036854775807"),
        ("type: u64", &[0xFFFF; 4], "18446744073709551615"),
        ("scale: 0.1", &[2301], "230.1"),
        ("scale: 0.003", &[7], "0.021"),
        ("scale: 0.1, offset: -273.15", &[2731], "-0.05"),
        ("type: text, length: 3, order: CDAB", &[0x4142, 0x4300, 0], "\"ABC\""),
        ("table: coil, order: DCBA", &[1], "true"),
    ] {
        assert_eq!(json::to_vec(&field(yaml).read(Order::Abcd, words, 0)), value.as_bytes(), "{yaml}");
        assert_eq!(write(yaml, value).unwrap(), words, "{yaml}");
    }
}

#[test]
fn a_bit_a_missing_value_and_a_scale_factor_are_read() {
    let read = |yaml, words: &[u16], exponent| field(yaml).read(Order::Abcd, words, exponent).to_string();
    assert_eq!([read("type: u32, bit: 16", &[1, 0], 0), read("bit: 1", &[5], 0)], ["true", "false"]);
    assert_eq!(read("type: i16, missing: 0x8000", &[0x8000], 0), "null");
    assert_eq!(read("type: i16, missing: -1", &[0xFFFF], 0), "null");
    assert_eq!([read("scale_from: 1", &[4999], -2), read("scale_from: 1", &[12], 3)], ["49.99", "12000.0"]);
    assert_eq!(field("scale_from: 1").exponent(Order::Abcd, &[0x8000]), None);
}

#[test]
fn a_value_that_does_not_fit_is_never_wrapped_or_clamped() {
    for (yaml, value, reason) in [
        ("type: u16", "-1", "does not fit into u16"),
        ("type: i16, scale: 0.1", "3276.8", "does not fit into i16"),
        ("type: f32", "1e39", "does not fit"),
        ("table: coil", "2", "does not fit"),
        ("max: 100", "100.5", "above `max`"),
        ("min: 10", "9", "below `min`"),
        ("type: u16", "\"50\"", "it is text"),
        ("type: text, length: 1", "\"abc\"", "at most 2 bytes"),
    ] {
        let refusal = write(yaml, value).unwrap_err();
        assert!(refusal.contains(reason), "{refusal}");
    }
}
