//! What a bad card does to a stopped agent's database.

use std::fs::File;
use std::os::unix::fs::FileExt;

use super::*;
use crate::support::Ran;

const ROWS: usize = 40;
const PAGE: u64 = 4096;

/// A stopped agent whose backlog came in [`ROWS`] commits.
pub fn agent_with_rows(lines: &[String]) -> Agent {
    let mut agent = Agent::new(&held_flow("", ""));
    agent.start();
    for (row, chunk) in lines.chunks(lines.len() / ROWS).enumerate() {
        agent.append("input", chunk.join("\n") + "\n");
        agent.wait_until_queued("out", (row + 1) * chunk.len());
    }
    // Without its input, the agent can deliver only what it has stored.
    fs::remove_file(agent.stop().path("input")).unwrap();
    agent
}

fn database(agent: &Agent) -> (File, u64) {
    let file = File::options().write(true).open(agent.path("data/queues.db")).unwrap();
    let size = file.metadata().unwrap().len();
    (file, size)
}

pub fn truncate(agent: &Agent) {
    let (file, size) = database(agent);
    file.set_len(size / 8 * 7).unwrap();
}

/// What arrives is in order and unaltered, and is over half of what was stored.
#[track_caller]
pub fn assert_most_survive(arrived: &[String], stored: &[String]) {
    let mut stored_lines = stored.iter();
    assert!(arrived.iter().all(|line| stored_lines.any(|stored| stored == line)), "a line is altered or out of order");
    assert!(arrived.len() > stored.len() / 2, "only {} of {} arrived", arrived.len(), stored.len());
}

#[track_caller]
fn assert_reports_damage_and_carries_on(agent: &mut Agent, words: &str) {
    let damage = agent.status()["storage"]["damage"].to_string();
    assert!(damage.contains(words) && agent.log().contains(words), "{damage}");
    assert!(fs::read_dir(agent.path("data/damaged")).unwrap().count() >= 2, "a report, and what was set aside");
    agent.write("input", "afterwards\n");
    assert_eq!(drain(agent).last().unwrap(), "afterwards");
}

#[test]
fn a_truncated_database_is_set_aside_and_what_is_readable_is_saved() {
    let lines = noise(4000, 60);
    let mut agent = agent_with_rows(&lines);
    truncate(&agent);
    assert_most_survive(&drain(&mut agent), &lines);
    assert_reports_damage_and_carries_on(&mut agent, "the database was damaged");
}

#[test]
fn any_zeroed_page_is_survived_and_any_loss_is_reported() {
    let lines = noise(4000, 60);
    let mut agent = agent_with_rows(&lines);
    let sound = fs::read(agent.path("data/queues.db")).unwrap();
    for page in 0..sound.len() as u64 / PAGE {
        _ = (fs::remove_dir_all(agent.path("data")), fs::remove_file(agent.path("output")));
        agent.write("data/queues.db", &sound);
        database(&agent).0.write_all_at(&[0; PAGE as usize], page * PAGE).unwrap();
        let arrived = drain(&mut agent);
        let mut stored = lines.iter();
        assert!(arrived.iter().all(|line| stored.any(|stored| stored == line)), "page {page}");
        assert!(arrived.len() == lines.len() || agent.read("data/damaged/report.txt").contains("lost"), "page {page}");
        assert!(arrived.len() >= lines.len() - 4 * lines.len() / ROWS, "page {page}: {} arrived", arrived.len());
    }
}

#[test]
fn a_garbled_row_costs_only_its_own_records() {
    let lines = noise(4000, 60);
    let mut agent = agent_with_rows(&lines);
    let bytes = fs::read(agent.path("data/queues.db")).unwrap();
    let victim = &lines[2050].as_bytes()[..16];
    let at = bytes.windows(victim.len()).position(|window| window == victim).unwrap();
    database(&agent).0.write_all_at(b"!", at as u64).unwrap();
    assert_same(&drain(&mut agent), &[&lines[..2000], &lines[2100..]].concat());
    assert_reports_damage_and_carries_on(&mut agent, "100 records of the queue out are lost");
}

#[test]
fn a_large_record_whose_file_is_changed_or_cut_short_or_gone_is_a_dead_letter_and_none_of_it_is_sent() {
    let lines =
        [noise(1, 300_000), noise(1, 400_000), noise(1, 500_000), noise(1, 600_000), vec!["small".into()]].concat();
    let whole = "format: whole, complete_after: 0s";
    let mut agent = Agent::new(&held_flow(whole, "").replace("[input]", "['in/*']"));
    lines.iter().enumerate().for_each(|(at, line)| agent.write(&format!("in/{at}"), line));
    agent.start().wait_until_queued("out", lines.len());
    agent.stop().write("input", "");
    for entry in fs::read_dir(agent.path("data/content")).unwrap() {
        let path = entry.unwrap().path();
        let file = File::options().write(true).open(&path).unwrap();
        match file.metadata().unwrap().len() as usize {
            size if size == lines[0].len() => file.write_all_at(b"!", 299_000).unwrap(),
            size if size == lines[1].len() => file.set_len(4096).unwrap(),
            size if size == lines[2].len() => fs::remove_file(path).unwrap(),
            _ => {}
        }
    }
    let mut arrived = drain(&mut agent);
    arrived.sort_by_key(|line| std::cmp::Reverse(line.len()));
    assert_same(&arrived, &lines[3..]);
    let reasons: Vec<_> = agent.dead_letters().iter().map(|it| it["attributes"]["error"].to_string()).collect();
    assert!(reasons.len() == 3 && reasons.iter().all(|it| it.contains("missing or damaged")), "{reasons:?}");
}

#[test]
fn a_changed_byte_that_hides_a_queue_or_its_rows_or_a_position_is_reported() {
    let lines = noise(4000, 60);
    let mut agent = agent_with_rows(&lines);
    let sound = fs::read(agent.path("data/queues.db")).unwrap();
    let find = |text: &[u8]| sound.windows(text.len()).position(|window| window == text).unwrap();
    let is_leaf_of_rows = |page: &[u8]| page[0] == 0x0D && page[4] > 0 && page.len() == PAGE as usize;
    let last_leaf = sound.chunks(PAGE as usize).rposition(is_leaf_of_rows).unwrap() * PAGE as usize;
    let (queue_name, state_key, cell_count, format) = (find(b"main/out") + 7, find(b"tail/0"), last_leaf + 4, 63);
    for at in [queue_name, state_key, cell_count, format] {
        _ = (fs::remove_dir_all(agent.path("data")), fs::remove_file(agent.path("output")));
        agent.write("data/queues.db", &sound);
        database(&agent).0.write_all_at(&[sound[at] - 1], at as u64).unwrap();
        let arrived = drain(&mut agent);
        assert_most_survive(&arrived, &lines);
        let is_harmless = at == cell_count && arrived.len() == lines.len();
        assert!(is_harmless || agent.read("data/damaged/report.txt").contains("lost"), "at {at}");
    }
}

#[test]
fn damaged_state_is_reported_once() {
    let mut agent = agent_with_backlog(&noise(10, 60));
    fs::remove_file(agent.path("input")).unwrap();
    let bytes = fs::read(agent.path("data/queues.db")).unwrap();
    for (at, _) in bytes.windows(6).enumerate().filter(|(_, window)| window == b"tail/0") {
        database(&agent).0.write_all_at(b"!", at as u64 + 20).unwrap();
    }
    (0..2).for_each(|_| _ = drain(&mut agent));
    assert_eq!(agent.read("data/damaged/report.txt").matches("the state of source").count(), 1);
}

#[test]
fn a_changed_byte_in_the_log_is_reported_and_a_torn_last_write_is_not() {
    const FRAME: usize = 24 + PAGE as usize;
    let mut agent = agent_with_input(&held_flow("", ""), &noise(10, 60));
    agent.start().wait_until_queued("out", 10);
    agent.append("input", "in a later commit\n");
    agent.wait_until_queued("out", 11);
    fs::remove_file(agent.kill().path("input")).unwrap();
    let [file, log] = ["data/queues.db", "data/queues.db-wal"].map(|name| fs::read(agent.path(name)).unwrap());
    let reports = |log: Vec<u8>| {
        fs::remove_dir_all(agent.path("data")).unwrap();
        agent.write("data/queues.db", &file);
        agent.write("data/queues.db-wal", log);
        agent.status()["storage"]["damage"].to_string()
    };
    let last = log.len() - FRAME;
    for at in [0, 17, 100, last + 3, last + 9, last + 17, last + 22, last + 2000, log.len() - 1] {
        let mut changed = log.clone();
        changed[at] ^= 0x5A;
        assert!(reports(changed).contains("log is damaged"), "at {at}");
    }
    let overwritten = |at: usize| [&log[..at], &[0xA5; 512], &log[at + 512..]].concat();
    assert!(reports(overwritten(32 + FRAME / 2)).contains("log is damaged"));
    for torn in [log.clone(), log[..last + 100].to_vec(), overwritten(last + 1024)] {
        assert_eq!(reports(torn), "[]");
    }
}

#[test]
fn a_disk_that_fails_while_rows_are_being_saved_costs_none_of_them() {
    let lines = noise(16_000, 200);
    let mut agent = agent_with_rows(&lines);
    truncate(&agent);
    let script = r#"trap '' XFSZ; exec prlimit --fsize=200000 "$0" status --data-dir data"#;
    let mut limited = std::process::Command::new("sh");
    limited.args(["-c", script, env!("CARGO_BIN_EXE_weirgate")]).current_dir(agent.path(""));
    assert!(Ran::of(&mut limited).stderr.contains("cannot copy the damaged database"));
    assert_most_survive(&drain(&mut agent), &lines);
}

#[test]
fn a_file_that_is_no_database_is_set_aside_and_the_device_keeps_its_id() {
    let mut agent = agent_with_backlog(&noise(10, 60));
    let id = agent.status()["id"].clone();
    fs::remove_file(agent.path("input")).unwrap();
    agent.write("data/queues.db", noise(100, 100).concat());
    assert_eq!(agent.start().status()["id"], id);
    assert_reports_damage_and_carries_on(agent.stop(), "the database was damaged");
}

#[test]
fn a_folder_from_a_newer_version_is_refused_and_left_alone() {
    let mut agent = agent_with_backlog(&noise(10, 60));
    let set_version = |agent: &Agent, version: u8| {
        const USER_VERSION: usize = 63;
        let (mut bytes, mut checksum) = (fs::read(agent.path("data/queues.db")).unwrap(), flate2::Crc::new());
        bytes[USER_VERSION] = version;
        let (page, sum) = bytes[..PAGE as usize].split_last_chunk_mut().unwrap();
        checksum.update(page);
        *sum = checksum.sum().to_le_bytes();
        agent.write("data/queues.db", bytes);
    };
    set_version(&agent, 200);
    assert_eq!(agent.start().wait().code(), Some(1));
    assert!(agent.log().contains("written by a newer Weirgate, in format 200"));
    set_version(&agent, 1);
    assert_eq!(agent.queued("out"), 10);
}
