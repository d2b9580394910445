"""Each transform on each shape of record, between `parse` and a file. The baseline is that flow without it."""

import subprocess
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

from inputs import DEEP, KEYS, LARGE, SHAPES, SMALL, Shape, chain, readings
from rig import Baseline, Group, Rig, Row

EXAMPLES = Path(__file__).resolve().parents[3] / "examples"
PARSE, WRITE = "parse, format: json", "file_out, path: out"
BY_DEVICE = "key: device, max_keys: 100000"
SUMS = f"{BY_DEVICE}, time: ts, fields: {{n: count(), t: mean(temp), h: max(humidity)}}"
COLUMNS = "columns: [device, ts, temp]"
STEPS = {
    "filter": ["filter, when: temp > 20"],
    "set": ["set, fields: {fahrenheit: temp * 1.8 + 32}, remove: ts"],
    "set-helpers": ["set, fields: {at: ts | to_time, check: device | crc32, loud: device | upper}"],
    "set-template": ["set, content: '{{ device }} is at {{ temp | round(0) }}'"],
    "route": ["route, drop_unmatched: true, routes: {success: temp > 20}"],
    "split": ["set, fields: {parts: '[temp, humidity]'}", "split, field: parts"],
    "dedupe": ["dedupe, key: '[device, ts]'"],
    "window": [f"window, size: 1m, {SUMS}"],
    "window-sliding": [f"window, size: 10m, every: 1m, {SUMS}"],
    "deadband": [f"deadband, {BY_DEVICE}, fields: {{temp: 5}}, heartbeat: 1h"],
    "latest": [f"latest, {BY_DEVICE}, name: humidity % 4, value: temp"],
    "alarm": [f"alarm, {BY_DEVICE}, when: temp > 29, clear: temp < 11, silence: 1h"],
    "throttle": ["throttle, records: 100000000"],
    "sample": [f"sample, {BY_DEVICE}, one_in: 10"],
    "merge": ["merge, count: 500"],
    "merge-by-key": ["merge, key: device, count: 500"],
    "lookup": ["lookup, table: ../rooms.csv, key: device"],
    "cbor": ["encode, format: cbor", "parse, format: cbor"],
    "msgpack": ["encode, format: msgpack", "parse, format: msgpack"],
    "csv": [f"encode, format: csv, {COLUMNS}", f"parse, format: csv, {COLUMNS}"],
    "influx": ["encode, format: influx, measurement: air, tags: device, time: ts", "parse, format: influx"],
    "key-value": ["set, content: 'device={{ device }} temp={{ temp }}'", "parse, format: key_value"],
    "regex": ["set, content: '{{ device }} {{ temp }}'", r"parse, format: regex, pattern: '(?<a>\w+) (?<b>\S+)'"],
    "gzip-merged": ["merge", "compress", "decompress"],
    "zstd-merged": ["merge", "compress, format: zstd", "decompress"],
    "gzip": ["compress", "decompress"],
    "zstd": ["compress, format: zstd", "decompress"],
    "wasm": ["set, content: '{{ device[-3:] }}'", "wasm, module: ../decode.wasm"],
    "exec": [f"exec, program: '{EXAMPLES}/exec/dew_point.py'"],
}


def fits(name: str, steps: list[str], shape: Shape) -> bool:
    if name == "influx" and shape is DEEP:
        return False
    return shape is not KEYS or any("key:" in step for step in steps)


@cache
def prepare(root: Path) -> None:
    (root / "rooms.csv").write_text("device,room\n" + "".join(f"d{at:03},hall {at}\n" for at in range(100_000)))
    flags = ["--target=wasm32", "-O2", "-nostdlib", "-Wl,--no-entry"]
    subprocess.run(["clang", *flags, "-o", root / "decode.wasm", EXAMPLES / "wasm/decode.c"], check=True)


def on_shape(shape: Shape, rig: Rig, times: int) -> Iterator[Row]:
    count = shape.count * times
    cases = {f"{name}/{shape.name}": steps for name, steps in STEPS.items() if fits(name, steps, shape)}
    if not any(map(rig.wants, [*cases, f"parse/{shape.name}"])):
        return
    prepare(rig.root)
    path = readings(rig, shape, count)
    plain = rig.job(chain(path, [PARSE, WRITE]))
    jq = rig.start("sh", "-c", 'jq -c . "$0" > out && sync out', path).until_ended()
    yield Row(f"parse/{shape.name}", count, plain, Baseline("jq -c", jq.seconds))
    for name in filter(rig.wants, cases):
        cost = rig.job(chain(path, [PARSE, *cases[name], WRITE]))
        yield Row(name, count, cost, Baseline("parse alone", plain.seconds))


def copying(rig: Rig, times: int) -> Iterator[Row]:
    for shape in (SMALL, LARGE):
        if rig.wants(name := f"copy/{shape.name}"):
            path = readings(rig, shape, count := shape.count * times)
            awk = rig.start("sh", "-c", 'awk 1 "$0" > out && sync out', path).until_ended()
            yield Row(name, count, rig.job(chain(path, [WRITE])), Baseline("awk", awk.seconds))


GROUPS: list[Group] = [copying, *(partial(on_shape, shape) for shape in SHAPES)]
