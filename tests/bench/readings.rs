//! Numbered JSON readings of about 85 bytes.

use std::hash::{BuildHasher, RandomState};

/// `padding` adds this many random hexadecimal digits to each.
pub fn make(count: usize, padding: usize) -> Vec<String> {
    let hasher = RandomState::new();
    let reading = |number: usize| {
        let random = |salt: usize, range: u64| hasher.hash_one((number, salt)) % range;
        let (meter, time) = (number % 40, 1_800_000_000_000 + number as u64 * 25 + random(0, 25));
        let (temp, volts) = ((150 + random(1, 200)) as f64 / 10.0, (2200 + random(2, 200)) as f64 / 10.0);
        let wave: String = (0..padding / 16).map(|word| format!("{:016x}", random(3 + word, u64::MAX))).collect();
        format!(
            r#"{{"n":{number},"meter":"m{meter:02}","time":{time},"temp":{temp:.1},"volts":{volts:.1},"wave":"{wave}"}}"#
        )
    };
    (0..count).map(reading).collect()
}

/// Whether the `transform` job passes it on.
pub fn is_warm(reading: &str) -> bool {
    reading.split_once("\"temp\":").is_some_and(|(_, rest)| rest[..4].parse::<f64>().unwrap() > 20.0)
}

pub fn number_in(message: &[u8]) -> usize {
    let digits =
        message.splitn(2, |byte| *byte == b':').last().unwrap().iter().take_while(|byte| byte.is_ascii_digit());
    digits.fold(0, |number, digit| number * 10 + usize::from(digit - b'0'))
}
