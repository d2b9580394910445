//! The formats of a record's content.

use std::sync::LazyLock;

use weirgate_core::registry::Opener;
use weirgate_core::session::State;
use weirgate_core::settings::{Findings, Node, Scope, SourceFile};
use weirgate_core::testing::{self, START, record};
use weirgate_core::{Clock, Content, Map, Port, Registry, Session, Value, json};
use weirgate_processors::formats::influx::{self, Line, Precision};
use weirgate_processors::formats::{cbor, msgpack};

use super::{Harness, READING, owned};

pub const ALL: &[Harness] = &[
    Harness::new("json", |it| round_trip(it, json::parse, json::write), || owned([READING.as_bytes(), b"[NaN,1e999]"])),
    Harness::new(
        "cbor",
        |it| round_trip(it, cbor::parse, cbor::write),
        || vec![written(cbor::write), b"\xBF\xA1\x01\x02\xC1\xF9\x3C\0\x7F\x61a\xFF\xC2\x42\x01\0\xFF".into()],
    ),
    Harness::new(
        "msgpack",
        |it| round_trip(it, msgpack::parse, msgpack::write),
        || vec![written(msgpack::write), b"\x82\x81\x01\x02\xD6\xFF\0\0\0\x01\xC4\x01a\xD4\x05\x06".into()],
    ),
    Harness::new("csv", csv, || {
        owned([
            b"\xEF\xBB\xBFsep=;\r\nTitle\r\nroom;temp\r\n;[C]\r\n\"a;\"\"b\nc\";1.234,5\r\nTotal;(3.25)\r\n",
            b"\xFF\xFEa\0,\0b\0\n\x001\0,\x002\0",
            b"x,y\n007,1e3\n# note\n,true,3\n",
        ])
    }),
    Harness::new("influx", influx, || {
        owned([b"air\\ a,room=h\\,1 temp=21.5,n=3i,u=4u,on=t,s=\"a\\\"b\" 1800000000\n# note\n"])
    }),
    Harness::new("key_value", key_value, || {
        owned([br#"level=warn msg="door \"open\"" t=21,5;at: 12:00 x=1'234.5"#, b"(1.234,5)"])
    }),
    Harness::new("split", split, || {
        owned([br#"[1, {"a": "]\""}, [2, 3], "a long item that does not fit"]"#, b"a\r\nb;;c"])
    }),
];

pub static REGISTRY: LazyLock<Registry> = LazyLock::new(weirgate::registry);

fn written(write: fn(&Value, &mut Vec<u8>)) -> Vec<u8> {
    let mut bytes = Vec::new();
    write(&json::parse(READING.as_bytes()).unwrap(), &mut bytes);
    bytes
}

/// The first writing may change a value's kind, where the format has no such kind. The second changes nothing.
fn round_trip(input: &[u8], parse: fn(&[u8]) -> Result<Value, String>, write: fn(&Value, &mut Vec<u8>)) {
    let Ok(value) = parse(input) else { return };
    let [mut first, mut second] = [const { Vec::new() }; 2];
    write(&value, &mut first);
    write(&parse(&first).unwrap(), &mut second);
    assert_eq!(first, second);
}

/// What leaves by `success`. The session checks that the record has an outcome.
fn through(kind: &str, settings: &str, content: impl Into<Content>) -> Vec<Content> {
    let (node, mut findings) = (Node::parse(&SourceFile::new("flow.yaml", settings)).unwrap(), Findings::default());
    let configure = || (REGISTRY.get(kind).unwrap().configure)(&node, &mut findings);
    let configured = Scope::new(&testing::device()).enter(configure).0.unwrap_or_else(|| panic!("{findings}"));
    let Opener::Transform(open) = configured.opener else { panic!("{kind} is no transform") };
    let mut session = Session::new(testing::context(Clock::system()), &configured.description.ports, State::default());
    session.begin(vec![record(content)]);
    open(&session).unwrap().process(&mut session).unwrap();
    let (mut output, mut passed) = (session.commit().unwrap().output, Vec::new());
    loop {
        let lanes = output.next_chunk(session.context()).lanes.into_iter().filter(|lane| lane.port == Port::SUCCESS);
        passed.extend(lanes.flat_map(|lane| lane.records).map(|record| record.content));
        if !output.has_more() {
            return passed;
        }
    }
}

fn csv(input: &[u8]) {
    through("parse", "format: csv", input.to_vec());
    through("split", "{format: csv, max_part: 16 B, encoding: windows-1252}", input.to_vec());
    // No text may break out of its cell.
    let row = Map::from_iter([("a", Value::from(1)), ("b", (*String::from_utf8_lossy(input)).into()), ("c", 2.into())]);
    let line = through("encode", "{format: csv, columns: [a, b, c]}", Value::from(row)).remove(0);
    let rows = through("parse", "{format: csv, columns: [a, b, c], delimiter: ',', text_fields: [b]}", line);
    let [Content::Value(Value::Map(row))] = &rows[..] else { panic!("{rows:?}") };
    assert_eq!((row.get("a"), row.get("c")), (Some(&1.into()), Some(&2.into())));
}

fn influx(input: &[u8]) {
    through("parse", "{format: influx, precision: s}", input.to_vec());
    let (text, mut line) = (String::from_utf8_lossy(input), String::new());
    let value = Value::from(&*text);
    let written = Line::new("air", &mut line).and_then(|mut point| {
        point.tag("tag", &value)?;
        point.field(&text, &value, &|_| false)?;
        point.end(START, Precision::Ns)
    });
    if written.is_ok() && !text.is_empty() {
        let Ok(Some(Value::Map(point))) = influx::parse(&line, Precision::Ns) else { panic!("{line}") };
        assert_eq!(point.get("tags"), Some(&Map::from_iter([("tag", value.clone())]).into()));
        assert_eq!(point.get("fields"), Some(&Map::from_iter([(&*text, value)]).into()));
    }
}

fn key_value(input: &[u8]) {
    for settings in
        ["format: key_value", "{format: key_value, key_separator: ':', pair_separator: é}", "format: number"]
    {
        through("parse", settings, input.to_vec());
    }
}

fn split(input: &[u8]) {
    through("split", "{separator: ';;', max_part: 16 B}", input.to_vec());
    through("split", "{format: json, max_part: 16 B}", input.to_vec());
    let parts = through("split", "format: json", input.to_vec());
    if let Ok(Value::List(items)) = json::parse(input) {
        let as_json = |content: &Content| content.to_bytes(u64::MAX).unwrap();
        assert!(parts.iter().map(as_json).eq(items.iter().map(json::to_vec)));
    }
}
