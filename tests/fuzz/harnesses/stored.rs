//! What the agent itself has written, and a card or a broker may have changed.

use weirgate::parsers::{Bundle, Selector};
use weirgate_core::content::Claim;
use weirgate_core::event::{Event, EventKind};
use weirgate_core::testing::{START, parsed, record};
use weirgate_core::{Map, Record, RecordId, Value};
use weirgate_mqtt::parsers::{Block, Frame, Load, Packed, read_block};
use weirgate_store::parsers::{
    Body, VERSION, decode_events, decode_records, encode_events, encode_records, ids_with, open,
};

use super::{Harness, READING, owned, sealed};

pub const ALL: &[Harness] = &[
    Harness::new("stored_row", row, || vec![unsealed(&encode_records(&records()).body), unsealed(&long_row())]),
    Harness::new("provenance_row", events, || {
        let ids = records().into_iter().map(|record| record.id);
        let event = Event::new(EventKind::Fork, "parts", START, "why").of(ids).from([RecordId::default()]);
        vec![unsealed(&encode_events([event].iter(), &[], 0).unwrap().body)]
    }),
    Harness::new("envelope", envelope, || {
        owned([
            b"\0\x02gw\x05cloud12345678\x07\0",
            b"\0\x01a\x01b12345678\0\x01\0\x07\0\0\0\0\0\0\0",
            b"\x0112345678\x03\x01\x03\x02no",
        ])
    }),
    Harness::new("envelope_block", block, || vec![pack(&Vec::from_iter((7..).zip(records())))]),
    Harness::new("bundle", bundle, || {
        owned([br#"{"format":1,"name":"f.yaml","flow":"processors: {}","files":{"rooms.csv":"YSxiCg=="}}"#])
    }),
    Harness::new("selector", selector, || owned([b"all", b"gw-1,gw-2", b"region=north,model=x2"])),
];

fn records() -> Vec<Record> {
    let attributes = Map::from_iter([("topic", Value::from("a/b")), ("at", START.into()), ("n", 7.into())]);
    let numbered =
        |(counter, record)| Record { id: RecordId { epoch: 5, counter }, attributes: attributes.clone(), ..record };
    (1..).zip([parsed(READING), record(b"plain".to_vec())]).map(numbered).collect()
}

fn long_row() -> Vec<u8> {
    encode_records(&vec![records().remove(1); 50]).body
}

/// Its codec and its payload.
fn unsealed(body: &[u8]) -> Vec<u8> {
    body[1..body.len() - 4].into()
}

fn payload(body: Vec<u8>) -> Option<bytes::Bytes> {
    if let Ok(Body::Here(payload)) = open(body.into()) { Some(payload) } else { None }
}

fn row(input: &[u8]) {
    let Some(given) = payload(sealed(&[VERSION], input)) else { return };
    _ = ids_with(&given, &[("topic".into(), "a/b".into())]);
    let decode = |payload| decode_records(&payload, |stamp| Claim::plain("", stamp));
    let Ok(records) = decode(given) else { return };
    let again = decode(payload(encode_records(&records).body).unwrap()).unwrap();
    // As text, in which NaN equals itself.
    assert_eq!(format!("{again:?}"), format!("{records:?}"));
}

fn events(input: &[u8]) {
    let Some(mut row) = payload(sealed(&[VERSION], input)).and_then(|it| decode_events(&it).ok()) else { return };
    row.events.sort_by_key(|event| event.time);
    if let Some(written) = encode_events(row.events.iter(), &row.placements, 0) {
        assert_eq!(decode_events(&payload(written.body).unwrap()).unwrap(), row);
    }
}

fn envelope(input: &[u8]) {
    let message = sealed(b"\xF7WG\x01", input);
    let Some(Ok(frame)) = Frame::read(&message) else { return };
    assert_eq!(Frame::read(&frame.write()).unwrap().unwrap(), frame);
    if let Frame::Envelope(envelope) = frame
        && let Load::Records(packed) | Load::Part { record: packed, .. } = envelope.load
    {
        _ = read_block(&packed, |_| {});
    }
}

fn pack(records: &[(u64, Record)]) -> Vec<u8> {
    let mut block = Block::default();
    for (offset, record) in records {
        assert!(block.add(*offset, record, &record.content.to_bytes(u64::MAX).unwrap(), usize::MAX));
    }
    block.finish()
}

fn block(input: &[u8]) {
    let Ok(records) = read_block(&Packed::plain(input), |_| {}) else { return };
    let (written, mut room) = (pack(&records), Vec::new());
    let again = read_block(&Packed::of(&written, &mut room), |_| {}).unwrap();
    let essence = |(offset, record): (u64, Record)| (offset, record.id, record.time, record.content);
    assert!(again.into_iter().map(essence).eq(records.into_iter().map(essence)));
}

fn bundle(input: &[u8]) {
    let Ok(bundle) = Bundle::from_bytes(input) else { return };
    bundle.file_names().for_each(|name| _ = bundle.file(name));
    assert_eq!(Bundle::from_bytes(&bundle.to_bytes()).unwrap().to_bytes(), bundle.to_bytes());
}

fn selector(input: &[u8]) {
    if let Ok(selector) = String::from_utf8_lossy(input).parse::<Selector>() {
        assert!(selector.covers(&selector) && !selector.to_string().is_empty());
    }
}
