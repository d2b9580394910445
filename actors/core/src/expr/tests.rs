use std::sync::Arc;

use super::*;
use crate::settings::{self, Findings, Node, SourceFile};
use crate::testing::{parsed, record};
use crate::{Device, Map};

const SAMPLE: &str = r#"{"temp":21.5,"n":7,"name":"Pump 1","on":true,"nil":null,"nan":NaN,"tags":["a","b"],
    "gps":{"lat":1.5,"lon":2},"DS-1":3,"big":18446744073709551615,"odd":9007199254740993,"digits":"42",
    "long":1234567890123456789012345678901234567890123,"longer":1234567890123456789012345678901234567890124}"#;

fn sample() -> Record {
    Record { attributes: Map::from_iter([("topic", "tele/p1/state")]), ..parsed(SAMPLE) }
}

fn on_device<T>(read: impl FnOnce() -> T) -> T {
    let device = Device {
        id: "gw".into(),
        labels: Map::from_iter([("site", "n")]),
        vars: Map::from_iter([("kw", 50)]),
        cluster: None,
    };
    Scope::new(&Arc::new(device)).enter(read).0
}

fn eval(source: &str, record: &Record) -> Result<String, String> {
    let expression: Expression = on_device(|| source.parse())?;
    expression.eval(record).map(|value| String::from_utf8(json::to_vec(&value)).unwrap())
}

fn render(source: &str, record: &Record) -> Result<String, String> {
    let mut out = String::new();
    on_device(|| source.parse::<Template>())?.render(record, &mut out).map(|()| out)
}

/// Each line is `source => result`, or `source !> a part of the error`. All that differ are shown.
#[track_caller]
fn expect(run: fn(&str, &Record) -> Result<String, String>, cases: &str) {
    let differs = |case: &str| {
        let (source, expected) = case.split_once(" => ").or(case.split_once(" !> ")).unwrap();
        match run(source, &sample()) {
            Ok(result) if case.contains(" => ") && result == expected => None,
            Err(error) if case.contains(" !> ") && error.contains(expected) => None,
            other => Some(format!("{case}   but got {other:?}")),
        }
    };
    let wrong: Vec<_> = cases.lines().map(str::trim).filter_map(differs).collect();
    assert!(wrong.is_empty(), "\n{}", wrong.join("\n"));
}

#[test]
fn names_reach_fields_attributes_and_the_device() {
    expect(
        eval,
        r#"gps.lat => 1.5
        this["DS-1"] + this.n => 10
        [tags[0], tags[-1], gps["lo" ~ "n"]] => ["a","b",2]
        {"b": n, "a": none} => {"b":7,"a":null}
        attr.topic => "tele/p1/state"
        attr.time => "2027-01-15T08:00:00Z"
        [agent.id, agent.labels.site, vars.kw] => ["gw","n",50]
        vars.kv !> `vars.kv` is not set in agent.yaml
        vars.kv | default(1) => 1"#,
    );
}

#[test]
fn a_comparison_with_a_missing_field_is_false() {
    expect(
        eval,
        "[gone > 1, gone <= 1, gone == 1, gone != 1, 1 < gone < 3] => [false,false,false,false,false]
        [gone in [1], gone not in [1], 1 in gone, 1 not in gone] => [false,false,false,false]
        [gps.gone > 1, tags[5] == 'a', attr.gone == 'a', gone * 2 > 1] => [false,false,false,false]
        gone > 1 or n == 7 => true
        not (gone > 1) => true
        not (gone in [1]) => true
        [nil > 1, nil < 1, nil == none, nil != 1, nan > 1, nan == nan] => [false,false,true,true,false,false]",
    );
}

#[test]
fn anywhere_else_a_missing_field_is_a_failure() {
    expect(
        eval,
        "gone !> the record has no `gone`
        gps.gone.deeper + 1 !> the record has no `gps.gone.deeper`
        gone ~ 'x' !> no `gone`
        gone | upper !> no `gone`
        not gone !> no `gone`
        1 if gone else 2 !> no `gone`
        [gone is defined, gone is not defined, nil is defined, gps.gone.x is undefined] => [false,true,true,true]
        [gone | default(1), nil | default(1), 0 | default(1)] => [1,null,0]
        [gone | default(1, true), nil | default(1, true), n | default(1, true)] => [1,1,7]",
    );
}

#[test]
fn null_never_turns_into_zero_or_a_word() {
    expect(
        eval,
        r#"[nil | float, nil | int, nil | upper, nil | string] => [null,null,null,null]
        nil | tojson => "null"
        nil + 1 !> cannot do arithmetic on null
        'id-' ~ nil !> a value is null"#,
    );
}

#[test]
fn integers_stay_exact() {
    expect(
        eval,
        "[odd + 2, big - 1, big + 1, -odd] => [9007199254740995,18446744073709551614,18446744073709551616,-9007199254740993]
        [big // 10, big % 10, odd * 3, 2 ** 63] => [1844674407370955161,5,27021597764222979,9223372036854775808]
        [big | int, big | abs, [odd, big] | max] => [18446744073709551615,18446744073709551615,18446744073709551615]
        [' 21.5 ' | float, ' 7 ' | int] => [21.5,7]
        '18446744073709551615' | int => 18446744073709551615
        -9223372036854775808 => -9223372036854775808
        [big == 18446744073709551615, big == 18446744073709551614, odd > 9007199254740992] => [true,false,true]
        [odd == 9007199254740992.0, n == 7.0, temp == 21.5, temp > 21] => [false,true,true,true]
        [long == longer, long < longer, long == long] => [false,true,true]
        long | string => \"1234567890123456789012345678901234567890123\"
        [long] | first => 1234567890123456789012345678901234567890123
        big * big * big !> too large
        [7 / 2, 7 // 2, temp * 1.8 + 32] => [3.5,3,70.7]
        n / 0 !> division by zero
        n % 0 !> in `n % 0`
        temp // 0 !> in `temp // 0`",
    );
}

#[test]
fn kinds_are_not_mixed_up_silently() {
    expect(
        eval,
        "digits > 1 !> `| float` turns text into a number
        digits + 1 !> cannot do arithmetic on text and a number
        [digits == 42, digits | int == 42, digits | float] => [false,true,42.0]
        name | float !> in `name | float`
        name | int !> in `name | int`
        nan | int !> in `nan | int`
        ['1e99' | int(base=16), nan | int(-1), temp | int] => [7833,-1,21]
        1 in n !> cannot look for
        ['Pump' in name, 'a' in tags, 'lat' in gps, 'c' not in tags] => [true,true,true,true]
        gps == {'lon': 2.0, 'lat': 1.5} => true
        attr.time > '2027-01-15T08:59:00+01:00' => true",
    );
}

#[test]
fn filters_and_tests_work_on_our_values() {
    expect(
        eval,
        r#"name | lower | replace(' ', '-') => "pump-1"
        (attr.topic | split('/'))[1] => "p1"
        [name[:4], tags[1:], tags | length, tags | join('+')] => ["Pump",["b"],2,"a+b"]
        [on, n, temp] | join(',') => "true,7,21.5"
        (temp / 7) | round(2) => 3.07
        gps | items | map('first') | list => ["lat","lon"]
        [gps, gps] | map(attribute='lon') | sum => 4
        gps | tojson => "{\"lat\":1.5,\"lon\":2}"
        attr.time | unix_ms => 1800000000000
        attr.time | strftime('%F %H:%M', 'Europe/Berlin') => "2027-01-15 09:00"
        [name is startingwith('Pu'), n is odd, nil is none, name is number] => [true,true,true,false]
        dict(gps, alt=3) => {"lat":1.5,"lon":2,"alt":3}
        [] | first !> undefined"#,
    );
}

#[test]
fn unparsed_content_is_text_with_no_fields() {
    assert_eq!(eval("'ERR' in this", &record(b"\xff ERR".to_vec())).unwrap(), "true");
    assert_eq!(eval("this | upper", &record("hi")).unwrap(), "\"HI\"");
    assert!(eval("temp > 1", &record("{}")).unwrap_err().contains("add a `parse`"));
}

#[test]
fn mistakes_come_with_a_suggestion() {
    expect(
        eval,
        "n > 1 && on !> write `and`
        n = 1 !> write `==`
        {{ n }} !> without `{{ }}`
        name | uper !> did you mean `upper`?
        n is evn !> did you mean `even`?
        round(temp) !> `value | round`
        name.lower() !> `value | lower`
        now() !> `attr.time`
        n | default !> `default(0)`
        1 if on !> no `else`",
    );
}

#[test]
fn what_is_too_deep_or_too_large_is_refused() {
    let chains = ["+1", ".a", "|abs", " or a"].map(|step| [4900, 50_000].map(|n| format!("n{}", step.repeat(n))));
    for source in chains.into_iter().flatten().chain(["(".repeat(50_000), format!("n{}", "+1".repeat(200))]) {
        assert!(eval(&source, &sample()).is_err());
        assert!(render(&format!("{{{{ {source} }}}}"), &sample()).is_err());
    }
    assert_eq!(eval(&format!("n{}", "+1".repeat(90)), &sample()).unwrap(), "97");
    assert!(eval("range(10000000000)", &sample()).is_err());
    let flood = format!("{{% for a in range(9999) %}}{}{{% endfor %}}", "x".repeat(5000));
    assert!(render(&flood, &sample()).unwrap_err().contains("16 MiB"));
}

#[test]
fn templates_insert_branch_and_loop() {
    expect(
        render,
        r#"{{ name }}: {{ temp }} {{ on }} {{ gps }} {{ big }} => Pump 1: 21.5 true {"lat":1.5,"lon":2} 18446744073709551615
        {{ 'a"<b>' }} {{ 'a"b' | tojson }} => a"<b> "a\"b"
        up/{{ gone }} !> the record has no `gone`
        {{ nil }} !> a value is null
        {% if gone > 1 %}a{% elif n > 1 %}b{% else %}c{% endif %} => b
        {% for t in tags %}{{ loop.index0 }}/{{ loop.length }}{{ t }}{% if not loop.last %},{% endif %}{% endfor %} => 0/2a,1/2b
        {% for k, v in gps | items %}{{ k }}={{ v }};{% endfor %} => lat=1.5;lon=2;
        {% for k in gps %}{% for t in tags %}{{ k }}{{ t }}{% endfor %}{% endfor %} => latalatblonalonb
        {% for t in [] %}x{% else %}none{% endfor %} => none
        {% for t in n %}{% endfor %} !> cannot loop over a number
        {% set x = 1 %}{% if on %}{% set x = x + 1 %}{% endif %}{{ x }} => 2
        {% set x = 1 %}{% for t in tags %}{% set x = t %}{{ x }}{% endfor %}{{ x }} => ab1
        {% if on %}{% set n = 1 %}{% endif %}{{ n }} !> set only inside an `if`
        a {{- n -}} b{# note #}{% raw %}{{{% endraw %} => a7b{{
        {{ n !> needs its `}}`
        {% filter upper %}a{% endfilter %} !> not supported"#,
    );
    assert_eq!(render("a\n", &sample()).unwrap(), "a\n");
}

#[test]
fn a_template_knows_its_fixed_text_and_what_came_from_the_content() {
    let template = |source: &str| on_device(|| source.parse::<Template>()).unwrap();
    assert_eq!(template("up/{{ agent.id }}").as_constant(), Some("up/gw"));
    assert_eq!(template("").as_constant(), Some(""));
    assert_eq!([template("up/{{ n }}/x").prefix(), template("{{ n }}/x").prefix()], ["up/", ""]);
    let marks = std::cell::RefCell::new(Vec::new());
    let mixed = template(
        "{{ n }}{{ attr.topic }}{{ n | safe }}{{ (n | safe) ~ name }}{% set x = n %}{{ x }}{{ attr.a | d(1) }}",
    );
    let note = |insertion: Insertion| {
        marks.borrow_mut().push(insertion.from_content);
        Ok(())
    };
    mixed.render_vetted(&sample(), &mut String::new(), &note).unwrap();
    assert_eq!(marks.into_inner(), [true, false, false, true, true, true]);
}

#[test]
fn misses_are_counted_and_a_name_never_found_is_suspect() {
    let (expression, reach) = Scope::default().enter(|| "a > 1 or b > 1".parse::<Expression>().unwrap());
    for json in ["{}", r#"{"a":0}"#] {
        assert_eq!(expression.is_true(&parsed(json)), Ok(false));
    }
    let uses: Vec<_> =
        reach.fields.iter().map(|field| (field.name.as_str(), field.misses(), field.never_seen())).collect();
    assert_eq!(uses, [("a", 1, false), ("b", 2, true)]);
    assert_eq!([3, 2, 2].map(|misses| reach.fields[1].becomes_suspect(misses)), [false, true, false]);
}

#[test]
fn only_a_path_from_a_field_needs_a_parsed_record() {
    let node = Node::parse(&SourceFile::new("flow.yaml", "(this | split)[2] ~ attr.a ~ b.c ~ this.d")).unwrap();
    let (_, reach) = Scope::default().enter(|| settings::read::<Expression>(&node, &mut Findings::default()));
    assert_eq!(
        reach.content_fields.iter().map(|(field, _)| field.name.as_str()).collect::<Vec<_>>(),
        ["b.c", "this.d"]
    );
}

#[test]
fn keys_tell_kinds_apart_and_are_the_same_in_every_build() {
    let key = |json: &str| "this".parse::<Expression>().unwrap().key(&parsed(json)).unwrap();
    assert_eq!(key("1"), twox_hash::XxHash3_128::oneshot(b"1"));
    assert_ne!(key("1"), key("\"1\""));
    assert_ne!(key(r#"["a","bc"]"#), key(r#"["ab","c"]"#));
}

#[test]
fn a_literal_written_as_an_expression_is_pointed_out() {
    let findings = |yaml: &str| {
        let (mut findings, node) = (Findings::default(), Node::parse(&SourceFile::new("flow.yaml", yaml)).unwrap());
        let read = || settings::read::<settings::IndexMap<String, Formula>>(&node, &mut findings);
        Scope::default().enter(read).1.warnings.into_iter().for_each(|warning| findings.push(warning));
        findings.to_string()
    };
    for (yaml, message) in [
        ("unit: celsius", "`celsius` reads the field of that name"),
        ("unit: \"celsius\"", "`celsius` reads the field of that name"),
        ("site: plant-north", "is a subtraction"),
        ("day: 2027-10-31", "worked out as arithmetic"),
        ("note: door is open now", "put it under `values`"),
        ("url: http://h/p", "put it under `values`"),
        ("label: '{{ a }}'", "without `{{ }}`"),
    ] {
        assert!(findings(yaml).contains(message), "{yaml}: {}", findings(yaml));
    }
    for yaml in ["a: this.b", "a: \"'b'\"", "a: b - c", "a: true", "a: 1.5", "a: -1", "a: this", "a: b\nc: b * 2"] {
        assert_eq!(findings(yaml), "", "{yaml}");
    }
}
