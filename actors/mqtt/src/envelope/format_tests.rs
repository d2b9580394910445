use super::*;

fn records() -> Vec<(u64, Record)> {
    let time = from_micros(1_800_000_000_000_001);
    let values = [
        ("topic", "a/b".into()),
        ("n", Value::Int(-5)),
        ("at", time.into()),
        ("raw", Bytes::from_static(&[255]).into()),
    ];
    let record = |epoch, counter, attributes, content: &str| Record {
        id: RecordId { epoch, counter },
        time,
        attributes,
        content: content.into(),
    };
    let attributes = Map::from_iter(values);
    vec![
        (40, record(7, 9, attributes.clone(), "hi")),
        (41, record(7, 3, attributes, "")),
        (50, record(2, 1, Map::default(), "é")),
    ]
}

fn block_of(records: &[(u64, Record)]) -> Vec<u8> {
    let mut block = Block::default();
    for (offset, record) in records {
        assert!(block.add(*offset, record, &record.content.to_bytes(0).unwrap(), MAX_UNPACKED));
    }
    block.finish()
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[test]
fn frames_of_format_1_are_written_and_read_as_ever() {
    let block = block_of(&records());
    let envelope = |load| Frame::Envelope(Envelope { sender: "gw", sink: "up", pass: [1; 8], number: 2, load });
    let frames = [
        envelope(Load::Records(Packed::plain(&block))),
        envelope(Load::Probe),
        envelope(Load::Part { record: Packed::plain(b"r"), size: 300, at: 4, bytes: Packed::plain(b"b") }),
        Frame::Answer(Answer { pass: [1; 8], next: 3, trouble: Some(Trouble::Refused("no".into())) }),
    ];
    let golden = [
        "f75747010002677702757001010101010101010201004a032801090307000503120b03038280c489e5c5b20600000300000103020002020405746f7069630003612f62016e03022d35026174028280c489e5c5b206037261770101ff006869c3a99625c0d6",
        "f75747010002677702757001010101010101010200465e39f2",
        "f75747010002677702757001010101010101010202000172ac020400016272e2fffc",
        "f7574701010101010101010101030104026e6f54b319f4",
    ];
    assert_eq!(frames.each_ref().map(|frame| hex(&frame.write())).as_slice(), golden);
    frames.iter().for_each(|frame| assert_eq!(Frame::read(&frame.write()).unwrap().unwrap(), *frame));
    assert_eq!(read_block(&Packed::plain(&block), |_| {}).unwrap(), records());
}

#[test]
fn a_block_never_outgrows_its_limit() {
    let mut random = fastrand::Rng::with_seed(3);
    for limit in [512, 4000, MAX_UNPACKED] {
        let mut block = Block::default();
        let mut add = || {
            let id = RecordId { epoch: random.u64(..), counter: random.u64(..1 << 62) };
            let attributes = Map::from_iter([("topic", random.u8(..).to_string().as_str())]);
            let record = Record { id, time: from_micros(random.i64(0..1 << 55)), attributes, content: "".into() };
            block.add(random.u64(..), &record, &vec![0; random.usize(..90)], limit)
        };
        while add() {}
        assert!((limit / 2..=limit).contains(&block.finish().len()));
    }
}

#[test]
fn a_payload_that_only_starts_like_a_frame_is_an_ordinary_message() {
    let mut frame = Frame::Answer(Answer { pass: [0; 8], next: 0, trouble: None }).write();
    frame[5] ^= 1;
    assert!(Frame::read(&frame).is_none() && Frame::read(&MAGIC).is_none());
}

#[test]
fn a_block_that_unpacks_to_too_much_is_refused() {
    let (zeros, mut room) = (vec![0; 64 << 20], Vec::new());
    assert!(Packed::of(&zeros, &mut room).unpack().unwrap_err().to_string().contains("unpacks to more than"));
}

#[test]
fn a_garbled_block_is_read_or_refused_and_never_panics() {
    let (block, mut random) = (block_of(&records()), fastrand::Rng::with_seed(5));
    let refused = (0..20_000).filter(|_| {
        let mut garbled = block[..random.usize(block.len() - 8..=block.len())].to_vec();
        let at = random.usize(..garbled.len());
        garbled[at] = random.u8(..);
        read_block(&Packed::plain(&garbled), |_| {}).is_err()
    });
    assert!((1..20_000).contains(&refused.count()));
}
