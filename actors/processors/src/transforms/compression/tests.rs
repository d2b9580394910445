use weirgate_core::testing::{Bench, check, parsed, record};

use super::*;

fn packed(format: &str, input: Vec<Record>) -> Vec<Record> {
    let emitted = Bench::new(&format!("format: {format}")).process::<Compress>(input).unwrap();
    emitted.on("success").into_iter().cloned().collect()
}

#[test]
fn each_format_is_recognised_and_a_cut_one_fails_without_harming_the_next() {
    for format in ["gzip", "zstd", "zlib"] {
        let mut input = packed(format, vec![record("x".repeat(500)), parsed(r#"{"a":1}"#), record("")]);
        let whole = input[0].content.to_bytes(0).unwrap();
        input.insert(0, record(whole.slice(..whole.len() - 5)));
        let emitted = Bench::new("{}").process::<Decompress>(input).unwrap();
        assert_eq!(emitted.texts("success"), ["x".repeat(500).as_str(), r#"{"a":1}"#, ""], "{format}");
        assert!(emitted.reasons()[0].starts_with("cannot decompress it"), "{format}");
    }
}

#[test]
fn what_grows_too_large_or_is_not_compressed_fails() {
    let input = [packed("gzip", vec![record(vec![0; 2000])]).remove(0), record("plain")];
    let reasons = Bench::new("max_size: 1 KiB").process::<Decompress>(input).unwrap().reasons();
    assert_eq!(
        reasons,
        ["it unpacks to over 1 KiB; see `max_size`", "cannot decompress it: it is not gzip, zstd or zlib"]
    );
    assert!(check::<CompressSettings>("level: 10").1.to_string().contains("1 to 9"));
}

#[test]
fn a_batch_that_grows_a_thousandfold_is_unpacked_bit_by_bit_and_in_order() {
    let input = packed("zstd", (0..20).map(|at| record(vec![at; 1 << 20])).collect());
    let mut bench = Bench::<DecompressSettings>::new("{}");
    bench.session.begin(input);
    Decompress::open(bench.settings.clone(), &bench.session).unwrap().process(&mut bench.session).unwrap();
    let (mut output, mut firsts) = (bench.session.commit().unwrap().output, Vec::new());
    while firsts.len() < 20 {
        let records = output.next_chunk(bench.session.context()).lanes.remove(0).records;
        assert!(records.len() <= 6);
        firsts.extend(records.iter().map(|record| record.content.to_bytes(0).unwrap()[0]));
    }
    assert!(firsts.into_iter().eq(0..20));
}
