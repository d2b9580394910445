use weirgate_core::testing::{Bench, check, parsed, record};

use super::*;

/// What leaves, and then the reason of each failure.
fn parse(yaml: &str, input: Record) -> String {
    let emitted = Bench::new(yaml).process::<Parse>([input]).unwrap();
    [emitted.texts("success"), emitted.reasons()].concat().join(" ")
}

#[test]
fn json_is_read_with_a_byte_order_mark_or_a_closing_nul() {
    for bytes in
        [&b" {\"a\": 1}\r\n"[..], b"\xef\xbb\xbf{\"a\":1}", b"{\"a\":1}\0", b"\xff\xfe{\0\"\0a\0\"\0:\x001\0}\0"]
    {
        assert_eq!(parse("format: json", record(bytes.to_vec())), r#"{"a":1}"#);
    }
    assert!(parse("format: json", record("{")).starts_with("not JSON"));
    assert_eq!(parse("format: json", parsed("[1]")), "[1]");
}

#[test]
fn pairs_are_found_whatever_separates_them() {
    for text in ["t=21.5 door=half open", "t=21,5,door=half open;\r\n", "t = 21.5; door = \"half open\""] {
        assert_eq!(parse("format: key_value", record(text)), r#"{"t":21.5,"door":"half open"}"#, "{text}");
    }
    let text = r#"a="x=\"1\" C:\dir" b= c=http://h/?d=1&e=2 n="5""#;
    assert_eq!(parse("format: kv", record(text)), r#"{"a":"x=\"1\" C:\\dir","b":"","c":"http://h/?d=1&e=2","n":"5"}"#);
    assert_eq!(parse("{ format: kv, pair_separator: '&' }", record("a b=1&c=2")), r#"{"a b":1,"c":2}"#);
    assert_eq!(parse("{ format: kv, key_separator: ':' }", record("T:1 at: 12:30")), r#"{"T":1,"at":"12:30"}"#);
    assert_eq!(parse("format: kv", record("boot ok a=1")), "expected `key=value` at `boot ok a=1`");
    assert_eq!(parse("format: kv", record("a=\"x")), "the quotes around `a` are never closed");
}

#[test]
fn named_groups_become_fields() {
    let yaml = r"{ format: regex, pattern: '^(?<n>\d+) (v)(?<v>\S+)( (?<more>.+))?', text_fields: v }";
    assert_eq!(parse(yaml, record("12 v1.10")), r#"{"n":12,"v":"1.10","more":null}"#);
    assert_eq!(parse(yaml, record("nope")), "the text does not match `pattern`");
}

#[test]
fn a_plain_number_is_read_or_refused_with_the_cause() {
    let read = [" 21.5\n", "21,5", "007", "nan", "21 C", ""].map(|text| parse("format: number", record(text)));
    assert_eq!(read, ["21.5", "21.5", "7", "null", "`21 C` is not a number", "`` is not a number"]);
    assert!(parse("format: number", record("1,234")).contains("set `decimal`"));
    assert_eq!(parse("{ format: number, decimal: ',' }", record("1,234")), "1.234");
}

#[test]
fn each_csv_row_becomes_a_record_and_a_lone_one_keeps_its_id() {
    assert_eq!(parse("format: csv", record("a,b\n1,2\n3,4")), r#"{"a":1,"b":2} {"a":3,"b":4}"#);
    assert!(parse("format: csv", record("x,1")).ends_with("set `columns`"));
    let input = record("x;1,5");
    let emitted = Bench::new("{ format: csv, columns: [a, b] }").process::<Parse>([input.clone()]).unwrap();
    assert_eq!(
        (emitted.on("success")[0].id, emitted.texts("success").concat()),
        (input.id, r#"{"a":"x","b":1.5}"#.into())
    );
}

#[test]
fn a_field_is_parsed_in_its_place() {
    let input = || parsed(r#"{"m":{"body":"a=1"},"z":0}"#);
    assert_eq!(parse("{ format: kv, field: m.body }", input()), r#"{"m":{"body":{"a":1}},"z":0}"#);
    assert_eq!(parse("{ format: csv, field: m.body, columns: c }", input()), r#"{"m":{"body":{"c":"a=1"}},"z":0}"#);
    assert_eq!(parse("{ format: kv, field: body }", input()), "the record has no `body`");
    assert_eq!(parse("format: kv", input()), "this is a map, not text; name the text with `field`");
}

#[test]
fn settings_that_do_not_fit_the_format_are_refused() {
    for (yaml, message) in [
        ("format: regex", "needs a `pattern`"),
        ("{ format: regex, pattern: '(a)' }", "no named group"),
        ("{ format: regex, pattern: '(?<a>' }", "unclosed group"),
        ("{ format: json, columns: [a] }", "no effect"),
        ("{ format: csv, delimiter: ab }", "one ASCII character"),
    ] {
        let findings = check::<ParseSettings>(yaml).1.to_string();
        assert!(findings.contains(message), "{findings}");
    }
}

#[test]
fn text_in_another_encoding_is_read_and_a_failed_row_can_be_retried() {
    assert_eq!(parse("{ format: json, encoding: latin1 }", record(b"\"K\xfcche\"".to_vec())), r#""Küche""#);
    assert!(parse("format: json", record(b"\"K\xfcche\"".to_vec())).ends_with("set `encoding`"));
    let input = record(b"K\xfcche;n\na;1\nb;1.234\n".to_vec());
    let emitted = Bench::new("{ format: csv, encoding: latin1 }").process::<Parse>([input]).unwrap();
    let retried = parse("{ format: csv, encoding: latin1, decimal: point }", emitted.on("failure")[0].clone());
    assert_eq!([&emitted.texts("success")[0], &retried], [r#"{"Küche":"a","n":1}"#, r#"{"Küche":"b","n":1.234}"#]);
}

#[test]
fn json_in_the_wrong_shape_is_refused_with_the_cause() {
    for (text, cause) in [
        (" ", "is empty"),
        ("// pumps\n{}", "no comments"),
        ("{\"a\":1},", "spans several lines"),
        ("{}\r\n{}\r\n", "for JSON Lines"),
        ("{}\r{}\r", "CR alone"),
    ] {
        assert!(parse("format: json", record(text)).contains(cause), "{text:?}");
    }
}
