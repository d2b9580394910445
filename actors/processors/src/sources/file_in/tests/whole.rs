use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use weirgate_core::Content;
use weirgate_core::content::ContentStore;

use super::*;

fn site(settings: &str) -> Site {
    Site::new(&format!("{{paths: ['@/in/**'], format: whole, complete_after: 20ms, {settings}}}"))
}

#[tokio::test]
async fn a_file_is_read_once_byte_for_byte_and_again_when_it_changes() {
    let mut site = site("follow: false");
    site.write("in/a", "\u{feff}one\r\ntwo\n");
    site.write("in/empty", "");
    assert_eq!(site.texts().await, ["\u{feff}one\r\ntwo\n", ""]);
    site.rename("in/a", "in/b");
    assert_eq!(site.texts().await, [""; 0]);
    site.write("in/b", "changed");
    site.remove("in/empty");
    assert_eq!(site.texts().await, ["changed"]);
    assert_eq!(site.state_keys(), 1);
}

#[tokio::test]
async fn a_file_that_its_writer_still_has_open_is_not_complete() {
    let mut site = site("");
    site.write("in/first", "first");
    site.next(1).await;
    let mut writer = site.writer("in/slow");
    site.write("in/soon", "before its first byte");
    assert_eq!(site.next(1).await, ["before its first byte"]);
    writer.write_all(b"half").unwrap();
    site.write("in/tardy", "quick");
    assert_eq!(site.next(1).await, ["quick"]);
    writer.write_all(b" and half").unwrap();
    drop(writer);
    assert_eq!(site.next(1).await, ["half and half"]);
}

#[tokio::test]
async fn a_crash_between_commit_and_delete_neither_rereads_nor_strands_the_file() {
    let mut site = site("follow: false, delete: true");
    site.write("in/a", "a");
    assert_eq!(site.batch().await.0.texts("success"), ["a"]);
    site.stop().await;
    assert!(site.path("in/a").exists(), "its batch was never said to be durable");
    assert_eq!(site.texts().await, [""; 0]);
    assert_eq!((site.path("in/a").exists(), site.state_keys()), (false, 0));
}

#[tokio::test]
async fn a_file_replaced_before_the_commit_is_not_deleted_unread() {
    let mut site = site("delete: true");
    site.write("in/a", "old");
    let (mut batch, _) = site.batch().await;
    site.write("in/a", "newer");
    batch.make_durable();
    assert_eq!(site.next(1).await, ["newer"]);
    site.stop().await;
    assert!(!site.path("in/a").exists());
}

#[tokio::test]
async fn moved_files_replace_nothing_and_are_not_read_again() {
    let elsewhere = TempDir::new_in("/dev/shm").unwrap();
    for folder in ["@/in/done", elsewhere.path().to_str().unwrap()] {
        let mut site = site(&format!("follow: false, move_to: '{folder}'"));
        for content in ["one", "two"] {
            site.write("in/a.csv", content);
            assert_eq!(site.texts().await, [content]);
        }
        let moved = |name| fs::read_to_string(site.path(folder.trim_start_matches("@/")).join(name)).unwrap();
        assert_eq!([moved("a.csv"), moved("a.csv.1")], ["one", "two"]);
        assert!(!site.path("in/a.csv").exists());
    }
}

#[tokio::test]
async fn a_file_that_can_never_fit_stays_with_one_dead_letter_until_the_limit_is_raised() {
    let mut site = site("follow: false, delete: true");
    site.limit_records_to(1000);
    site.write("in/big", [b'x'; 2000]);
    assert!(site.run().await.reasons()[0].contains("is left where it is: the content is 2.0 KiB, over the limit"));
    assert_eq!(site.texts().await, [""; 0]);
    site.limit_records_to(5000);
    assert_eq!(site.texts().await, ["x".repeat(2000)]);
}

#[tokio::test]
async fn a_full_store_is_waited_out() {
    struct FullOnce(AtomicBool);

    impl ContentStore for FullOnce {
        fn import(&self, reader: &mut dyn Read, _: u64) -> io::Result<Content> {
            match self.0.swap(false, Ordering::Relaxed) {
                true => Err(io::ErrorKind::StorageFull.into()),
                false => io::read_to_string(reader).map(Content::from),
            }
        }
    }
    let mut site = site("follow: false");
    site.change_importer(|importer| importer.store = Arc::new(FullOnce(true.into())));
    site.write("in/a", "a");
    site.write("in/b", "b");
    assert_eq!(site.texts().await, ["a", "b"]);
}
