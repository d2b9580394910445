use weirgate_core::testing::{Bench, check, parsed, record};

use super::*;
use crate::transforms::parse::Parse;

fn from_hex(hex: &str) -> Vec<u8> {
    (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
}

/// What leaves, and then the reason of each failure.
fn through<T: Transform>(yaml: &str, input: Record) -> String {
    let emitted = Bench::new(yaml).process::<T>([input]).unwrap();
    [emitted.texts("success"), emitted.reasons()].concat().join(" | ")
}

/// Each line is bytes in hex, `=` if they are also what is written or else `>`, and the value as JSON.
fn check_binary(format: &str, cases: &str) {
    let yaml = format!("format: {format}");
    for case in cases.lines().map(str::trim) {
        let [hex, way, expected] = case.splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!("{case}") };
        let read = through::<Parse>(&yaml, record(from_hex(hex)));
        assert!(if way == "!" { read.contains(expected) } else { read == expected }, "{case}: {read}");
        if way == "=" {
            let value = Bench::new(&yaml).process::<Parse>([record(from_hex(hex))]).unwrap().records.remove(0).1;
            let written = Bench::new(&yaml).process::<Encode>([value]).unwrap().records.remove(0).1;
            assert_eq!(written.content, from_hex(hex).into(), "{case}");
        }
    }
}

#[test]
fn cbor_is_read_and_written_as_its_rfc_has_it() {
    check_binary(
        "cbor",
        r#"1903e8 = 1000
        1bffffffffffffffff = 18446744073709551615
        3bffffffffffffffff > -18446744073709551616
        c249010000000000000000 = 18446744073709551616
        fb3ff199999999999a = 1.1
        fa47c35000 = 100000.0
        f93e00 > 1.5
        fa41accccd > 21.6
        f7 > null
        c074323031332d30332d32315432303a30343a30305a = "2013-03-21T20:04:00Z"
        c1fb41d452d9ec200000 > "2013-03-21T20:04:00.5Z"
        4401020304 = "AQIDBA=="
        a26161016162820203 = {"a":1,"b":[2,3]}
        a201020304 > {"1":2,"3":4}
        bf61610161629f0203ffff > {"a":1,"b":[2,3]}
        7f657374726561646d696e67ff > "streaming"
        9bffffffffffffffff ! not CBOR
        ff ! not CBOR
        0101 ! 1 bytes follow"#,
    );
    assert!(through::<Parse>("format: cbor", record(vec![0x81; 100_000])).contains("deeper than 128"));
}

#[test]
fn msgpack_is_read_and_written_as_its_specification_has_it() {
    check_binary(
        "msgpack",
        r#"82a7636f6d70616374c3a6736368656d6100 = {"compact":true,"schema":0}
        94ffd1ff38cfffffffffffffffffc0 = [-1,-200,18446744073709551615,null]
        92cb3ff199999999999aca41ac0000 = [1.1,21.5]
        c4020102 = "AQI="
        d6ff6b49d200 > "2027-01-15T08:00:00Z"
        d7ff773594006b49d200 = "2027-01-15T08:00:00.5Z"
        c70cff1dcd6500ffffffffffffffff = "1969-12-31T23:59:59.5Z"
        d40507 > {"type":5,"data":"Bw=="}
        ddffffffff ! cut short
        c1 ! not MessagePack"#,
    );
    assert!(through::<Parse>("format: msgpack", record(vec![0x91; 100_000])).contains("deeper than 128"));
}

#[test]
fn csv_has_its_header_where_it_is_needed_and_text_stays_text() {
    let rows = r#"[{"a":1.5,"b":"x,\"y\""},{"c":[1],"a":null,"b":"=SUM(A1)"},{"b":"-5"}]"#;
    assert_eq!(through::<Encode>("format: csv", parsed(rows)), "a,b,c\n1.5,\"x,\"\"y\"\"\",\n,'=SUM(A1),[1]\n,-5,");
    let yaml = "{ format: csv, columns: [b, a], delimiter: ';', decimal: comma }";
    assert_eq!(through::<Encode>(yaml, parsed(r#"{"a":1.5,"b":"1.5","c":0}"#)), "1.5;1,5");
    assert_eq!(through::<Encode>("format: csv", parsed("[1]")), "a number has no fields to write");
    assert!(through::<Encode>("format: csv", record("a")).contains("not parsed"));
    assert!(check::<EncodeSettings>("{ format: csv, header: false }").1.to_string().contains("add `columns`"));
}

#[test]
fn a_record_becomes_one_line_of_line_protocol_whatever_it_holds() {
    let yaml =
        "{ format: influx, measurement: 'air {{ kind }}', tags: [room, kind], integers: n, time: t, precision: s }";
    let line = |json| through::<Encode>(yaml, parsed(json));
    assert_eq!(
        line(
            r#"{"kind":"in","room":"a,b=c","t":1800000000,"v":21,"n":2,"no":null,"g":{"x":true},"s":"\"\n","id":9007199254740993}"#
        ),
        r#"air\ in,room=a\,b\=c,kind=in v=21,n=2i,g_x=true,s="\"\\n",id=9007199254740993i 1800000000"#
    );
    assert!(line(r#"{"kind":"in","room":"a\nb v=1","t":0,"v":1}"#).contains("cannot hold"));
    assert!(line(r#"{"kind":"in","room":"a\\","t":0,"v":1}"#).contains("cannot hold"));
    assert_eq!(line(r#"{"kind":"in","t":0}"#), "a line needs a field that is not null");
}

#[test]
fn line_protocol_is_read_a_record_a_line_and_written_back_the_same() {
    let line = r#"my\ air,room=a\,b v=1.5,n=-2i,ok=true,s="x \"y\", \\" 1800000000000000001"#;
    let point = Bench::new("format: influx").process::<Parse>([record(line)]).unwrap().records.remove(0).1;
    assert_eq!(through::<Encode>("format: influx", point), line);
    assert_eq!(
        through::<Parse>(
            "{ format: influx, precision: s }",
            record("# note\r\nm v=1 1800000000\r\n\r\nm,t=x v=2u\nm v=on\nm")
        ),
        r#"{"measurement":"m","tags":{},"fields":{"v":1.0},"time":"2027-01-15T08:00:00Z"} | {"measurement":"m","tags":{"t":"x"},"fields":{"v":2}} | not line protocol: `on` is no number, boolean or quoted text | not line protocol: it ends where `name=value` is expected"#
    );
}

#[test]
fn raw_writes_what_an_expression_has_packed() {
    assert_eq!(through::<Encode>("{ format: raw, value: \"v | pack('u16le')\" }", parsed(r#"{"v":16961}"#)), "AB");
}

#[test]
fn points_that_would_replace_each_other_are_refused() {
    let lines = |more, json| {
        through::<Encode>(
            &format!("{{ format: influx, measurement: m, tags: id, precision: s, {more} }}"),
            parsed(json),
        )
    };
    let twice = r#"[{"id":"a","t":1,"v":1},{"id":"a","t":2,"v":2}]"#;
    assert!(lines("", twice).contains("one would replace the other"));
    assert_eq!(lines("time: t", twice), "m,id=a v=1 1\nm,id=a v=2 2");
    assert_eq!(lines("", r#"[{"id":"a","v":1},{"id":"b","v":2}]"#), "m,id=a v=1 1800000000\nm,id=b v=2 1800000000");
}
