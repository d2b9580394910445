use tempfile::NamedTempFile;
use weirgate_core::testing::{Bench, parsed, record};

use super::*;

fn bench(table: impl AsRef<[u8]>, more: &str) -> (NamedTempFile, Bench<LookupSettings>) {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, table).unwrap();
    let bench = Bench::new(&format!("{{ table: {}, {more} }}", file.path().display()));
    (file, bench)
}

fn look_up(table: impl AsRef<[u8]>, more: &str, input: &str) -> String {
    match bench(table, more).1.process::<Lookup>(input.split(' ').map(parsed)) {
        Ok(emitted) => [emitted.texts("success"), emitted.reasons()].concat().join(" "),
        Err(error) => error.root_cause().to_string(),
    }
}

#[test]
fn a_table_as_a_spreadsheet_saves_it_is_matched_as_text() {
    let table = b"Meters;;\r\nid;room;scale\r\n007;K\xfcche;1,5\r\n7;Hall;2\r\n;;\r\nTotal;;3,5\r\nEnd of list\r\n";
    assert_eq!(
        look_up(table, "key: id, encoding: windows-1252", r#"{"id":"007"} {"id":7.0,"room":0} {"id":8} {}"#),
        r#"{"id":"007","room":"Küche","scale":1.5} {"id":7.0,"room":"Hall","scale":2} the table has no row for `8` in `id`: the record has no `id`"#
    );
}

#[test]
fn cells_may_be_chosen_nested_or_made_attributes() {
    let (table, input) = ("a,b,c,d\n1,2,x,y\n", r#"{"p":1,"q":2} {"p":2,"q":1}"#);
    assert_eq!(
        look_up(table, "key: [p, q], column: [a, b], fields: d, into: m, missing: drop", input),
        r#"{"p":1,"q":2,"m":{"d":"y"}}"#
    );
    let (_file, mut bench) = bench(table, "key: this, column: a, as_attributes: true, missing: pass");
    let emitted = bench.process::<Lookup>([record("1"), record("5")]).unwrap();
    assert_eq!(emitted.on("success").iter().map(|record| record.attributes.len()).collect::<Vec<_>>(), [3, 0]);
}

#[test]
fn a_table_that_is_unclear_is_refused_with_the_cause() {
    assert_eq!(look_up("id,v\na,1\na,2\n", "key: id", "{}"), "two rows have the key `a`");
    assert!(look_up("device,v\na,1\n", "key: devise", "{}").contains("did you mean `device`"));
    assert!(look_up("id;v\na;1.234\n", "key: id", "{}").starts_with("line 2: in `v`"));
}

#[test]
fn a_changed_table_is_read_again_and_a_broken_one_leaves_the_last() {
    let (file, mut bench) = bench("id,v\na,1\n", "key: id");
    let mut lookup = Lookup::open(bench.settings.clone(), &bench.session).unwrap();
    for (table, has_problem) in [("id,v\na,22\n", false), ("", true)] {
        fs::write(&file, table).unwrap();
        bench.advance(RECHECK);
        bench.session.begin(vec![parsed(r#"{"id":"a"}"#)]);
        lookup.process(&mut bench.session).unwrap();
        assert_eq!(bench.commit().unwrap().texts("success"), [r#"{"id":"a","v":22}"#]);
        assert_eq!(bench.session.context().monitor.snapshot().problem.is_some(), has_problem);
    }
}
