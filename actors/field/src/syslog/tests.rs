use weirgate_core::Map;

use super::*;

fn read_at(message: impl AsRef<[u8]>, zone: &str, received: &str) -> String {
    let mut parser = Parser::new(TimeZone::get(zone).unwrap());
    parser.read(message.as_ref().to_vec().into(), received.parse().unwrap(), &Map::default()).to_string()
}

/// The fields after those of the priority.
fn read(message: &str) -> String {
    let all = read_at(message, "UTC", "2027-03-01T12:00:00Z");
    all.strip_prefix(r#"{"facility":"user","severity":"notice","level":5,"#).expect(&all).trim_end_matches('}').into()
}

#[test]
fn a_modern_message_gives_all_its_parts() {
    assert_eq!(
        read(
            "<13>1 2027-03-01T13:00:00.25+01:00 plc-4 pump 81 ID7 [a@1 x=\"q\\\"\\]\\n\" y=\"1\" y=\"2\"][b] \u{feff}dry run\n"
        ),
        r#""time":"2027-03-01T12:00:00.25Z","host":"plc-4","app":"pump","pid":"81","msgid":"ID7","data":{"a@1":{"x":"q\"]\\n","y":["1","2"]},"b":{}},"message":"dry run""#
    );
    assert_eq!(read("<13>1 - - - - - -"), r#""message":"""#);
}

#[test]
fn a_bsd_message_gives_the_parts_that_it_has() {
    let time = r#""time":"2027-03-01T11:59:58Z""#;
    for (header, fields) in [
        ("Mar  1 11:59:58 plc-4 pump[81]:", r#""host":"plc-4","app":"pump","pid":"81""#),
        ("Mar 01 11:59:58 pump:", r#""app":"pump""#),
        ("Mar  1 2027 11:59:58 fe80::1 postfix/smtp:", r#""host":"fe80::1","app":"postfix/smtp""#),
        ("2027-03-01T12:59:58+01:00 plc-4", r#""host":"plc-4""#),
    ] {
        assert_eq!(read(&format!("<13>{header} dry run: 2")), format!(r#"{time},{fields},"message":"dry run: 2""#));
    }
}

#[test]
fn a_body_that_starts_with_a_bracket_is_kept_whole() {
    assert!(read("<13>Mar  1 11:59:58 web nginx: [warn] low").ends_with(r#""app":"nginx","message":"[warn] low""#));
    assert!(read("<13>Mar  1 11:59:58 web [warn] low").ends_with(r#""host":"web","message":"[warn] low""#));
    assert_eq!(read("<13>1 - - - - - - [warn] low"), r#""message":"[warn] low""#);
}

#[test]
fn a_header_that_is_malformed_stays_in_the_message() {
    for text in ["1 yesterday h a - - - hi", "1 - h a - - [x y=\"open", "1 - h a", "Feb 31 00:00:00 h a: hi", "", "é"]
    {
        let expected = format!(r#""message":{text:?},"error":"there is no header of either RFC""#);
        assert_eq!(read(&format!("<13>{text}")), expected);
    }
    assert!(read_at("<192>hi", "UTC", "2027-03-01T12:00:00Z").starts_with(r#"{"message":"<192>hi","error""#));
}

#[test]
fn a_bsd_time_is_in_the_senders_zone_and_the_nearest_year() {
    for (stamp, zone, received, expected) in [
        ("Dec 31 23:59:58", "UTC", "2027-01-01T00:00:01Z", "2026-12-31T23:59:58Z"),
        ("Jan  1 00:00:02", "UTC", "2026-12-31T23:59:59Z", "2027-01-01T00:00:02Z"),
        ("Jan  1 07:59:58", "Asia/Shanghai", "2027-01-01T00:00:01Z", "2026-12-31T23:59:58Z"),
        ("Feb 29 10:00:00", "UTC", "2028-03-01T00:00:00Z", "2028-02-29T10:00:00Z"),
        ("Oct 25 02:30:00", "Europe/Berlin", "2026-10-25T00:30:01Z", "2026-10-25T00:30:00Z"),
        ("Oct 25 02:30:00", "Europe/Berlin", "2026-10-25T01:30:01Z", "2026-10-25T01:30:00Z"),
    ] {
        let fields = read_at(format!("<13>{stamp} h a: hi"), zone, received);
        assert!(fields.contains(expected), "{fields}");
    }
}
