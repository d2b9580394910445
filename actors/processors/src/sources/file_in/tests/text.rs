use std::os::unix::fs::FileExt;

use weirgate_core::record::PARTIAL;

use super::*;

fn utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(to_bytes).collect()
}

async fn read_once(settings: &str, content: impl AsRef<[u8]>) -> Emitted {
    let mut site = Site::new(&format!("{{paths: ['@/a'], follow: false, {settings}}}"));
    site.write("a", content);
    site.run().await
}

#[tokio::test]
async fn a_file_gives_the_same_lines_however_it_was_saved() {
    let saved: [Vec<u8>; 7] = [
        "a\nœĊ\n".into(),
        "a\r\n \t\r\nœĊ".into(),
        "\u{feff}a\r\n\r\n\nœĊ\r\n\r\n".into(),
        utf16("\u{feff}a\r\nœĊ\r\n", u16::to_le_bytes),
        utf16("\u{feff}a\nœĊ", u16::to_be_bytes),
        gzip(utf16("\u{feff}a\r\nœĊ", u16::to_le_bytes)),
        [gzip("a\n"), gzip("œĊ")].concat(),
    ];
    for content in saved {
        assert_eq!(read_once("", &content).await.texts("success"), ["a", "œĊ"], "{content:x?}");
    }
    assert_eq!(read_once("encoding: latin1", b"21 \xb0C\n").await.texts("success"), ["21 °C"]);
    assert!(read_once("format: csv", b"t,unit\n21,\xb0C\n").await.reasons()[0].ends_with("or set `encoding`"));
}

#[tokio::test]
async fn utf16_resumes_in_the_middle_of_a_file() {
    let mut site = Site::job("a");
    site.write("a", b"\xff\xfea\0\r\0\n\0");
    assert_eq!(site.texts().await, ["a"]);
    site.append("a", utf16(&lines(0..30_000), u16::to_le_bytes));
    assert_eq!(site.texts().await, numbered(0..30_000));
}

#[tokio::test]
async fn a_hole_or_a_run_of_nuls_is_stepped_over() {
    let mut site = Site::job("a");
    File::create(site.path("a")).unwrap().write_all_at(b"ok\n", 100_000_000).unwrap();
    assert_eq!(site.texts().await, ["ok"]);
    site.append("a", [&b"torn"[..], &[0; 500_000], b"next\none\0nul\n", &[0; 100]].concat());
    assert_eq!(site.texts().await, ["torn", "next", "one\0nul"]);
    assert_eq!(site.texts().await, [""; 0]);
}

#[tokio::test]
async fn an_overlong_line_is_a_whole_dead_letter_and_reading_goes_on() {
    for length in [1_100_000, 10_000_000] {
        let content = format!("a\n{}\nb\n", "x".repeat(length));
        for content in [gzip(&content), content.into_bytes()] {
            let all = read_once("", content).await;
            assert_eq!(all.texts("success"), ["a", "b"]);
            assert!(all.texts("failure") == ["x".repeat(length)]);
            assert!(all.reasons()[0].contains("at byte 2: the record is over the limit of 1 MiB"));
        }
    }
}

#[tokio::test]
async fn a_line_too_large_for_any_queue_leaves_a_partial_dead_letter() {
    let mut site = Site::job("a");
    site.limit_records_to(100_000);
    site.write("a", format!("{}\nb\n", "x".repeat(1_000_000)));
    let all = site.run().await;
    assert_eq!(all.texts("success"), ["b"]);
    assert_eq!(all.on("failure")[0].attributes.get(PARTIAL), Some(&true.into()));
}

#[tokio::test]
async fn a_last_line_waits_for_its_end_while_the_writer_has_the_file_open() {
    let mut site = Site::following("*.log");
    site.write("a.log", "start\n");
    site.next(1).await;
    let mut writer = site.writer("a.log");
    writer.write_all(b"half").unwrap();
    for name in ["b.log", "c.log"] {
        // This later line has no end either, and passes its quiet time only after the first has.
        site.write(name, "closed");
        assert_eq!(site.next(1).await, ["closed"]);
        site.stop().await;
    }
    writer.write_all(b" and half\n").unwrap();
    assert_eq!(site.next(1).await, ["half and half"]);
}

#[tokio::test]
async fn lines_join_into_records_across_windows_and_restarts() {
    let record = |number| format!("2027 error {number}\n  at one\n\n  at two");
    let content: String = (0..10_000).map(|number| record(number) + "\n\n").collect();
    for rule in [r"begins: '^\d{4} '", r"continues: '^\s'"] {
        let mut site = Site::new(&format!("{{paths: ['@/a'], multiline: {{{rule}, timeout: 50ms}}}}"));
        site.write("a", &content);
        let mut texts = site.next(1).await;
        site.stop().await;
        texts.extend(site.next(10_000 - texts.len()).await);
        assert!(texts == (0..10_000).map(record).collect::<Vec<_>>(), "{rule}");
    }
}

#[tokio::test]
async fn every_part_of_an_overlong_multi_line_record_fails() {
    let all = read_once("max_line: 12, multiline: {begins: '^#'}", "#1\n#2\naaaa\nbbbb\ncccc\n#3\ndd\n").await;
    assert_eq!(all.texts("success"), ["#1", "#3\ndd"]);
    assert_eq!(all.texts("failure"), ["#2\naaaa\nbbbb", "cccc"]);
}

#[tokio::test]
async fn each_generation_of_a_csv_file_has_its_own_header() {
    let mut site = Site::new("{paths: ['@/a'], format: csv, follow: false}");
    site.write("a", "x,y\n1,2\n");
    assert_eq!(site.texts().await, [r#"{"x":1,"y":2}"#]);
    site.append("a", "3,4\n");
    assert_eq!(site.texts().await, [r#"{"x":3,"y":4}"#]);
    site.write("a", "y,x\n6,5\n");
    assert_eq!(site.texts().await, [r#"{"y":6,"x":5}"#]);
}

#[tokio::test]
async fn a_csv_file_gives_the_same_rows_however_it_was_saved() {
    let saved: [Vec<u8>; 6] = [
        "id,note,t\n1,\"a\nb\",2.5\n2,é,3\n".into(),
        "\u{feff}id;note;t\r\n1;\"a\nb\";2,5\r\n;;\r\n2;é;3".into(),
        "Export of today\n\nid,note,t\n1,\"a\nb\",2.5\n\n2,é,3\n\x1a".into(),
        "id,note,t\r1,\"a\nb\",2.5\r2,é,3\r".into(),
        "id,note,t\n1,\"a\nb\",2.5\n\0\0\0\0\0\x002,é,3\n\0\0\0\0\0".into(),
        utf16("\u{feff}id\tnote\tt\r\n1\t\"a\nb\"\t2.5\r\n2\té\t3\r\n", u16::to_le_bytes),
    ];
    for content in saved {
        let all = read_once("format: csv", &content).await;
        assert_eq!(all.reasons(), [""; 0]);
        assert_eq!(all.texts("success"), [r#"{"id":1,"note":"a\nb","t":2.5}"#, r#"{"id":2,"note":"é","t":3}"#]);
    }
}

#[tokio::test]
async fn a_bad_csv_row_fails_alone() {
    for rows in [3, 300_000] {
        let content = format!("x,y\n1,2\n3,4,5\n6,\"open\n{}", "7777,8888\n".repeat(rows));
        let all = read_once("format: csv", content).await;
        assert_eq!(all.texts("failure"), ["3,4,5", "6,\"open"]);
        assert!(all.reasons()[0].contains("at byte 8") && all.reasons()[1].contains("quote"), "{:?}", all.reasons());
        assert_eq!(all.on("success").len(), rows + 1);
    }
}

#[tokio::test]
async fn a_csv_file_followed_from_its_end_still_has_its_header_and_waits_for_a_closing_quote() {
    let mut site = Site::new("{paths: ['@/a'], format: csv, start: end}");
    site.write("a", "x,y\n1,2\n");
    site.batch().await;
    let mut writer = site.writer("a");
    writer.write_all(b"3,4\n5,\"a\n").unwrap();
    assert_eq!(site.next(1).await, [r#"{"x":3,"y":4}"#]);
    writer.write_all(b"b\"\n").unwrap();
    assert_eq!(site.next(1).await, [r#"{"x":5,"y":"a\nb"}"#]);
}
