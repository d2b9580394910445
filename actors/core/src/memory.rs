//! Fits the buffers on a record's way to the machine. One that runs short of memory evicts its own code, and crawls.

use std::sync::LazyLock;

use crate::record::BATCH_RECORDS;

static DIVISOR: LazyLock<usize> =
    LazyLock::new(|| divisor_for(&std::fs::read_to_string("/proc/meminfo").unwrap_or_default()));

fn divisor_for(meminfo: &str) -> usize {
    let kib = meminfo.strip_prefix("MemTotal:").and_then(|rest| rest.split_whitespace().next()?.parse::<u64>().ok());
    match kib.map(|kib| kib >> 10) {
        Some(..80) => 16,
        Some(80..160) => 4,
        _ => 1,
    }
}

/// All of `ample`, or on a machine with little memory a part of it.
pub fn fitted(ample: usize) -> usize {
    ample / *DIVISOR
}

/// How many records a batch is filled to.
pub fn batch_records() -> usize {
    fitted(BATCH_RECORDS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_machine_that_is_known_to_be_small_gets_smaller_buffers() {
        let of_kib = |kib: u64| divisor_for(&format!("MemTotal:       {kib} kB\nMemFree:  1 kB\n"));
        assert_eq!([39_392, 110_000, 240_000, 24_000_000].map(of_kib), [16, 4, 1, 1]);
        assert_eq!(divisor_for(""), 1);
    }
}
