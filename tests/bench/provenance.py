#!/usr/bin/env python3
"""Usage: tests/bench/provenance.py WEIRGATE cost|search|idle

cost    throughput with provenance on and off, in alternating runs
search  searches over HTTP among ten million retained records, and the flow's pace while one runs
idle    resident memory with and without the web server
"""

import contextlib
import json
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from statistics import median
from typing import Any

TOKEN = "0123456789abcdef"
SOURCE = "processors:\n  lines: { type: file_in, paths: [in-*], follow: %s }\n"
COPY = "  out: { type: stdout, from: lines }\n"
TRANSFORM = """  reading: { type: parse, from: lines, format: json }
  warm: { type: filter, from: reading, when: temp > 20 }
  convert: { type: set, from: warm, fields: { temp_f: temp * 1.8 + 32 } }
  out: { type: stdout, from: convert }
"""
Get = Callable[..., Any]


def readings(count: int) -> str:
    line = '{"seq":%d,"device":"pump-%d","temp":%.1f,"rpm":%d,"site":"north","status":"running"}\n'
    return "".join(line % (n, n % 97, n * n % 4001 / 100, n * 7919 % 3000) for n in range(count))


def cost(weirgate: str, root: Path) -> None:
    for name, flow, count in [("copy", COPY, 2_000_000), ("transform", TRANSFORM, 500_000)]:
        (root / "in-0").write_text(readings(100_000) * (count // 100_000))
        (root / "flow.yaml").write_text(SOURCE % "false" + flow)
        rates: dict[str, list[float]] = {"on": [], "off": []}
        for run in range(7):
            for setting, found in rates.items():
                (root / "agent.yaml").write_text(f"provenance: {setting}\ndata_dir: {name}-{setting}-{run}")
                began = time.perf_counter()
                subprocess.run(
                    [weirgate, "run", "--log-level", "warn"], cwd=root, stdout=subprocess.DEVNULL, check=True
                )
                found.append(count / (time.perf_counter() - began))
        on, off = (median(found) for found in rates.values())
        print(f"{name}: {on:,.0f} records a second on, {off:,.0f} off: {1 - on / off:.1%} less")


@contextlib.contextmanager
def running(weirgate: str, root: Path, settings: str, has_web: bool = True) -> Iterator[tuple[int, Get]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    web = f"web: {{ listen: '{address}', tokens: {{ bench: {{ token: {TOKEN} }} }} }}" if has_web else ""
    (root / "agent.yaml").write_text(f"{settings}\n{web}")
    (root / "flow.yaml").write_text(SOURCE % "true" + COPY)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.addheaders = [("Authorization", f"Bearer {TOKEN}")]

    def get(path: str, **query: object) -> Any:
        return json.load(opener.open(f"http://{address}/api/v1/{path}?{urllib.parse.urlencode(query)}"))

    agent = subprocess.Popen([weirgate, "run", "--log-level", "error"], cwd=root, stdout=subprocess.DEVNULL)
    try:
        time.sleep(1)
        yield agent.pid, get
    finally:
        agent.terminate()
        agent.wait()


def find(get: Get, most: int, **query: object) -> list[Any]:
    page = get("provenance", limit=min(most, 1000), **query)
    events: list[Any] = page["events"]
    while page["next"] and len(events) < most:
        page = get("provenance", limit=min(most, 1000), after=page["next"], **query)
        events += page["events"]
    return events


def report(name: str, rounds: int, work: Callable[[], list[Any]]) -> None:
    seconds = []
    for _ in range(rounds):
        began = time.perf_counter()
        count = len(work())
        seconds.append(time.perf_counter() - began)
    print(f"{name}: {median(seconds) * 1000:,.1f} ms for {count:,} results")


def search(weirgate: str, root: Path) -> None:
    million = readings(200_000) * 5
    settings = "storage: { max_size: 4 GiB, archive: 2 GiB }"
    with running(weirgate, root, settings) as (_, get):

        def feed(name: str, text: str) -> float:
            """Gives the records delivered a second."""
            delivered = get("status")["processors"][1]["records_out"] + text.count("\n")
            (root / "draft").write_text(name + text)
            began = time.perf_counter()
            (root / "draft").rename(root / name)
            while get("status")["processors"][1]["records_out"] < delivered:
                time.sleep(0.01)
            return text.count("\n") / (time.perf_counter() - began)

        for number in range(10):
            feed(f"in-{number}", million)
            if number == 0:
                # What a gateway that takes a day over ten million records gets in a minute.
                since = datetime.now().astimezone().isoformat()
                feed("in-minute", readings(7000))
                time.sleep(0.1)
                until = datetime.now().astimezone().isoformat()
                feed("in-needle", "needle\n")
        needle = find(get, 50, attr="file=in-needle")[0]["id"]
        report("by id", 21, lambda: find(get, 50, id=needle))
        report("lineage", 21, lambda: get(f"provenance/{needle}/lineage")["records"])
        report("a minute, first page", 11, lambda: find(get, 1000, since=since, until=until))
        report("a minute, every page", 5, lambda: find(get, 10**6, since=since, until=until))
        report("by attribute", 5, lambda: find(get, 50, attr="file=in-needle"))
        report("by content", 1, lambda: find(get, 50, when="'needle' in this"))

        alone, done, largest_log = feed("in-alone", million * 2), threading.Event(), [0]

        def keep_searching() -> None:
            while not done.is_set():
                find(get, 50, attr="file=none")

        def watch_log() -> None:
            while not done.wait(0.005):
                largest_log.append((root / "weirgate-data/queues.db-wal").stat().st_size)

        threads = [threading.Thread(target=work) for work in (keep_searching, watch_log)]
        for thread in threads:
            thread.start()
        beside = feed("in-beside", million * 2)
        done.set()
        for thread in threads:
            thread.join()
        print(f"flow: {alone:,.0f} records a second alone, {beside:,.0f} beside a search")
        print(
            f"log: at most {max(largest_log) / 2**20:.1f} MiB; {get('status')['storage']['used_bytes'] >> 20} MiB stored"
        )


def idle(weirgate: str, root: Path) -> None:
    for has_web in (False, True):
        with running(weirgate, root, "", has_web) as (pid, get):
            for when in ("started", "after use"):
                time.sleep(12)
                resident = Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0]
                print(f"web {'on' if has_web else 'off'}, {when}: {int(resident) * 1024 / 1e6:.2f} MB")
                for path in ["status", "history", "flow", "flow/graph", "provenance", "audit"] * 10 * has_web:
                    get(path)


if __name__ == "__main__":
    modes = {"cost": cost, "search": search, "idle": idle}
    if len(sys.argv) != 3 or sys.argv[2] not in modes:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        modes[sys.argv[2]](str(Path(sys.argv[1]).resolve()), Path(folder))
