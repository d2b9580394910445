//! Fits the buffers on a record's way to the machine. One that runs short of memory evicts its own code, and crawls.

use std::path::Path;
use std::sync::LazyLock;

use crate::record::BATCH_RECORDS;

const WINDOW_RECORDS: usize = 4096;

static DIVISOR: LazyLock<usize> = LazyLock::new(|| divisor(&|path| std::fs::read_to_string(path).unwrap_or_default()));

/// `read` gives a file's text, or none.
fn divisor(read: &dyn Fn(&Path) -> String) -> usize {
    let number = |text: &str| text.split_whitespace().next()?.parse::<u64>().ok();
    let kib = read(Path::new("/proc/meminfo")).strip_prefix("MemTotal:").and_then(number);
    let mut bytes = kib.map_or(u64::MAX, |kib| kib << 10);
    let data_limit = |limits: String| number(limits.split_once("Max data size")?.1);
    bytes = bytes.min(data_limit(read(Path::new("/proc/self/limits"))).unwrap_or(bytes));
    for line in read(Path::new("/proc/self/cgroup")).lines() {
        let (mount, files, group): (_, &[_], _) = match line.split_once(":/") {
            Some(("0:", group)) => ("/sys/fs/cgroup", &["memory.max", "memory.high"], group),
            Some((name, group)) if name.ends_with(":memory") => {
                ("/sys/fs/cgroup/memory", &["memory.limit_in_bytes"], group)
            }
            _ => continue,
        };
        // Each group above binds it too, and in a container the mount's root may be the only one in sight.
        for folder in Path::new(group).ancestors().map(|group| Path::new(mount).join(group)) {
            bytes = files.iter().filter_map(|file| number(&read(&folder.join(file)))).fold(bytes, u64::min);
        }
    }
    match bytes >> 20 {
        ..80 => 16,
        80..160 => 4,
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

/// How many records a sink may hold, counted from the oldest that has no outcome.
pub fn window_records() -> usize {
    fitted(WINDOW_RECORDS)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn divisor_with(files: &[(&str, &str)]) -> usize {
        divisor(&|path| files.iter().find(|(name, _)| path == *name).map_or("", |(_, text)| text).into())
    }

    #[test]
    fn only_a_machine_that_is_known_to_be_small_gets_smaller_buffers() {
        let of_kib = |kib: u64| divisor_with(&[("/proc/meminfo", &format!("MemTotal:  {kib} kB\nMemFree:  1 kB\n"))]);
        assert_eq!([39_392, 110_000, 240_000, 24_000_000].map(of_kib), [16, 4, 1, 1]);
        assert_eq!(divisor_with(&[]), 1);
        let of_limit =
            |soft| divisor_with(&[("/proc/self/limits", &format!("Max data size  {soft}  unlimited  bytes\n"))]);
        assert_eq!(["64000000", "unlimited"].map(of_limit), [16, 1]);
    }

    #[test]
    fn a_limit_on_the_control_group_or_on_one_above_it_makes_a_large_machine_small() {
        let unified = "0::/system.slice/weirgate.service\n";
        for (groups, file, limit, expected) in [
            (unified, "system.slice/weirgate.service/memory.max", "67108864\n", 16),
            (unified, "system.slice/weirgate.service/memory.max", "max\n", 1),
            (unified, "system.slice/memory.high", "134217728\n", 4),
            (unified, "user.slice/memory.max", "67108864\n", 1),
            ("0::/\n", "memory.max", "67108864\n", 16),
            ("5:cpu:/docker/ab\n4:memory:/docker/ab\n", "memory/memory.limit_in_bytes", "67108864\n", 16),
        ] {
            let path = format!("/sys/fs/cgroup/{file}");
            let files = [("/proc/meminfo", "MemTotal: 8000000 kB"), ("/proc/self/cgroup", groups), (&path, limit)];
            assert_eq!(divisor_with(&files), expected, "{file}");
        }
    }
}
