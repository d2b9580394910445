mod rotation;
mod text;
mod whole;

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use tempfile::TempDir;
use weirgate_core::testing::{Bench, Emitted, check};
use weirgate_core::{Importer, Progress, Session, Source};

use super::FileIn;
use super::settings::FileInSettings;
use super::stored::{Fate, Identity, Position, Stamp, Stored, Tailed, Taken, Watched, hash};

const PATIENCE: Duration = Duration::from_secs(60);

/// A folder and a `file_in` whose state outlives each run. `@` in the settings stands for the folder.
struct Site {
    folder: TempDir,
    bench: Bench<FileInSettings>,
    running: Option<FileIn>,
}

impl Site {
    fn new(yaml: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let bench = Bench::new(&yaml.replace('@', folder.path().to_str().unwrap()));
        Self { folder, bench, running: None }
    }

    fn job(paths: &str) -> Self {
        Self::new(&format!("{{paths: ['@/{paths}'], follow: false}}"))
    }

    fn following(paths: &str) -> Self {
        Self::new(&format!("{{paths: ['@/{paths}'], complete_after: 50ms}}"))
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    fn writer(&self, name: &str) -> File {
        File::options().create(true).append(true).open(self.path(name)).unwrap()
    }

    fn append(&self, name: &str, content: impl AsRef<[u8]>) {
        self.writer(name).write_all(content.as_ref()).unwrap();
    }

    fn rename(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).unwrap();
    }

    fn remove(&self, name: &str) {
        fs::remove_file(self.path(name)).unwrap();
    }

    fn backdate(&self, name: &str, seconds: u64) {
        self.writer(name).set_modified(SystemTime::now() - Duration::from_secs(seconds)).unwrap();
    }

    /// As the `gzip` command does it.
    fn compress(&self, name: &str) {
        let packed = format!("{name}.gz");
        self.write(&packed, gzip(fs::read(self.path(name)).unwrap()));
        self.writer(&packed).set_modified(self.path(name).metadata().unwrap().modified().unwrap()).unwrap();
        self.remove(name);
    }

    /// One batch, committed but not yet durable. It starts the source if that is not running.
    async fn batch(&mut self) -> (Emitted, Progress) {
        let source = self.running.get_or_insert_with(|| self.bench.open().unwrap());
        tokio::time::timeout(PATIENCE, self.bench.read(source)).await.expect("a batch comes").unwrap()
    }

    async fn read_until(&mut self, is_enough: impl Fn(&Self, &Emitted) -> bool) -> Emitted {
        let mut all = Emitted::default();
        loop {
            let (mut batch, progress) = self.batch().await;
            batch.make_durable();
            all.records.append(&mut batch.records);
            if progress == Progress::End {
                self.stop().await;
                return all;
            }
            if is_enough(self, &all) {
                return all;
            }
        }
    }

    /// Runs a job to its end.
    async fn run(&mut self) -> Emitted {
        self.read_until(|_, _| false).await
    }

    /// The records of a job in which none fails.
    async fn texts(&mut self) -> Vec<String> {
        let all = self.run().await;
        assert_eq!(all.reasons(), [""; 0]);
        all.texts("success")
    }

    async fn next(&mut self, count: usize) -> Vec<String> {
        self.read_until(|_, all| all.records.len() >= count).await.texts("success")
    }

    async fn stop(&mut self) {
        if let Some(source) = self.running.take() {
            source.close().await;
        }
    }

    fn change_importer(&mut self, change: impl FnOnce(&mut Importer)) {
        let (mut context, state) = (self.bench.session.context().clone(), self.bench.session.state().clone());
        change(&mut context.importer);
        context.batch = weirgate_core::record::BatchSize::for_queue(context.importer.limit);
        self.bench.session = Session::new(context, &["success".into()], state);
    }

    fn limit_records_to(&mut self, bytes: u64) {
        self.change_importer(|importer| importer.limit = bytes);
    }

    fn state_keys(&self) -> usize {
        self.bench.session.state().iter().filter(|(key, _)| !key.starts_with(Watched::PREFIX)).count()
    }

    fn errors(&self) -> String {
        self.bench.session.context().monitor.snapshot().errors.into_iter().map(|error| error.message).collect()
    }
}

fn gzip(content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packer.write_all(content.as_ref()).unwrap();
    packer.finish().unwrap()
}

fn numbered(range: std::ops::Range<usize>) -> Vec<String> {
    range.map(|number| format!("line {number}")).collect()
}

fn lines(range: std::ops::Range<usize>) -> String {
    numbered(range).join("\n") + "\n"
}

#[tokio::test]
async fn a_second_run_reads_only_what_is_new_and_records_name_their_file() {
    let mut site = Site::job("a.log");
    site.write("a.log", lines(0..30_000));
    assert_eq!(site.texts().await, numbered(0..30_000));
    site.append("a.log", "new\n");
    let all = site.run().await;
    assert_eq!(all.texts("success"), ["new"]);
    let attributes = &all.on("success")[0].attributes;
    assert_eq!(attributes.get("file").unwrap().as_str(), Some("a.log"));
    assert_eq!(attributes.get("path").unwrap().as_str(), site.path("a.log").to_str());
}

#[tokio::test]
async fn a_stop_after_any_batch_neither_repeats_nor_skips_a_line() {
    for content in [lines(0..9_000).into_bytes(), gzip(lines(0..9_000))] {
        let (mut site, mut read) = (Site::job("a"), Vec::new());
        site.write("a", content);
        loop {
            let (batch, progress) = site.batch().await;
            read.extend(batch.texts("success"));
            site.stop().await;
            if progress == Progress::End {
                break;
            }
        }
        assert_eq!(read, numbered(0..9_000));
    }
}

#[tokio::test]
async fn globs_reach_any_depth_and_skip_what_is_excluded_hidden_or_no_file() {
    let mut site = Site::new("{paths: ['@/**/*.log'], exclude: ['debug*', '@/old', '**/tmp/*'], follow: false}");
    for name in ["a.log", "x/y/b.log", "x/debug.log", "old/c.log", "x/tmp/d.log", ".e.log", ".git/f.log", "g.txt"] {
        site.write(name, name);
    }
    fs::create_dir(site.path("folder.log")).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, site.path("pipe.log"), 0o600.into()).unwrap();
    for (target, link) in [(".", "loop"), ("a.log", "again.log"), ("nowhere", "broken.log"), ("g.txt", "link.log")] {
        std::os::unix::fs::symlink(site.path(target), site.path(link)).unwrap();
    }
    let mut texts = site.texts().await;
    texts.sort();
    assert_eq!(texts, ["a.log", "g.txt", "x/y/b.log"]);
}

#[tokio::test]
async fn a_job_says_what_it_could_not_read_and_reads_the_rest() {
    let mut site = Site::new("{paths: ['@/folder', '@/pipe', '@/*.xz', '@/*.gz', '@/*.none', '@/ok'], follow: false}");
    site.write("folder/a", "a");
    rustix::fs::mkfifoat(rustix::fs::CWD, site.path("pipe"), 0o600.into()).unwrap();
    site.write("a.xz", b"\xfd7zXZ\0\n\n");
    site.write("b.gz", &gzip("cut short")[..14]);
    site.write("ok", "ok\n");
    let all = site.run().await;
    assert_eq!(all.texts("success"), ["ok"]);
    let reasons = all.reasons();
    assert_eq!(reasons.len(), 4, "{reasons:?}");
    for cause in ["it is a folder", "it is a pipe", "packed with xz", "gzip data is damaged"] {
        assert!(reasons.iter().any(|reason| reason.contains(cause)), "{cause} in {reasons:?}");
    }
    assert!(site.errors().contains("no file matches"));
}

#[tokio::test]
async fn files_are_found_in_folders_that_appear_later_and_under_names_that_are_not_utf8() {
    use std::os::unix::ffi::OsStrExt;
    let mut site = Site::following("in/*/*.log");
    site.running = Some(site.bench.open().unwrap());
    site.write("in/x/a.log", "a\n");
    assert_eq!(site.next(1).await, ["a"]);
    fs::write(site.path("in/x").join(std::ffi::OsStr::from_bytes(b"caf\xe9.log")), "b\n").unwrap();
    assert_eq!(site.next(1).await, ["b"]);
    site.stop().await;
    site.append("in/x/a.log", "c\n");
    assert_eq!(site.next(1).await, ["c"]);
}

#[tokio::test]
async fn start_at_the_end_skips_only_what_was_there_at_the_first_start() {
    let mut site = Site::new("{paths: ['@/*'], start: end}");
    site.write("a.log", lines(0..500) + "half");
    site.write("old.gz", gzip("old\n"));
    site.batch().await;
    site.rename("old.gz", "older.gz");
    site.append("a.log", " and half\n");
    assert_eq!(site.next(1).await, ["half and half"]);
    site.stop().await;
    site.write("b.log", "while stopped\n");
    assert_eq!(site.next(1).await, ["while stopped"]);
}

#[tokio::test]
async fn ten_thousand_files_are_read_with_few_descriptors_and_forgotten_when_they_vanish() {
    let mut site = Site::following("*.log");
    (0..10_000).for_each(|number| site.write(&format!("f{number}.log"), "same\n"));
    assert_eq!(site.next(10_000).await.len(), 10_000);
    let targets = fs::read_dir("/proc/self/fd").unwrap().filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
    assert!(targets.filter(|target| target.starts_with(site.folder.path())).count() <= 65);
    (1..10_000).for_each(|number| site.remove(&format!("f{number}.log")));
    assert!(site.read_until(|site, _| site.state_keys() == 1).await.records.is_empty());
    assert_eq!(site.errors(), "");
}

#[test]
fn mistakes_in_the_settings_are_named() {
    for (yaml, expected) in [
        ("{paths: []}", "no file to read"),
        ("{paths: ['logs/']}", "write logs/*"),
        ("{paths: ['a/**b']}", "no glob"),
        ("{paths: [a], delete: true}", "add `format: whole`"),
        ("{paths: [a], delimiter: ';'}", "add `format: csv`"),
        ("{paths: [in/a], format: whole, move_to: in}", "read from this folder"),
        ("{paths: [a], encoding: klingon}", "no known encoding"),
        ("{paths: [a], multiline: {begins: '('}}", "not a regular expression"),
        ("{paths: [a], multiline: {timeout: 1s}}", "either `begins` or `continues`"),
    ] {
        let findings = check::<FileInSettings>(yaml).1.to_string();
        assert!(findings.contains(expected), "{yaml}: {findings}");
    }
}

#[test]
fn stored_state_keeps_its_bytes() {
    let (identity, stamp) = (Identity { device: 1, inode: 2, born: 3 }, Stamp { size: 4, modified: (5, 6) });
    let layout = crate::formats::csv::Layout::learn(b"x;y\n1;2\n", true, &Default::default()).unwrap();
    let tailed = Tailed {
        origin: "/a".into(),
        location: "/b".into(),
        identity,
        stamp,
        position: Position { offset: 7, head: 8, tail: 9 },
        is_drained: true,
        awaits_writer: false,
        is_in_overlong: true,
        layout: layout.map(|(layout, _)| layout),
    };
    assert_eq!(
        tailed.encode(),
        &b"\x01\x02/a\x02/b\x01\x02\x03\x04\x0a\x0c\x07\x08\x09\x01\0\x01\x01;\x02\x01x\x01y"[..]
    );
    let taken = Taken { path: "/a".into(), identity, stamp, fate: Fate::TooLarge(7) };
    assert_eq!(taken.encode(), &b"\x01\x02/a\x01\x02\x03\x04\x0a\x0c\x02\x07"[..]);
    assert_eq!(hash(b""), 0x2d06_8005_38d3_94c2);
}
