use weirgate_core::testing::{Bench, check, parsed, record};

use super::*;

/// The content that leaves, or the reason for the failure.
fn set(yaml: &str, input: Record) -> String {
    let emitted = Bench::new(yaml).process::<Set>([input]).unwrap();
    [emitted.texts("success"), emitted.reasons()].concat().concat()
}

#[test]
fn each_step_sees_the_results_of_those_before_it() {
    let yaml = "{ remove: [c, k], fields: { f: c * k + 32, hot: f > 90 }, values: { k: 1.8, id: 007 } }";
    assert_eq!(set(yaml, parsed(r#"{"c":40,"z":1}"#)), r#"{"z":1,"id":"007","f":104.0,"hot":true}"#);
}

#[test]
fn a_field_that_is_replaced_keeps_its_place() {
    assert_eq!(set("fields: { a: a + 1 }", parsed(r#"{"a":1,"b":2}"#)), r#"{"a":2,"b":2}"#);
}

#[test]
fn paths_reach_into_maps_and_make_the_missing_ones() {
    let yaml = r"values: { a.x: 1, b.c.d: [2], 'e\.f': 3, g.h: 4 }";
    assert_eq!(
        set(yaml, parsed(r#"{"a":{"y":0},"g.h":0}"#)),
        r#"{"a":{"y":0,"x":1},"g.h":4,"b":{"c":{"d":[2]}},"e.f":3}"#
    );
    assert_eq!(set("values: { a.x: 1 }", parsed(r#"{"a":5}"#)), "cannot set `a.x`: `a` is a number, not a map");
}

#[test]
fn remove_and_keep_reach_through_lists_and_dotted_names() {
    let input = || parsed(r#"{"u":[{"pin":1,"n":2},{"n":3}],"u.pin":4,"v":5}"#);
    assert_eq!(set("remove: [u.pin, absent, v.w]", input()), r#"{"u":[{"n":2},{"n":3}],"v":5}"#);
    assert_eq!(set("{ keep: [u.n, absent], fields: { w: v + 1 } }", input()), r#"{"u":[{"n":2},{"n":3}],"w":6}"#);
}

#[test]
fn content_without_fields_is_never_lost_by_accident() {
    assert_eq!(set("fields: { c: this, f: this * 2 }", parsed("21")), r#"{"c":21,"f":42}"#);
    assert_eq!(set("{ fields: { line: this }, values: { n: 1 } }", record("hi")), r#"{"n":1,"line":"hi"}"#);
    assert_eq!(set("values: { n: 1 }", record("")), r#"{"n":1}"#);
    assert_eq!(set("{ values: { n: 1 }, keep: [] }", record("hi")), r#"{"n":1}"#);
    for yaml in ["values: { n: 1 }", "remove: [pin]", "keep: [a]", "fields: { at: attr.time }"] {
        assert!(set(yaml, record(r#"{"pin":1}"#)).starts_with("the record is not parsed"), "{yaml}");
    }
}

#[test]
fn attributes_and_content_are_worked_out_from_the_fields() {
    let yaml = "{ attributes: { n: n + 1, tag: 'x-{{ n }}' }, remove: [n], content: '{{ attr.tag }} {{ attr.n }} {{ this }}' }";
    assert_eq!(set(yaml, parsed(r#"{"n":1,"m":2}"#)), r#"x-1 2 {"m":2}"#);
}

#[test]
fn a_record_that_fails_half_way_is_kept_as_it_came() {
    let emitted = Bench::new("fields: { a: 1, b: nope + 1 }").process::<Set>([parsed("{}")]).unwrap();
    assert_eq!(emitted.texts("failure"), ["{}"]);
    assert_eq!(emitted.reasons(), ["in `nope + 1`: the record has no `nope`"]);
}

#[test]
fn settings_that_cannot_work_are_refused() {
    for yaml in ["{}", "attributes: { id: 1 }", "remove: [a..b]"] {
        assert_eq!(check::<SetSettings>(yaml).1.errors(), 1, "{yaml}");
    }
}
