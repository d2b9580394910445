"""Many processors, many files, and a slow disk."""

import shutil
from collections.abc import Iterator

from inputs import KEYS, SMALL, chain, piped, reading, readings
from rig import Baseline, Group, Rig, Row, seconds_of
from transforms import PARSE, WRITE

# Each fsync takes as long as a memory card's. The agent stays our child, so its figures can be read.
SLOW_DISK = [
    "strace",
    "-Df",
    "--seccomp-bpf",
    "-o/dev/null",
    "-e",
    "trace=/sync$",
    "-e",
    "inject=/sync$:delay_exit=10ms",
]


def processors(rig: Rig, times: int) -> Iterator[Row]:
    count, path = 20 * times, readings(rig, SMALL, 20_000)
    routes = ", ".join(f"r{at}: device == 'd{at:03}'" for at in range(count))
    sinks = [f"out{at}: {{type: file_out, from: s2.r{at}, path: out{at}}}" for at in range(count)]
    copies = [f"out{at}: {{type: file_out, from: s0, path: out{at}}}" for at in range(count)]
    flows = {
        "processors/chain": chain(path, [PARSE, *["set, fields: {temp: temp + 1}"] * count, WRITE]),
        "processors/routes": [*chain(path, [PARSE, f"route, drop_unmatched: true, routes: {{{routes}}}"]), *sinks],
        "processors/fan-out": [reading(path), *copies],
    }
    for name in filter(rig.wants, flows):
        one = rig.job(chain(path, [PARSE, WRITE])).seconds
        yield Row(name, count, rig.job(flows[name]), Baseline("a tenth of a flow for each", one * count / 10))


def files(rig: Rig, times: int) -> Iterator[Row]:
    count, folder = 1000 * times, rig.folder()
    sources = {
        "files/lines": "follow: false",
        "files/whole": "follow: false, format: whole, complete_after: 0s",
        "files/csv": "follow: false, format: csv",
    }
    if any(map(rig.wants, sources)):
        for at in range(count):
            (folder / f"{at}.log").write_text("device,temp\n" + "".join(f"d{at},{line}\n" for line in range(10)))
    for name in filter(rig.wants, sources):
        cat = Baseline("cat", rig.start("sh", "-c", "cat *.log", folder=folder).until_ended().seconds)
        source = f"s0: {{type: file_in, paths: ['{folder}/*.log'], {sources[name]}}}"
        yield Row(name, count, rig.job([source, "out: {type: stdout, from: s0}"]), cat)
    sinks = {"files/append": "'out/{{ device }}'", "files/each": "'out/{{ attr.id }}', format: whole"}
    for name in filter(rig.wants, sinks):
        path, pieces = readings(rig, KEYS, count * (2 if name == "files/append" else 1)), rig.folder()
        split = rig.start("sh", "-c", f'split -a5 -n l/{count} "$0" && sync x*', path, folder=pieces)
        baseline = Baseline("split and sync", split.until_ended().seconds)
        yield Row(name, count, rig.job(chain(path, [PARSE, f"file_out, path: {sinks[name]}"])), baseline)


def slow_disk(rig: Rig, times: int) -> Iterator[Row]:
    path = readings(rig, SMALL, count := SMALL.count * times)
    flows = {
        "slow-disk/copy": [WRITE],
        "slow-disk/window": [PARSE, "window, key: device, time: ts, size: 1m, fields: {t: mean(temp)}", WRITE],
    }
    for name in filter(rig.wants, flows):
        fast = Baseline("no delay", rig.job(chain(path, flows[name])).seconds)
        yield Row(name, count, rig.job(chain(path, flows[name]), SLOW_DISK), fast)


def one_large_file(rig: Rig, times: int) -> Iterator[Row]:
    path = readings(rig, SMALL, count := SMALL.count * times)
    whole = f"s0: {{type: file_in, paths: ['{path}'], follow: false, format: whole, complete_after: 0s}}"
    if rig.wants("split/file"):
        cost = rig.job([whole, "s1: {type: split, from: s0}", "out: {type: stdout, from: s1}"])
        yield Row("split/file", count, cost, piped(rig, path))
    if rig.wants("copy/file"):
        cost = rig.job([whole, "out: {type: file_out, from: s0, path: copy, format: whole}"])
        yield Row("copy/file", count, cost, Baseline("cp", seconds_of(lambda: shutil.copy(path, rig.folder()))))


GROUPS: list[Group] = [processors, files, slow_disk, one_large_file]
