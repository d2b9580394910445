//! Times as devices write them.

use jiff::fmt::strtime;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, civil};

use super::{Applied, word};
use crate::{Period, Timestamp, Value, json};

/// Each unit of a count since 1970, and its nanoseconds.
const UNITS: [(&str, i128); 4] = [("s", 1_000_000_000), ("ms", 1_000_000), ("us", 1_000), ("ns", 1)];
/// In seconds this is the year 5138, and in milliseconds 1973.
const MOST_SECONDS: f64 = 1e11;

/// A time, ISO 8601 text, or a count since 1970 whose size tells its unit. Text with no offset is in `zone`.
pub fn to_time(value: &Value, zone: &TimeZone) -> Result<Timestamp, String> {
    match (value, value.as_float()) {
        (Value::Time(time), _) => Ok(*time),
        (Value::Text(text), _) => {
            // Eight digits alone would pass for a date.
            let is_count = text.bytes().all(|byte| byte.is_ascii_digit());
            let local = || text.parse::<civil::DateTime>().and_then(|local| zone.to_timestamp(local)).ok();
            let time = text.parse().ok().or_else(local).filter(|_| !is_count);
            let how = if is_count { "`| to_time('s')` reads a count, and " } else { "" };
            time.ok_or_else(|| {
                format!("`{text:.40}` is not a time like 2027-01-31T12:00:00Z; {how}`| to_time(format)` reads others")
            })
        }
        (_, Some(count)) => {
            let fits = |(_, nanos): &&(&str, i128)| count.abs() * (*nanos as f64) < MOST_SECONDS * 1e9;
            from_count(value, UNITS.iter().find(fits).map_or(1, |(_, nanos)| *nanos))
        }
        (other, None) => Err(format!("{} is not a time", other.kind())),
    }
}

fn from_count(count: &Value, nanos: i128) -> Result<Timestamp, String> {
    let exact = count.as_integer().map(|count| count.saturating_mul(nanos));
    // A float holds today's time to about a microsecond.
    let rounded = || {
        count
            .as_float()
            .filter(|it| it.is_finite())
            .map(|it| ((it * nanos as f64 / 1e3).round() as i128).saturating_mul(1000))
    };
    let known = Timestamp::MIN.as_nanosecond()..=Timestamp::MAX.as_nanosecond();
    let time =
        exact.or_else(rounded).filter(|it| known.contains(it)).and_then(|it| Timestamp::from_nanosecond(it).ok());
    time.ok_or_else(|| format!("`{count}` is not a time"))
}

pub fn instant(value: &Value) -> Result<Timestamp, String> {
    to_time(value, &TimeZone::UTC)
}

fn zone(name: Option<&Value>) -> Result<TimeZone, String> {
    name.map_or(Ok(TimeZone::UTC), |name| TimeZone::get(word(name)?).map_err(|error| error.to_string()))
}

/// The arguments are a unit, a zone, or a format and perhaps a zone.
pub fn convert(value: &Value, arguments: &[Value]) -> Applied {
    let Some(how) = arguments.first().map(word).transpose()? else { return instant(value).map(Value::from) };
    if let Some((_, nanos)) = UNITS.iter().find(|(unit, _)| *unit == how) {
        let number = value.as_str().and_then(|text| json::parse(text.as_bytes()).ok());
        return from_count(number.as_ref().unwrap_or(value), *nanos).map(Value::from);
    }
    if !how.contains('%') {
        return to_time(value, &zone(arguments.first())?).map(Value::from);
    }
    let (text, zone) = (value.to_string(), zone(arguments.get(1))?);
    let read =
        |parts: strtime::BrokenDownTime| parts.to_timestamp().or_else(|_| zone.to_timestamp(parts.to_datetime()?));
    let refusal = |reason: &dyn std::fmt::Display| format!("`{text:.40}` is not a time like `{how}`: {reason}");
    let parts = strtime::parse(how, &text).map_err(|error| refusal(&error))?;
    // `%Y` would take 27 for the year 27.
    if parts.year().is_some_and(|year| year < 100) {
        return Err(refusal(&"write `%y` for a year of two digits"));
    }
    read(parts).map(Value::from).map_err(|error| refusal(&error))
}

pub fn strftime(time: &Value, arguments: &[Value]) -> Applied {
    let zone = zone(arguments.get(1))?;
    let local = to_time(time, &zone)?.to_zoned_datetime(zone);
    strtime::format(word(&arguments[0])?, &local).map(Value::from).map_err(|error| error.to_string())
}

fn length(period: &str) -> Result<SignedDuration, String> {
    let length = period.parse::<Period>().map_err(|error| error.replace('\n', "; "))?;
    SignedDuration::try_from(length.0).map_err(|error| error.to_string())
}

pub fn add(time: Timestamp, period: &str) -> Applied {
    let step = period.strip_prefix('-').map_or_else(|| length(period), |back| length(back).map(|it| -it))?;
    time.checked_add(step).map(Value::from).map_err(|error| error.to_string())
}

pub fn floor(time: Timestamp, period: &str) -> Applied {
    let past = time.as_nanosecond().checked_rem_euclid(length(period)?.as_nanos()).ok_or("the period is zero")?;
    from_count(&(time.as_nanosecond() - past).into(), 1).map(Value::from)
}

pub fn seconds_between(earlier: Timestamp, later: Timestamp) -> Value {
    later.duration_since(earlier).as_secs_f64().into()
}
