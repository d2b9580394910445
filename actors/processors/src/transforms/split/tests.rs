use tempfile::NamedTempFile;
use weirgate_core::content::{Claim, Stamp};
use weirgate_core::record::PARTIAL;
use weirgate_core::testing::{Bench, Emitted, check, parsed, record};

use super::*;

/// Splits the same bytes from memory and from a file, which must agree.
fn split(yaml: &str, bytes: impl AsRef<[u8]>) -> Emitted {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, &bytes).unwrap();
    let stamp = Stamp { size: bytes.as_ref().len() as u64, ..Stamp::default() };
    let contents = [bytes.as_ref().to_vec().into(), Content::File(Claim::plain(file.path(), stamp))];
    let [held, streamed] = contents.map(|content| Bench::new(yaml).process::<Split>([record(content)]).unwrap());
    assert!(held.texts("success") == streamed.texts("success") && held.texts("failure") == streamed.texts("failure"));
    streamed
}

#[test]
fn lines_lose_their_ends_and_their_byte_order_mark() {
    for bytes in [&b"a\nb\n"[..], b"\xef\xbb\xbfa\r\n\r\nb", b"\xff\xfea\0\r\0\n\0b\0"] {
        assert_eq!(split("{}", bytes).texts("success"), ["a", "b"]);
    }
    assert_eq!(split("{}", b"\xff\n").on("success")[0].content, vec![0xff].into());
    assert!(split("{}", "").records.is_empty());
}

#[test]
fn a_separator_is_found_wherever_a_read_ends() {
    let parts: Vec<_> = (0..40_000).map(|number| number.to_string()).collect();
    assert!(split("separator: '<->'", parts.join("<->")).texts("success") == parts);
}

#[test]
fn an_overlong_line_fails_whole_and_the_rest_go_on() {
    let long = "x".repeat(3 << 20);
    let emitted = split("{}", format!("a\n{long}\nb\n"));
    assert_eq!(emitted.texts("success"), ["a", "b"]);
    assert_eq!(emitted.reasons(), ["line 2 is over the `max_part` of 1 MiB"]);
    assert!(emitted.texts("failure") == [long]);
}

#[test]
fn a_line_too_long_to_store_is_marked_as_partial() {
    let emitted = Bench::new("{}").process::<Split>([record("x".repeat(65 << 20) + "\nb")]).unwrap();
    assert_eq!(emitted.texts("success"), ["b"]);
    assert_eq!(emitted.on("failure")[0].attributes.get(PARTIAL), Some(&true.into()));
}

#[test]
fn a_bad_csv_row_names_its_line_and_can_be_retried_alone() {
    let emitted = split("format: csv", "Title\r\nt;v\r\n\"a\r\nb\";1,5\r\n\r\nc;1.234\r\nd;2");
    assert_eq!(emitted.texts("success"), [r#"{"t":"a\r\nb","v":1.5}"#, r#"{"t":"d","v":2}"#]);
    assert!(emitted.reasons()[0].starts_with("line 6: in `v`, `1.234` could be"));
    let retried = split("{ format: csv, decimal: comma }", &emitted.texts("failure")[0]);
    assert_eq!(retried.texts("success"), [r#"{"t":"c","v":1234}"#]);
}

#[test]
fn a_quote_that_is_never_closed_costs_a_long_file_one_row() {
    let emitted = split("{ format: csv, max_part: 1 KiB }", format!("a,b\n1,2\n\"3,4\n{}", "5,6\n".repeat(30_000)));
    assert_eq!((emitted.on("success").len(), emitted.texts("failure")), (30_001, vec!["\"3,4".into()]));
}

#[test]
fn a_json_list_is_streamed_item_by_item() {
    let emitted = split("format: json", r#" [ {"a":["],\"",1]}, 2 ,oops,"\\"] "#);
    assert_eq!(emitted.texts("success"), [r#"{"a":["],\"",1]}"#, "2", r#""\\""#]);
    assert!(emitted.reasons()[0].starts_with("item 3: not JSON"));
    assert!(split("format: json", "[ ]").records.is_empty());
    assert_eq!(split("format: json", "[1,2").reasons(), ["after 1 parts: the JSON list is cut short in item 2"]);
    assert!(split("format: json", "[1][2]").reasons()[0].ends_with("more text after the JSON list"));
}

#[test]
fn the_parts_of_a_field_keep_the_other_fields() {
    let of = |yaml: &str, json: &str| {
        let emitted = Bench::new(yaml).process::<Split>([parsed(json)]).unwrap();
        [emitted.texts("success"), emitted.reasons()].concat().join(" ")
    };
    assert_eq!(of("{}", "[1,[2]]"), "1 [2]");
    assert_eq!(of("field: r", r#"{"r":[1,2],"d":"x"}"#), r#"{"r":1,"d":"x"} {"r":2,"d":"x"}"#);
    assert_eq!(of("{ field: r, separator: ',' }", r#"{"r":"a,b"}"#), r#"{"r":"a"} {"r":"b"}"#);
    assert_eq!(of("field: r", r#"{"r":1}"#), "`r` is a number, not a list or text");
    assert_eq!(of("{}", "{}"), "the record is a map; name the list or text in it with `field`");
}

#[test]
fn settings_that_cannot_work_are_refused() {
    for yaml in ["delimiter: ','", "separator: ''", "{ separator: x, format: csv }"] {
        assert_eq!(check::<SplitSettings>(yaml).1.errors(), 1, "{yaml}");
    }
}
