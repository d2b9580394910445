use super::*;

#[tokio::test]
async fn a_new_file_that_reuses_a_name_or_an_inode_is_read_from_its_beginning() {
    let mut site = Site::job("a.log");
    site.write("a.log", lines(0..10));
    site.run().await;
    site.remove("a.log");
    site.write("a.log", lines(100..200));
    assert_eq!(site.texts().await, numbered(100..200));
    assert_eq!(site.state_keys(), 1);
}

#[tokio::test]
async fn a_file_renamed_behind_a_stalled_reader_is_finished_first() {
    let mut site = Site::following("a.log");
    site.write("a.log", lines(0..1));
    site.next(1).await;
    site.append("a.log", lines(1..100_000));
    site.rename("a.log", "a.log.1");
    site.write("a.log", lines(100_000..100_010));
    assert_eq!(site.next(100_009).await, numbered(1..100_010));
    site.append("a.log.1", "from a writer that has not reopened\n");
    let late = site.read_until(|_, all| !all.records.is_empty()).await;
    assert_eq!(late.on("success")[0].attributes.get("file").unwrap().as_str(), Some("a.log"));
}

#[tokio::test]
async fn rotations_while_stopped_lose_and_repeat_nothing() {
    for (glob, packs) in [("a.log", false), ("a.log", true), ("a.log*", false), ("a.log*", true)] {
        let mut site = Site::job(glob);
        site.write("a.log", lines(0..500));
        site.backdate("a.log", 40);
        site.run().await;
        site.append("a.log", lines(500..100_000));
        site.backdate("a.log", 30);
        site.rename("a.log", "a.log.2");
        site.write("a.log.1", lines(100_000..100_010));
        site.backdate("a.log.1", 20);
        site.write("a.log", lines(100_010..100_020));
        if packs {
            site.compress("a.log.2");
        }
        assert!(site.texts().await == numbered(500..100_020), "{glob} {packs}");
        site.rename("a.log.1", "a.log.3");
        site.compress("a.log.3");
        assert_eq!(site.texts().await, [""; 0], "{glob} {packs}");
    }
}

#[tokio::test]
async fn a_log_that_is_both_created_and_rotated_while_stopped_is_read_in_full() {
    let mut site = Site::job("*.log");
    site.write("a.log.3", "from before the first start\n");
    site.backdate("a.log.3", 60);
    assert_eq!(site.texts().await, [""; 0]);
    site.write("a.log.1", "one\n");
    site.compress("a.log.1");
    site.write("a.log", "two\n");
    assert_eq!(site.texts().await, ["one", "two"]);
    assert_eq!(site.texts().await, [""; 0]);
}

#[tokio::test]
async fn files_rotated_before_the_first_start_are_read_only_if_selected() {
    let mut site = Site::job("a.log");
    site.write("a.log.1", "old\n");
    site.backdate("a.log.1", 60);
    site.write("a.log", "one\n");
    site.run().await;
    site.rename("a.log.1", "a.log.2");
    site.rename("a.log", "a.log.1");
    site.write("a.log", "two\n");
    assert_eq!(site.texts().await, ["two"]);
}

#[tokio::test]
async fn a_rotated_file_is_not_read_again_while_or_after_it_is_packed() {
    let mut site = Site::following("a.log*");
    site.write("a.log", lines(0..5_000));
    site.next(5_000).await;
    site.rename("a.log", "a.log.1");
    let packed = gzip(lines(0..5_000));
    for (part, mark) in packed.chunks(packed.len() / 2 + 1).zip(["half packed", "packed"]) {
        site.append("a.log.1.gz", part);
        site.append("a.log", format!("{mark}\n"));
        assert_eq!(site.next(1).await, [mark]);
    }
    site.remove("a.log.1");
    site.write("a.log.other", "last\n");
    assert_eq!(site.next(1).await, ["last"]);
    assert_eq!(site.state_keys(), 3);
}

#[tokio::test]
async fn a_file_truncated_and_refilled_between_two_looks_is_read_once_from_its_beginning() {
    let banner = "banner ".repeat(200) + "\n";
    let mut site = Site::job("a.log");
    site.write("a.log", banner.clone() + &lines(0..10));
    site.run().await;
    site.write("a.log", banner + &lines(10..110));
    assert_eq!(site.texts().await[1..], numbered(10..110));

    let mut site = Site::following("a.log");
    site.write("a.log", lines(0..10));
    site.next(10).await;
    site.write("a.log", lines(10..110));
    assert_eq!(site.next(100).await, numbered(10..110));
    site.append("a.log", "end\n");
    assert_eq!(site.next(1).await, ["end"]);
}

#[tokio::test]
async fn after_copy_and_truncate_the_unread_lines_come_from_the_copy() {
    for glob in ["a.log", "a.log*"] {
        let mut site = Site::job(glob);
        site.write("a.log", lines(0..300));
        site.run().await;
        site.write("a.log.1", lines(0..400));
        site.write("a.log", lines(400..410));
        assert_eq!(site.texts().await, numbered(300..410), "{glob}");
    }
}

#[tokio::test]
async fn a_copy_that_lacks_the_last_lines_is_not_read_again() {
    let mut site = Site::job("a.log*");
    site.write("a.log", lines(0..300));
    site.run().await;
    site.write("a.log.1", lines(0..300));
    site.append("a.log", lines(300..310));
    assert_eq!(site.texts().await, numbered(300..310));
    site.write("a.log", "new\n");
    assert_eq!(site.texts().await, ["new"]);
    assert_eq!(site.texts().await, [""; 0]);
}

#[tokio::test]
async fn files_with_the_same_content_are_each_read() {
    let mut site = Site::job("*.log");
    site.write("unit-1.log", "ok\n");
    site.run().await;
    site.remove("unit-1.log");
    site.write("unit-2.log", "ok\n");
    site.write("unit-3.log", "ok\n");
    assert_eq!(site.texts().await, ["ok", "ok"]);
}

#[tokio::test]
async fn a_file_saved_anew_with_more_lines_gives_only_those() {
    let mut site = Site::job("a.log");
    site.write("a.log", lines(0..10));
    site.run().await;
    site.write("draft", lines(0..12));
    site.rename("draft", "a.log");
    assert_eq!(site.texts().await, numbered(10..12));
}

#[tokio::test]
async fn a_deleted_file_is_read_to_its_end_and_then_forgotten() {
    let mut site = Site::following("a.log");
    let mut writer = site.writer("a.log");
    writer.write_all(b"first\n").unwrap();
    site.next(1).await;
    writer.write_all((lines(0..50_000) + "unfinished").as_bytes()).unwrap();
    site.remove("a.log");
    let texts = site.read_until(|site, _| site.state_keys() == 0).await.texts("success");
    assert_eq!((texts.len(), texts[50_000].as_str(), site.errors()), (50_001, "unfinished", String::new()));
}

#[tokio::test]
async fn bytes_that_vanish_unread_are_reported() {
    let mut site = Site::job("a.log");
    site.write("a.log", lines(0..50_000));
    site.batch().await;
    site.stop().await;
    site.remove("a.log");
    site.run().await;
    let abandoned = site.bench.session.context().monitor.snapshot().counters["abandoned_bytes"];
    assert_eq!(abandoned, lines(2048..50_000).len() as u64);
    assert!(site.errors().contains("a.log was deleted or overwritten"));
}

#[tokio::test]
async fn a_link_that_is_pointed_at_a_new_file_is_followed() {
    let mut site = Site::following("current");
    for name in ["store/one", "store/two"] {
        site.write(name, "first\n");
        std::os::unix::fs::symlink(site.path(name), site.path("next")).unwrap();
        site.append(name, format!("{name}\n"));
        site.rename("next", "current");
        assert_eq!(site.next(2).await, ["first", name]);
        site.append(name, "more\n");
        assert_eq!(site.next(1).await, ["more"]);
    }
}

#[tokio::test]
async fn a_file_that_was_empty_when_last_seen_may_have_been_filled_and_rotated_since() {
    for glob in ["a.log", "a.log*"] {
        let mut site = Site::job(glob);
        site.write("a.log", "");
        site.backdate("a.log", 20);
        site.run().await;
        site.write("a.log.1", "copied\n");
        site.backdate("a.log.1", 10);
        site.write("a.log", "live\n");
        assert_eq!(site.texts().await, ["copied", "live"], "{glob}");
    }
}

#[tokio::test]
async fn a_generation_that_came_and_went_after_the_name_was_seen_empty_is_read() {
    let mut site = Site::job("a.log");
    site.write("a.log", "one\n");
    site.backdate("a.log", 20);
    site.run().await;
    site.rename("a.log", "a.log.2");
    site.run().await;
    site.write("a.log.1", "two\n");
    site.write("a.log", "three\n");
    assert_eq!(site.texts().await, ["two", "three"]);
}

#[tokio::test]
async fn a_file_that_is_filled_copied_and_truncated_before_its_first_turn_is_not_reported_as_lost() {
    let mut site = Site::job("*.log");
    site.write("long.log", lines(0..50_000));
    site.backdate("long.log", 30);
    site.write("a.log", "");
    site.backdate("a.log", 20);
    site.batch().await;
    site.stop().await;
    site.write("a.log.1", "copied\n");
    site.backdate("a.log.1", 10);
    site.write("a.log", "live\n");
    assert!(site.texts().await.ends_with(&["copied".into(), "live".into()]));
    assert_eq!(site.errors(), "");
}
