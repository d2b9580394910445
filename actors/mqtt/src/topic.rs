//! Topic names and filters. A broker hangs up on a bad one, so none is ever sent.

use std::str::FromStr;

use weirgate_core::{Content, Map, Record, RecordId, Template, Text, Timestamp};

/// The longest string that a packet can hold, in bytes.
pub const MAX_TEXT: usize = 65_535;

/// Checks any string in a packet. The error completes a sentence that names the string.
pub fn check_text(text: &str) -> Result<(), String> {
    if text.len() > MAX_TEXT {
        return Err(format!("has {} bytes, and MQTT allows 65,535", text.len()));
    }
    let is_noncharacter = |code: u32| (0xFDD0..=0xFDEF).contains(&code) || code & 0xFFFE == 0xFFFE;
    match text.chars().find(|it| it.is_control() || is_noncharacter(u32::from(*it))) {
        Some(bad) => Err(format!("holds the character U+{:04X}, which MQTT forbids", u32::from(bad))),
        None => Ok(()),
    }
}

/// Checks a topic to publish to. The error completes a sentence that names the topic.
pub fn check_name(topic: &str) -> Result<(), String> {
    let is_plain = |byte: u8| (b' '..=b'~').contains(&byte) && byte != b'+' && byte != b'#';
    if (1..=MAX_TEXT).contains(&topic.len()) && topic.bytes().all(is_plain) {
        return Ok(());
    }
    match topic.chars().find(|it| matches!(it, '+' | '#')) {
        Some(wildcard) => Err(format!("holds the wildcard `{wildcard}`")),
        None if topic.is_empty() => Err("is empty".into()),
        None => check_text(topic),
    }
}

/// A template that is worked out once, as the settings are read, from what is known of the device.
pub(crate) struct DeviceText(pub String);

impl FromStr for DeviceText {
    type Err = String;

    fn from_str(source: &str) -> Result<Self, String> {
        let content = Content::Bytes(Default::default());
        let nothing =
            Record { id: RecordId::default(), time: Timestamp::default(), attributes: Map::default(), content };
        let mut text = String::new();
        let rendered = source.parse::<Template>()?.render(&nothing, &mut text);
        rendered.map_err(|error| format!("{error}\nthere is no record here: only `agent` and `vars` can be used"))?;
        Ok(Self(text))
    }
}

/// A topic filter, in which a level written `{name}` is a `+` whose text is captured.
#[derive(Clone, Debug, PartialEq)]
pub struct Filter {
    /// As the broker sees it.
    text: String,
    /// Where the levels start, after any `$share/group/`.
    start: usize,
    captures: Vec<(usize, Text)>,
    /// It was written with `agent.id`, so no other device has the same.
    is_personal: bool,
}

weirgate_core::text_schema!(Filter, { "type": "string" });

impl FromStr for Filter {
    type Err = String;

    fn from_str(source: &str) -> Result<Self, String> {
        let is_personal = source.contains("agent.id");
        let DeviceText(source) = source.parse()?;
        check_text(&source).map_err(|fault| format!("the filter {fault}"))?;
        let start = match source.strip_prefix("$share/").map(|rest| rest.split_once('/')) {
            None => 0,
            Some(Some((group, _))) if check_name(group).is_ok() => "$share/".len() + group.len() + 1,
            Some(_) => return Err("this shared subscription lacks a part\nwrite it like $share/group/sensors/#".into()),
        };
        if source.len() == start {
            return Err("the filter is empty\nwrite one like sensors/#".into());
        }
        let (mut levels, mut captures): (Vec<_>, Vec<(_, Text)>) = (source[start..].split('/').collect(), Vec::new());
        let last = levels.len() - 1;
        let is_name = |name: &&str| {
            name.starts_with(|first: char| !first.is_numeric())
                && name.chars().all(|it| it.is_alphanumeric() || it == '_')
        };
        for (at, level) in levels.iter_mut().enumerate() {
            if let Some(name) = level.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')).filter(is_name) {
                if captures.iter().any(|(_, earlier)| earlier == name) {
                    return Err(format!("`{{{name}}}` is captured twice\ngive each level a name of its own"));
                }
                captures.push((at, name.into()));
                *level = "+";
            } else if level.contains(['{', '}']) {
                return Err(format!(
                    "`{level}` is no capture\na capture is a whole level with a plain name: tele/{{device}}/#"
                ));
            } else if level.contains('#') && (*level != "#" || at != last) {
                return Err("`#` must be a whole level, and the last\nwrite it like sensors/#".into());
            } else if level.contains('+') && *level != "+" {
                return Err("`+` must be a whole level\nwrite it like sensors/+/temp".into());
            }
        }
        Ok(Self { text: format!("{}{}", &source[..start], levels.join("/")), start, captures, is_personal })
    }
}

impl Filter {
    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn is_shared(&self) -> bool {
        self.start > 0
    }

    /// The same as a shared subscription, unless it is one already, or is one device's own, or the broker's.
    pub fn shared_in(&self, group: &str) -> Self {
        if self.is_personal || self.is_shared() || self.text.starts_with("$SYS/") {
            return self.clone();
        }
        let head = format!("$share/{group}/");
        Self { start: head.len(), text: head + &self.text, ..self.clone() }
    }

    pub fn unshared(&self) -> Self {
        Self { start: 0, text: self.text[self.start..].into(), ..self.clone() }
    }

    pub fn matches(&self, topic: &str) -> bool {
        self.meets(topic, false)
    }

    /// Whether some topic matches both.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.meets(&other.text[other.start..], true)
    }

    /// Whether this matches every topic that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        let mut levels = self.text.split('/').zip(other.text.split('/'));
        let hides_hash = levels.any(|levels| levels == ("+", "#"));
        !self.is_shared() && !other.is_shared() && !hides_hash && self.matches(&other.text)
    }

    pub fn capture_names(&self) -> impl Iterator<Item = &str> {
        self.captures.iter().map(|(_, name)| name.as_str())
    }

    /// Each capture's name and text, for a topic that matches.
    pub fn captures<'a>(&'a self, topic: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
        self.captures.iter().filter_map(move |(at, name)| Some((name.as_str(), topic.split('/').nth(*at)?)))
    }

    fn meets(&self, other: &str, other_is_filter: bool) -> bool {
        let (own, other) = (&self.text.as_bytes()[self.start..], other.as_bytes());
        // A wildcard at the start leaves out the broker's own topics.
        if matches!((own.first(), other.first()), (Some(b'+' | b'#'), Some(b'$')) | (Some(b'$'), Some(b'+' | b'#'))) {
            return false;
        }
        let (mut own, mut other) = (own.split(|byte| *byte == b'/'), other.split(|byte| *byte == b'/'));
        loop {
            match (own.next(), other.next()) {
                (None, None) | (Some(b"#"), _) => return true,
                (_, Some(b"#")) if other_is_filter => return true,
                (Some(_), Some(b"+")) if other_is_filter => {}
                (Some(one), Some(another)) if one == b"+" || one == another => {}
                _ => return false,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filter(text: &str) -> Filter {
        text.parse().unwrap()
    }

    #[test]
    fn filters_match_as_the_specification_says() {
        for (text, topic, expected) in [
            ("a/#", "a", true),
            ("a/#", "a/b/c", true),
            ("a/#", "ab", false),
            ("a/+", "a", false),
            ("a/+", "a/", true),
            ("a/+", "a/b/c", false),
            ("+/+", "/a", true),
            ("#", "$SYS/load", false),
            ("+/load", "$SYS/load", false),
            ("$SYS/#", "$SYS/load", true),
            ("$share/g/a/+", "a/b", true),
            ("é/+", "é/ü", true),
        ] {
            assert_eq!(filter(text).matches(topic), expected, "{text} and {topic}");
        }
    }

    #[test]
    fn filters_overlap_when_some_topic_matches_both() {
        for (one, other, expected) in
            [("a/#", "a", true), ("a/+/c", "a/b/+", true), ("a/+", "a/b/c", false), ("#", "$SYS/#", false)]
        {
            assert_eq!(filter(one).overlaps(&filter(other)), expected, "{one} and {other}");
            assert_eq!(filter(other).overlaps(&filter(one)), expected, "{other} and {one}");
        }
    }

    #[test]
    fn a_filter_covers_another_only_if_it_matches_all_of_its_topics() {
        for (one, other, expected) in [
            ("a/#", "a/+/c", true),
            ("a/+", "a/b", true),
            ("a/b", "a/+", false),
            ("a/+", "a/#", false),
            ("a/+/#", "a/#", false),
        ] {
            assert_eq!(filter(one).covers(&filter(other)), expected, "{one} and {other}");
        }
    }

    #[test]
    fn a_capture_subscribes_as_a_plus_and_names_its_level() {
        let filter = filter("$share/g/tele/{device}/{kind}/#");
        assert_eq!(filter.as_str(), "$share/g/tele/+/+/#");
        assert_eq!(filter.captures("tele/d1/temp/x").collect::<Vec<_>>(), [("device", "d1"), ("kind", "temp")]);
    }

    #[test]
    fn malformed_filters_are_refused() {
        for text in
            ["", "a/#/b", "a#", "a/b+", "a/x{id}", "{a}/{a}", "a/{}", "$share/g", "$share//a", "a\tb", "{{ id }}"]
        {
            assert!(text.parse::<Filter>().is_err(), "{text}");
        }
    }

    #[test]
    fn names_that_a_broker_would_hang_up_on_are_refused() {
        for topic in ["", "a+b", "#", "a\0", "a\tb", "a\u{85}", "a\u{ffff}", &"a".repeat(65_536)] {
            assert!(check_name(topic).is_err(), "{topic:?}");
        }
        assert_eq!(check_name("küche/t 1"), Ok(()));
    }
}
