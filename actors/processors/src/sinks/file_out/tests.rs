use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use tempfile::TempDir;
use weirgate_core::Clock;
use weirgate_core::content::{Claim, Stamp};
use weirgate_core::testing::{check, context, parcel, parsed, record, settings};

use super::*;

/// A sink in a folder, for which `@` stands in its settings.
struct Site {
    folder: TempDir,
    sink: FileOut,
}

impl Site {
    fn new(yaml: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let settings = settings(&yaml.replace('@', folder.path().to_str().unwrap()));
        Self { folder, sink: FileOut::open(settings, &context(Clock::system())).unwrap() }
    }

    async fn try_send(&mut self, records: impl IntoIterator<Item = Record>) -> (Result<()>, Vec<Option<Outcome>>) {
        let (parcel, slip) = parcel(records.into_iter().collect());
        (self.sink.send(parcel).await, slip.outcomes.take())
    }

    async fn deliver(&mut self, records: impl IntoIterator<Item = Record>) {
        let (result, outcomes) = self.try_send(records).await;
        result.unwrap();
        assert!(outcomes.iter().all(|outcome| *outcome == Some(Outcome::Delivered)), "{outcomes:?}");
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn names(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).unwrap();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }
}

fn stored(path: PathBuf) -> Record {
    record(weirgate_core::Content::File(Claim::plain(path, Stamp { size: 200_000, ..Stamp::default() })))
}

fn with_topic(topic: &str) -> Record {
    let mut record = record("x");
    record.attributes.insert("topic", topic);
    record
}

#[tokio::test]
async fn each_record_is_one_line_in_folders_that_are_made_for_it() {
    let mut site = Site::new("path: '@/a/b/out'");
    fs::write(site.path("big"), "x".repeat(200_000)).unwrap();
    site.deliver([parsed(r#"{"a": "1\n2"}"#), record("ended\n"), record(""), stored(site.path("big"))]).await;
    assert!(site.read("a/b/out") == format!("{{\"a\":\"1\\n2\"}}\nended\n\n{}\n", "x".repeat(200_000)));
}

#[tokio::test]
async fn line_breaks_can_be_escaped() {
    let mut site = Site::new("{path: '@/out', line_breaks: escape}");
    site.deliver([record("a\r\nb\n")]).await;
    assert_eq!(site.read("out"), "a\\r\\nb\\n\n");
}

#[tokio::test]
async fn a_torn_last_line_does_not_run_into_the_next_record() {
    let mut site = Site::new("path: '@/out'");
    fs::write(site.path("out"), "one\ntw").unwrap();
    site.deliver([record("two")]).await;
    assert_eq!(site.read("out"), "one\ntw\ntwo\n");
}

#[tokio::test]
async fn records_keep_their_order_in_each_of_many_files() {
    let mut site = Site::new("path: '@/{{ n % 50 }}/log'");
    site.deliver((0..100).map(|n| parsed(&format!(r#"{{"n":{n}}}"#)))).await;
    assert_eq!((site.names("").len(), site.read("7/log")), (50, "{\"n\":7}\n{\"n\":57}\n".into()));
}

#[tokio::test]
async fn a_path_cannot_leave_its_folder_and_fails_only_its_own_record() {
    for format in ["lines", "whole"] {
        let mut site = Site::new(&format!("{{path: '@/out/{{{{ attr.topic }}}}', format: {format}}}"));
        site.deliver([with_topic("a/b"), with_topic("/rooted")]).await;
        fs::write(site.path("secret"), "").unwrap();
        symlink(site.path(""), site.path("out/up")).unwrap();
        symlink(site.path("secret"), site.path("out/link")).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, site.path("out/pipe"), 0o600.into()).unwrap();
        let long = "n".repeat(300);
        let mut bad = vec!["../secret", "a/../../secret", "up/secret", "a/b/c", "a\0b", "a\nb", "", "a/", ".", &long];
        bad.extend(["link", "pipe", "a"].iter().filter(|_| format == "lines"));
        let (result, mut outcomes) = site.try_send(bad.iter().chain(&["good"]).map(|topic| with_topic(topic))).await;
        result.unwrap();
        assert_eq!(outcomes.pop().unwrap(), Some(Outcome::Delivered));
        assert!(outcomes.iter().all(|outcome| matches!(outcome, Some(Outcome::Failed(_)))), "{outcomes:?}");
        assert_eq!((site.names(""), site.read("secret")), (vec!["out".into(), "secret".into()], String::new()));
    }
}

#[tokio::test]
async fn a_field_stays_one_name() {
    let mut site = Site::new("path: '@/{{ device }}/log'");
    let records = [r#"{"device":"a/b"}"#, r#"{"device":""}"#, r#"{"device":".."}"#, "{}"];
    let (_, outcomes) = site.try_send(records.map(parsed)).await;
    assert!(outcomes.iter().all(|outcome| matches!(outcome, Some(Outcome::Failed(_)))), "{outcomes:?}");
    assert_eq!(site.names(""), [""; 0]);
}

#[tokio::test]
async fn a_full_disk_or_a_wrong_setting_is_an_error_that_fails_no_record() {
    for (path, cause) in [("@/full", "No space left"), ("@/file/{{ attr.topic }}", "Not a directory")] {
        let mut site = Site::new(&format!("path: '{path}'"));
        symlink("/dev/full", site.path("full")).unwrap();
        fs::write(site.path("file"), "").unwrap();
        let (result, outcomes) = site.try_send([with_topic("a")]).await;
        assert!(format!("{:#}", result.unwrap_err()).contains(cause));
        assert_eq!(outcomes, [None]);
    }
}

#[tokio::test]
async fn a_batch_that_fails_part_way_is_taken_back() {
    let mut site = Site::new("path: '@/out'");
    site.deliver([record("kept")]).await;
    let (result, _) = site.try_send([record("x".repeat(200_000)), stored(site.path("missing"))]).await;
    assert!(result.is_err());
    assert_eq!(site.read("out"), "kept\n");
}

#[tokio::test]
async fn files_rotate_by_size_and_the_oldest_go() {
    let mut site = Site::new("{path: '@/out', rotate: {size: 6, keep: 2}}");
    fs::write(site.path("out.20270115"), "").unwrap();
    site.deliver((10..19).map(|number| record(number.to_string()))).await;
    assert_eq!(site.names(""), ["out", "out.000003", "out.000004", "out.20270115"]);
    assert_eq!(["out.000003", "out.000004", "out"].map(|name| site.read(name)), ["14\n15\n", "16\n17\n", "18\n"]);
}

#[tokio::test]
async fn a_file_last_written_in_an_earlier_period_is_rotated() {
    let mut site = Site::new("{path: '@/out', rotate: {every: 3650d}}");
    site.deliver([record("old")]).await;
    let long_ago = SystemTime::now() - Duration::from_secs(3651 * 86_400);
    fs::File::open(site.path("out")).unwrap().set_modified(long_ago).unwrap();
    site.deliver([record("new")]).await;
    site.deliver([record("newer")]).await;
    assert_eq!([site.read("out.000001"), site.read("out")], ["old\n", "new\nnewer\n"]);
}

#[tokio::test]
async fn a_whole_file_replaces_another_only_when_told_to() {
    let second = record("second");
    let mut site = Site::new("{path: '@/a.csv', format: whole}");
    site.deliver([record("first"), second.clone(), second.clone()]).await;
    let beside = format!("a.{}.csv", second.id);
    assert_eq!((site.names("").len(), site.read("a.csv"), site.read(&beside)), (2, "first".into(), "second".into()));

    let mut site = Site::new("{path: '@/a.csv', format: whole, overwrite: true}");
    site.deliver([record("first"), second]).await;
    assert_eq!((site.names(""), site.read("a.csv")), (vec!["a.csv".into()], "second".into()));
}

#[tokio::test]
async fn a_whole_file_that_is_sent_again_is_recognised_and_its_twin_is_not() {
    let (first, twin) = (record("same"), record("same"));
    let mut site = Site::new("{path: '@/a.csv', format: whole}");
    site.deliver([first.clone(), first.clone()]).await;
    assert_eq!(site.names(""), ["a.csv"]);
    site.deliver([twin.clone()]).await;
    assert_eq!(site.read(&format!("a.{}.csv", twin.id)), "same");
    fs::write(site.path("a.csv"), "same, and edited").unwrap();
    site.deliver([first.clone()]).await;
    assert_eq!(site.read(&format!("a.{}.csv", first.id)), "same");
}

#[test]
fn lines_that_are_found_from_an_earlier_attempt_are_written_once_more_in_their_place() {
    let written = || {
        let counts = fs::read_to_string("/proc/thread-self/io").unwrap();
        counts.lines().find_map(|line| line.strip_prefix("wchar: ")).unwrap().parse::<u64>().unwrap()
    };
    let folder = TempDir::new().unwrap();
    let (path, records) = (folder.path().join("out"), ["one", "two", "three"].map(record));
    let settings = settings(&format!("path: '{}'", path.display()));
    let mut writer = Writer { settings, context: context(Clock::system()), repeating: HashMap::new() };
    writer.write(&records[..2], &mut [None, None]).unwrap();
    let before = written();
    writer.write(&records, &mut [None, None, None]).unwrap();
    assert_eq!((written() - before, fs::read_to_string(path).unwrap().as_str()), (14, "one\ntwo\nthree\n"));
}

#[test]
fn mistakes_in_the_settings_are_named() {
    for (yaml, expected) in [
        ("path: out/", "names no file"),
        ("path: 'out/{{ a }}/../b'", "`..` cannot follow"),
        ("path: '{{ name }}'", "any file beside the flow file"),
        ("{path: a, rotate: {keep: 3}}", "when to rotate"),
        ("{path: a, format: whole, rotate: {size: 1 MB}}", "not rotated"),
        ("{path: a, overwrite: true}", "always appended"),
    ] {
        let findings = check::<FileOutSettings>(yaml).1.to_string();
        assert!(findings.contains(expected), "{yaml}: {findings}");
    }
}
