//! Sockets, serial lines, syslog and Modbus.

use jiff::tz::TimeZone;
use weirgate_core::testing::START;
use weirgate_core::{ByteSize, Map, Value};
use weirgate_field::modbus::{Table, parse_address};
use weirgate_field::parsers::{Framer, Request, Rule, Syslog, answer_at};

use super::{Harness, owned};

pub const ALL: &[Harness] = &[
    Harness::new("framing", framing, || {
        owned([b"\x03one\r\ntwo\rthree--four\0", b"\x019 <13>a\nb c9 <13>hello40 <1>\n"])
    }),
    Harness::new("syslog", syslog, || {
        owned([
            br#"<165>1 2027-01-15T08:00:00.003Z host app 12 ID47 [a@1 k="v\"" k="w"][b@2] hello"#,
            b"<189>7: *Mar  1 00:00:09.123: %LINK-3-X: down",
            b"<13>Dec 31 23:59:58 gw sshd[42]: hello",
        ])
    }),
    Harness::new("modbus", modbus, || {
        owned([b"\x02\0\x01\x01\x03\x04\x43\x66\0\0\x0F\xA8", b"\0\0\x09\x01\x81\x02\xC1\x91", b"0x1F"])
    }),
];

/// The first byte chooses the size of the pieces in which the rest arrives.
fn framing(input: &[u8]) {
    const MAX_FRAME: usize = 24;
    let Some((piece, stream)) = input.split_first() else { return };
    for rule in [Rule::Lines, Rule::SerialLines, Rule::Delimiter("--".into()), Rule::Length(5), Rule::Syslog] {
        let whole_frames = |piece: usize| {
            let (mut framer, mut frames) = (Framer::new(rule.clone(), ByteSize(MAX_FRAME as u64)), Vec::new());
            for bytes in stream.chunks(piece) {
                framer.input(bytes.len()).extend(bytes);
                frames.extend(std::iter::from_fn(|| framer.next()));
            }
            // A last frame with no end may hold the start of one.
            assert!(framer.finish().is_none_or(|last| last.fault.is_some() || last.bytes.len() <= MAX_FRAME + 1));
            frames.retain(|frame| frame.fault.is_none());
            frames
        };
        let frames = whole_frames(usize::from(*piece).max(1));
        assert_eq!(frames, whole_frames(usize::MAX), "{rule:?}");
        assert!(frames.iter().all(|frame| frame.bytes.len() <= MAX_FRAME));
    }
}

fn syslog(input: &[u8]) {
    let zone = TimeZone::fixed(jiff::tz::offset(8));
    let Value::Map(fields) = Syslog::new(zone).read(input.to_vec().into(), START, &Map::default()) else {
        panic!("no message is dropped for its form")
    };
    assert!(fields.get("message").is_some());
}

/// A table and a count, and what unit 1 answers.
fn modbus(input: &[u8]) {
    _ = parse_address(&String::from_utf8_lossy(input));
    let [table, high, low, answer @ ..] = input else { return };
    let table = [Table::Coil, Table::Discrete, Table::Holding, Table::Input][usize::from(table % 4)];
    let count = u16::from_be_bytes([*high, *low]) % table.limit() + 1;
    for request in [Request::read(table, 7, count), Request::write(table, 7, &[count], low % 2 == 0)] {
        let over_tcp = request.answer_in(answer.get(1..).unwrap_or_default());
        for words in [answer_at(answer, 1, &request), over_tcp].into_iter().filter_map(|it| request.decode(it?).ok()) {
            assert_eq!(words.len(), if request.is_read() { count.into() } else { 0 });
        }
    }
}
