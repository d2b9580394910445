use super::*;

fn claim(stamp: Stamp) -> Claim {
    Claim::plain("", stamp)
}

fn id(epoch: u64, counter: u64) -> RecordId {
    RecordId { epoch, counter }
}

fn payload(body: Vec<u8>) -> Bytes {
    match open(body.into()).unwrap() {
        Body::Here(payload) => payload,
        Body::Elsewhere(_) => panic!("the body is in a file"),
    }
}

fn from_hex(hex: &str) -> Vec<u8> {
    (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
}

fn to_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn every_kind_of_record() -> Vec<Record> {
    let time = from_micros(1_800_000_000_000_001);
    let values = vec![
        Value::Null,
        true.into(),
        Value::Int(-5),
        u64::MAX.into(),
        1.5.into(),
        Value::Decimal("0.10000000000000000001".into()),
        time.into(),
        "é".into(),
        Bytes::from_static(&[0, 255]).into(),
        Map::from_iter([("k", 1)]).into(),
    ];
    let attributes = Map::from_iter([("topic", "a/b")]);
    vec![
        Record { id: id(7, 1), time, attributes: attributes.clone(), content: "hi".into() },
        Record { id: id(7, 2), time, attributes, content: Value::from(values).into() },
        Record {
            id: id(u64::MAX, 9),
            time: from_micros(5),
            attributes: Map::default(),
            content: Content::File(claim(Stamp { id: 3, size: 4, checksum: 5 })),
        },
    ]
}

#[test]
fn records_of_format_1_are_written_and_read_as_ever() {
    const GOLDEN: &str = "0101880000006302070202f8ff0100f101010c01028280c489e5c5b20602f7ffc30900f41201020105746f7069630703612f620003000001030002686901090a0001010209033e0041ff01040001008df83f0516302e31300100f00c310680c8ceb40dd00f0702c3a9080200ff0a01016b020202030405a3f9fa21";
    assert_eq!(to_hex(&encode_records(&every_kind_of_record()).body), GOLDEN);
    assert_eq!(decode_records(&payload(from_hex(GOLDEN)), claim).unwrap(), every_kind_of_record());
}

#[test]
fn a_map_with_the_keys_of_the_one_before_is_stored_without_them() {
    let record = |(at, json): (u64, &str)| {
        let content = weirgate_core::json::parse(json.as_bytes()).unwrap().into();
        Record { id: id(1, at), time: from_micros(0), attributes: Map::default(), content }
    };
    let texts = [r#"{"k":1,"l":2}"#, r#"{"k":"x","l":null}"#, r#"{"l":1,"k":2}"#, r#"{"l":1}"#, "7", "{}", "{}"];
    let records = Vec::from_iter((0..).zip(texts).map(record));
    let stored = payload(encode_records(&records).body);
    assert!(to_hex(&stored).contains("010a02016b0202016c0204030207017800010a02016c"), "{}", to_hex(&stored));
    assert_eq!(decode_records(&stored, claim).unwrap(), records);
}

#[test]
fn any_flipped_bit_or_missing_byte_is_noticed() {
    let body = encode_records(&every_kind_of_record()).body;
    for bit in 0..body.len() * 8 {
        let mut flipped = body.clone();
        flipped[bit / 8] ^= 1 << (bit % 8);
        assert!(open(flipped.into()).is_err() && open(body[..bit / 8].to_vec().into()).is_err(), "bit {bit}");
    }
}

#[test]
fn a_batch_is_compressed_only_where_that_pays() {
    let batch = |content: &mut dyn FnMut() -> Vec<u8>| {
        let record =
            |at| Record { id: id(1, at), time: from_micros(0), attributes: Map::default(), content: content().into() };
        let records: Vec<_> = (0..500).map(record).collect();
        let row = encode_records(&records);
        assert_eq!(decode_records(&payload(row.body.clone()), claim).unwrap(), records);
        row.body[1]
    };
    let mut random = fastrand::Rng::with_seed(1);
    assert_eq!(batch(&mut || format!(r#"{{"device":"meter","reading":{}}}"#, random.u8(..)).into()), LZ4);
    assert_eq!(batch(&mut || (0..400).map(|_| random.u8(..)).collect()), PLAIN);
}
