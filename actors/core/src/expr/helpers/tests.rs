use crate::testing::parsed;
use crate::{Expression, json};

/// Each line is an expression, and its value as JSON or a part of its error.
fn check(cases: &str) {
    let record = parsed(r#"{"nothing":null,"n":1}"#);
    for (source, expected) in cases.lines().filter_map(|line| line.trim().split_once(" => ")) {
        match source.parse::<Expression>().and_then(|it| it.eval(&record).map(|value| json::to_vec(&value))) {
            Ok(value) => assert_eq!(str::from_utf8(&value).unwrap(), expected, "{source}"),
            Err(error) => {
                assert!(error.contains(expected.trim_start_matches("! ")) && expected.starts_with('!'), "{error}")
            }
        }
    }
}

#[test]
fn times_are_read_as_devices_write_them() {
    check(
        r#"1800000000 | to_time => "2027-01-15T08:00:00Z"
        1800000000.25 | to_time => "2027-01-15T08:00:00.25Z"
        1800000000123 | to_time => "2027-01-15T08:00:00.123Z"
        1800000000123456789 | to_time => "2027-01-15T08:00:00.123456789Z"
        '1500' | to_time('ms') => "1970-01-01T00:00:01.5Z"
        1500 | to_time('ms') => "1970-01-01T00:00:01.5Z"
        1e300 | to_time => ! is not a time
        '1800000000' | to_time => ! is not a time
        '2027-01-15 09:00:00' | to_time => "2027-01-15T09:00:00Z"
        '2027-07-15T09:00:00' | to_time('Europe/Berlin') => "2027-07-15T07:00:00Z"
        '2027-07-15T09:00:00+01:00' | to_time('Europe/Berlin') => "2027-07-15T08:00:00Z"
        '15.01.2027 09:00' | to_time('%d.%m.%Y %H:%M', 'Europe/Berlin') => "2027-01-15T08:00:00Z"
        '15.01.27 09:00' | to_time('%d.%m.%Y %H:%M') => ! write `%y`
        '15.01.27 09:00' | to_time('%d.%m.%y %H:%M') => "2027-01-15T09:00:00Z"
        '01/02/2027' | to_time => ! `| to_time(format)` reads others
        attr.time | unix => 1800000000
        attr.time | add_time('-90m') | floor_time('1h') => "2027-01-15T06:00:00Z"
        attr.time | floor_time('0s') => ! the period is zero
        attr.time | seconds_since('2027-01-15T07:59:58.5Z') => 1.5
        nothing | to_time => null
        attr.time | strftime => ! write `strftime('%F %H:%M', 'Europe/Berlin')`
        unix(n) => ! is a filter"#,
    );
}

#[test]
fn numbers_are_unpacked_from_bytes_and_packed_into_them() {
    check(
        r#"'43 66 00 00' | from_hex | unpack('f32') => 230.0
        'cdccac41' | from_hex | unpack('f32le') => 21.6
        '00fff6' | from_hex | unpack('i16be', 1) => -10
        'ffffffffffffffff' | from_hex | unpack('u64') => 18446744073709551615
        'AB' | unpack('u16le') => 16961
        'AB' | unpack('u16', 1) => ! 2 bytes hold no u16 at offset 1
        'AB' | unpack('f16') => ! is no type
        [1, (-10) | pack('i16le'), 230 | pack('f32')] | hex => "01f6ff43660000"
        256 | pack('u8') => ! does not fit
        'abc' | from_hex => ! pairs of hex digits
        ('0a0b0c' | from_hex)[1:] | hex => "0b0c"
        'é' | bytes | length => 2
        '-_8' | from_base64 | base64 => "+/8="
        'e9' | from_hex | text('windows-1252') => "é"
        'e9' | from_hex | text => ! not UTF-8
        255 | hex => "ff""#,
    );
}

#[test]
fn bits_are_picked_and_combined() {
    check(
        "[5 | bit(0), 5 | bit(1), 0xABCD | bits(4, 8), 0xFFF6 | signed(16), 0x7FFF | signed(16)] => [true,false,188,-10,32767]
        [12 | bit_and(10), 12 | bit_or(10), 12 | bit_xor(10), 1 | shift_left(63), 256 | shift_right(4)] => [8,14,6,9223372036854775808,16]
        1.5 | bit(0) => ! not a whole number
        1 | shift_left(200) => ! from 0 to 64",
    );
}

#[test]
fn hashes_match_their_published_check_values() {
    check(
        r#"['123456789' | crc16 | hex, '123456789' | crc32 | hex, '' | hash | hex] => ["4b37","cbf43926","2d06800538d394c2"]
        'abc' | sha1 => "a9993e364706816aba3e25717850c26c9cd0d89d"
        'abc' | sha256 => "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
        'what do ya want for nothing?' | hmac_sha256('Jefe') => "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843""#,
    );
}

#[test]
fn a_condition_that_lacks_its_field_gives_no_verdict() {
    let verdict = |source: &str| source.parse::<Expression>().unwrap().verdict(&parsed(r#"{"a":1,"b":null}"#)).unwrap();
    let sources = ["a > 0", "a > 1", "x > 1", "b > 1", "x > 1 or a > 0", "x", "b", "a == null"];
    assert_eq!(sources.map(verdict), [Some(true), Some(false), None, None, Some(true), None, None, Some(false)]);
}
