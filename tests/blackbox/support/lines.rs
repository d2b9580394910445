//! Long lists of lines.

/// Numbered lines that do not compress.
pub fn noise(count: usize, length: usize) -> Vec<String> {
    const POOL: usize = 1 << 20;
    let mut random = fastrand::Rng::with_seed(7);
    let pool: String = (0..length + POOL).map(|_| random.alphanumeric()).collect();
    (0..count).map(|number| format!("{number} {}", &pool[number * length % POOL..][..length])).collect()
}

/// Says where two long lists differ, without printing them.
#[track_caller]
pub fn assert_same(actual: &[String], expected: &[String]) {
    let differs = actual.iter().zip(expected).position(|(actual, expected)| actual != expected);
    assert_eq!((actual.len(), differs), (expected.len(), None), "the lengths, and the first difference");
}
