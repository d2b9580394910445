//! What a record holds.

use std::io::Write;

use super::*;

/// Gives the step each of `too_much` as a record, and then a sound one.
#[track_caller]
fn refuses(step: &str, too_much: &[Vec<u8>], words: &str, sound: &[u8]) {
    let source = "input: { type: file_in, paths: [in/*], format: whole, follow: false, complete_after: 0s }";
    let mut agent = agent_with(&format!("{source}\n  step: {{ from: input, type: {step} }}"));
    for (number, content) in too_much.iter().map(Vec::as_slice).chain([sound]).enumerate() {
        agent.write(&format!("in/{number}"), content);
    }
    run_capped(&mut agent);
    assert_refused(&agent, too_much.len(), words);
    assert_eq!(agent.lines("passed"), ["passed"], "{step}");
}

#[test]
fn values_that_nest_too_deep_are_refused() {
    for (format, opening, end) in
        [("json", &b"["[..], &b"1"[..]), ("cbor", b"\x81", b"\x01"), ("msgpack", b"\x91", b"\x01")]
    {
        let nested = |depth| [opening.repeat(depth), end.into(), b"]".repeat(if format == "json" { depth } else { 0 })];
        let [within, just, far] = [128, 129, MIB].map(|depth| nested(depth).concat());
        refuses(&format!("parse, format: {format}"), &[just, far], "deeper than 128", &within);
    }
}

#[test]
fn keys_inside_keys_are_refused_before_they_double_without_end() {
    for (format, map) in [("cbor", 0xA1), ("msgpack", 0x81)] {
        let [within, just, far] = [3, 12, 100].map(|depth| [vec![map; depth], vec![1; depth + 1]].concat());
        refuses(&format!("parse, format: {format}"), &[just, far], "over 1 KiB", &within);
    }
}

#[test]
fn content_too_large_to_hold_is_refused() {
    let too_much = [8 * MIB + 1, HUGE].map(|size| vec![b' '; size]);
    refuses("parse, format: json", &too_much, "8 MiB", b"1");
    let echo = "import json, sys\nfor line in sys.stdin: [print(json.dumps({it: json.loads(line)['id']})) for it in ('emit', 'ack')]";
    refuses(&format!("exec, program: {:?}, args: [-uc, {echo:?}]", program("python3")), &too_much, "8 MiB", b"1");
}

#[test]
fn too_many_values_are_refused() {
    let words = "over 32 MiB of memory";
    let json = |item: &str, count| format!("[{}0]", item.repeat(count)).into_bytes();
    let too_many = [json("0,", MIB), json(r#"{"a":[]},"#, 900_000)];
    refuses("parse, format: json", &too_many, words, b"[0]");
    for (format, list, map) in [("cbor", 0x9A, 0xA0), ("msgpack", 0xDD, 0x80)] {
        let list = |item, count: usize| [&[list][..], &(count as u32).to_be_bytes(), &vec![item; count]].concat();
        refuses(&format!("parse, format: {format}"), &[list(0, MIB), list(map, 7 * MIB)], words, &list(0, 1));
    }
    refuses("parse, format: key_value", &[600_000, 2_000_000].map(|count| b"a=1 ".repeat(count)), words, b"a=1");
}

#[test]
fn a_part_that_is_too_long_is_refused() {
    let too_long = [MIB + 1, HUGE].map(|size| vec![b'7'; size]);
    refuses("split", &too_long, "1 MiB", b"a");
    refuses("split, format: csv, columns: [a]", &too_long, "1 MiB", b"7");
    refuses("split, format: json", &too_long.map(|item| [&b"["[..], &item, b"]"].concat()), "1 MiB", b"[7]");
}

pub fn gzip_of_spaces(mebibytes: usize) -> Vec<u8> {
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    packer.write_all(&vec![b' '; MIB]).unwrap();
    packer.finish().unwrap().repeat(mebibytes)
}

#[test]
fn content_that_unpacks_to_too_much_is_refused() {
    refuses("decompress", &[65, 4000].map(gzip_of_spaces), "64 MiB", &gzip_of_spaces(1));
}

#[test]
fn a_record_cannot_make_an_expression_build_too_much() {
    let numbers = |just: u64| [just, 4_000_000_000].map(|number| number.to_string().into_bytes());
    let set = |template: &str| format!("set, content: \"{template}\"");
    refuses(&set("{{ range(this | int) | length }}"), &numbers(100_001), "too many", b"3");
    let loops = "{% set all = range(this | int) %}{% for a in all %}{% for b in all %}{% endfor %}{% endfor %}";
    refuses(&set(loops), &[b"1000".into(), b"100000".into()], "1000000 turns", b"3");
    for filter in ["indent(this | int, true)", "batch(this | int, 0)", "slice(this | int)"] {
        refuses(&set(&format!("{{{{ 'a' | {filter} }}}}")), &numbers(32 * MIB as u64 + 1), "32 MiB", b"3");
    }
    let long = |size| vec![b'a'; size];
    let doubled = format!("{{% set x = this %}}{}", "{% set x = x ~ x %}".repeat(8));
    refuses(&set(&doubled), &[long(64 * KIB + 1), long(200_000)], "16 MiB", b"a");
    refuses(&set("{{ this | replace('a', this) }}"), &[long(5800), long(200_000)], "32 MiB", b"a");
    for filter in ["batch(5000, this)", "batch(5000, this) | first | join"] {
        refuses(&set(&format!("{{{{ 'a' | {filter} }}}}")), &[long(6800), long(200_000)], "32 MiB", b"a");
    }
}

#[test]
fn too_many_keys_or_names_are_refused() {
    let window = "window, key: this, size: 1h, time: '\"2020-01-01T00:00:00Z\"', fields: { n: count() }";
    for (step, most, words) in
        [(window, 10_000, "raise `max_keys`"), ("latest, name: this, value: 1", 1000, "1000 names")]
    {
        let source = "input: { type: file_in, paths: [in], follow: false }";
        let mut agent = agent_with(&format!("{source}\n  step: {{ from: input, type: {step} }}"));
        agent.write("in", String::from_iter((0..3 * most).map(|key| format!("k{key}\n"))));
        run_capped(&mut agent);
        assert_refused(&agent, 2 * most, words);
    }
}

#[test]
fn a_state_that_is_full_refuses_further_keys_and_goes_on_with_those_that_it_has() {
    const KEYS: usize = 700;
    let source = "input: { type: file_in, paths: [in], follow: false }";
    let mut agent = agent_with(&format!("{source}\n  step: {{ from: input, type: deadband, key: 'this[:3]' }}"));
    let lines = (0..KEYS).map(|key| format!("{key:03}{}\n", "a".repeat(100_000)));
    agent.write("in", String::from_iter(lines) + "000 has changed\n");
    run_capped(&mut agent);
    let kept = agent.lines("passed").len() - 1;
    assert!((12 * MIB..16 * MIB).contains(&(kept * 100_000)), "{kept}");
    assert_refused(&agent, KEYS - kept, "over 12 MiB");
}
