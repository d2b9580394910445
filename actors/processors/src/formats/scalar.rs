//! What a bare piece of text stands for: a number as people write it, a boolean, or itself.

use std::net::Ipv4Addr;

use schemars::JsonSchema;
use serde::Deserialize;
use weirgate_core::{Text, Value, json};

/// `+49301234567` is a telephone number, not a reading.
const DIGITS_OF_A_PHONE_NUMBER: usize = 7;
/// A word processor makes a dash of the minus.
const MINUS_SIGNS: [char; 3] = ['-', '−', '–'];
const GROUP_MARKS: [char; 7] = ['.', ',', '\'', '’', ' ', '\u{a0}', '\u{202f}'];

/// The mark between a number's whole part and its fraction.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Decimal {
    #[serde(alias = ".")]
    Point,
    #[serde(alias = ",")]
    Comma,
}

/// How to read the numbers that can be read in two ways, such as `1.234` and `1,234`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Notation {
    Stated(Decimal),
    /// `1.234` has a fraction, and `1,234` is refused.
    PointLikely,
    /// Both are refused.
    Unknown,
}

impl Notation {
    pub fn stated_or(decimal: Option<Decimal>, otherwise: Self) -> Self {
        decimal.map_or(otherwise, Self::Stated)
    }
}

/// A number or boolean where the text is one, and otherwise the text.
pub fn infer(text: &str, notation: Notation) -> Result<Value, String> {
    Ok(match text {
        "true" | "True" | "TRUE" => true.into(),
        "false" | "False" | "FALSE" => false.into(),
        "NaN" => f64::NAN.into(),
        _ if is_identifier(text) => text.into(),
        _ => number(text, notation)?.unwrap_or_else(|| text.into()),
    })
}

/// Digits that would lose something as a number: `007`, `+49301234567`, `12E345`.
fn is_identifier(text: &str) -> bool {
    match text.as_bytes() {
        // Loggers pad their readings, as in `021.5`.
        [b'0', b'0'..=b'9', rest @ ..] => !rest.contains(&b'.') && !rest.contains(&b','),
        [b'+', digits @ ..] if digits.len() >= DIGITS_OF_A_PHONE_NUMBER => digits.iter().all(u8::is_ascii_digit),
        bytes => bytes.iter().all(u8::is_ascii_alphanumeric) && !bytes.iter().all(u8::is_ascii_digit),
    }
}

/// `None` if the text is no number, and an error if it could be either of two.
pub fn number(text: &str, notation: Notation) -> Result<Option<Value>, String> {
    // Accountants and ERP exports write a negative number as `(3.25)` or `3.25-`. `(030)` is an area code.
    let owed = text.strip_prefix('(').and_then(|inside| inside.strip_suffix(')')).or(text.strip_suffix('-'));
    let owed = owed.filter(|digits| !is_identifier(digits));
    let unsigned = owed.or(text.strip_prefix(MINUS_SIGNS).or(text.strip_prefix('+'))).unwrap_or(text);
    if !unsigned.starts_with(|first: char| first.is_ascii_digit() || first == '.') {
        return Ok(None);
    }
    let (mantissa, exponent) = unsigned.split_at(unsigned.find(['e', 'E']).unwrap_or(unsigned.len()));
    let is_exponent = |digits: &str| is_digits(digits.strip_prefix(['-', '+']).unwrap_or(digits));
    if !exponent.is_empty() && !is_exponent(&exponent[1..]) {
        return Ok(None);
    }
    let (whole, fraction) = match (divide(mantissa, '.'), divide(mantissa, ','), notation) {
        (None, None, _) => return Ok(None),
        (Some(parts), None, _) | (None, Some(parts), _) => parts,
        (Some(point), Some(comma), _) if point == comma => point,
        (Some(point), Some(comma), _) if !exponent.is_empty() => {
            if point.1.is_empty() {
                comma
            } else {
                point
            }
        }
        (Some(point), _, Notation::Stated(Decimal::Point)) => point,
        (_, Some(comma), Notation::Stated(Decimal::Comma)) => comma,
        (Some(point), _, Notation::PointLikely) if mantissa.contains('.') => point,
        _ => {
            let (fractional, grouped) = (text.replace(',', "."), text.replace(['.', ','], ""));
            return Err(format!("`{text}` could be {fractional} or {grouped}; set `decimal` to `point` or `comma`"));
        }
    };
    let mut plain = Text::from(if owed.is_some() || text.starts_with(MINUS_SIGNS) { "-" } else { "" });
    let significant = whole.trim_start_matches('0');
    plain.extend(significant.chars().filter(char::is_ascii_digit).chain(significant.is_empty().then_some('0')));
    plain.extend([if fraction.is_empty() { "" } else { "." }, fraction, exponent]);
    Ok(Some(json::number(&plain)))
}

/// The whole part and the fraction, if the text is a number with this decimal mark.
fn divide(mantissa: &str, mark: char) -> Option<(&str, &str)> {
    match mantissa.split_once(mark) {
        Some((whole, fraction)) => {
            let is_whole = whole.is_empty() || is_digits(whole) || is_grouped(whole);
            (is_whole && is_digits(fraction)).then_some((whole, fraction))
        }
        None if is_digits(mantissa) => Some((mantissa, "")),
        // With no fraction to vouch for them, these are telephone numbers and addresses.
        None if mantissa.contains(' ') || mantissa.parse::<Ipv4Addr>().is_ok() => None,
        None => is_grouped(mantissa).then_some((mantissa, "")),
    }
}

/// Whether it is thousands with one kind of mark between them.
fn is_grouped(whole: &str) -> bool {
    let Some(mark) = whole.chars().find(|it| GROUP_MARKS.contains(it)) else { return false };
    let mut groups = whole.split(mark);
    groups.next().is_some_and(|first| is_digits(first) && first.len() <= 3 && !first.starts_with('0'))
        && groups.all(|group| is_digits(group) && group.len() == 3)
}

pub fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str, notation: Notation) -> String {
        infer(text, notation).map_or_else(|error| error, |value| String::from_utf8(json::to_vec(&value)).unwrap())
    }

    #[test]
    fn a_number_with_one_reading_is_that_number_under_any_setting() {
        let cases = "12,5=12.5 12.5=12.5 1.234,5=1234.5 1,234.5=1234.5 0,123=0.123 1234.567=1234.567 -7=-7 +7=7 .5=0.5 \
                     1.234.567=1234567 1'234.50=1234.5 1\u{202f}234,5=1234.5 1,234E+05=123400.0 1e-3=0.001 −3,5=-3.5 \
                     021.5=21.5 00,500=0.5 –3.5=-3.5 (3.25)=-3.25 3,25-=-3.25 (1,234.5)=-1234.5 12-=-12 \
                     0=0 18446744073709551615=18446744073709551615 123456789012345678901234=123456789012345678901234";
        for notation in [Notation::Unknown, Notation::Stated(Decimal::Point), Notation::Stated(Decimal::Comma)] {
            for (text, expected) in cases.split(' ').filter_map(|case| case.split_once('=')) {
                assert_eq!(read(text, notation), expected, "{text}");
            }
        }
    }

    #[test]
    fn a_number_with_two_readings_follows_the_setting_or_is_refused() {
        let both = |notation| ["1.234", "1,234"].map(|text| read(text, notation));
        assert_eq!(both(Notation::Stated(Decimal::Point)), ["1.234", "1234"]);
        assert_eq!(both(Notation::Stated(Decimal::Comma)), ["1234", "1.234"]);
        let refusal = |text| format!("`{text}` could be 1.234 or 1234; set `decimal` to `point` or `comma`");
        assert_eq!(both(Notation::PointLikely), ["1.234".into(), refusal("1,234")]);
        assert_eq!(both(Notation::Unknown), [refusal("1.234"), refusal("1,234")]);
    }

    #[test]
    fn what_only_resembles_a_number_stays_text() {
        let cases = "007|+49301234567|12E345|192.168.100.200|1.2.3|31.01.2027|01.02.2027|08:30|010.000.000.001|2027-01-31|555 123 456|1,2,3|12 kg|.|-|1.|1e|(030)|(-3)|()|3--|1-2";
        for text in cases.split('|') {
            assert_eq!(infer(text, Notation::Unknown), Ok(text.into()));
        }
    }
}
