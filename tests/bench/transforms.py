#!/usr/bin/env python3
"""Times each transform on a million records: JSON Lines from a file, through `parse` and the steps, to a file.

tests/bench/transforms.py target/release/weirgate [CASE...]
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RECORDS = 1_000_000
DEVICES = 100
EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
SUMS = "fields: {n: count(), t: mean(temp), h: max(humidity)}"
CASES = {
    "none": [],
    "window": [f"window, key: device, time: ts, size: 1m, {SUMS}"],
    "window-sliding": [f"window, key: device, time: ts, size: 10m, every: 1m, {SUMS}"],
    "window-10000-keys": [f"window, key: meter, time: ts, size: 1h, {SUMS}"],
    "deadband": ["deadband, key: device, fields: {temp: 5}, heartbeat: 1h"],
    "latest": ["latest, key: device, name: humidity % 4, value: temp"],
    "alarm": ["alarm, key: device, when: temp > 29, clear: temp < 11, silence: 1h"],
    "throttle": ["throttle, records: 100000000"],
    "sample": ["sample, key: device, one_in: 10"],
    "merge": ["merge, key: device, count: 500"],
    "lookup": ["lookup, table: rooms.csv, key: device"],
    "time-and-hash": ["set, fields: {at: ts | to_time, check: device | crc32}"],
    "cbor": ["encode, format: cbor", "parse, format: cbor"],
    "msgpack": ["encode, format: msgpack", "parse, format: msgpack"],
    "csv": ["encode, format: csv, columns: [device, ts, temp]", "parse, format: csv, columns: [device, ts, temp]"],
    "influx": ["encode, format: influx, measurement: air, tags: device, time: ts", "parse, format: influx"],
    "gzip-merged": ["merge", "compress", "decompress"],
    "zstd-merged": ["merge", "compress, format: zstd", "decompress"],
    "gzip": ["compress", "decompress"],
    "zstd": ["compress, format: zstd", "decompress"],
    "wasm": ["set, content: '{{ device[-3:] }}'", "wasm, module: decode.wasm"],
    "exec": [f"exec, program: {EXAMPLES}/exec/dew_point.py"],
}


def prepare(folder: Path) -> None:
    with open(folder / "in.jsonl", "w") as lines:
        for at in range(RECORDS):
            names = f'"device":"pump-{at % DEVICES:03}","meter":{at % 10_000},"ts":{1_700_000_000 + at // DEVICES}'
            lines.write(f'{{{names},"temp":{10 + at * 7919 % 2003 / 100:.2f},"humidity":{30 + at % 61}}}\n')
    (folder / "rooms.csv").write_text("device,room\n" + "".join(f"pump-{at:03},hall\n" for at in range(DEVICES)))
    flags = ["--target=wasm32", "-O2", "-nostdlib", "-Wl,--no-entry"]
    subprocess.run(["clang", *flags, "-o", folder / "decode.wasm", EXAMPLES / "wasm/decode.c"], check=True)


def run(agent: Path, folder: Path, steps: list[str]) -> str:
    middle = [f"s{at + 1}: {{from: s{at}, type: {step}}}" for at, step in enumerate(["parse, format: json", *steps])]
    first = "s0: {type: file_in, paths: [in.jsonl], follow: false}"
    last = f"out: {{type: file_out, from: s{len(middle)}, path: out/all}}"
    (folder / "flow.yaml").write_text("\n  ".join(["processors:", first, *middle, last]))
    began = time.monotonic()
    process = subprocess.Popen([agent, "run", "--data-dir", "out/data"], cwd=folder, stderr=subprocess.PIPE, text=True)
    log = process.stderr.read() if process.stderr else ""
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.monotonic() - began
    shutil.rmtree(folder / "out")
    if status != 0 or "WARN" in log:
        sys.exit(log)
    return f"{seconds:6.2f} s {usage.ru_utime + usage.ru_stime:6.2f} s of CPU {usage.ru_maxrss / 1024:5.0f} MiB"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        prepare(Path(folder))
        for name in sys.argv[2:] or CASES:
            print(f"{name:18}", run(Path(sys.argv[1]).resolve(), Path(folder), CASES[name]), flush=True)


if __name__ == "__main__":
    main()
