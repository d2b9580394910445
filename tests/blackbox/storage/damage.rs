//! What a bad card does to a stopped agent's database.

use std::fs::File;
use std::os::unix::fs::FileExt;

use super::*;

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
        let database = rusqlite::Connection::open(agent.path("data/queues.db")).unwrap();
        database.pragma_update(None, "user_version", version).unwrap();
    };
    set_version(&agent, 200);
    assert_eq!(agent.start().wait().code(), Some(1));
    assert!(agent.log().contains("written by a newer Weirgate, in format 200"));
    set_version(&agent, 1);
    assert_eq!(agent.queued("out"), 10);
}
