"""Makes the readings, and accounts for each of them on each path that it should take."""

import json
import re
from collections import Counter
from dataclasses import dataclass, field
from random import Random
from typing import Any

SOURCES = ["log", "bus", "direct"]
SINKS = ["cloud", "file"]
BLOCK = 20
EPOCH = 1_600_000_000


class Broken(Exception):
    """The agent has not kept its promise."""


def is_garbage(n: int) -> bool:
    return n % 97 == 96


def reading(source: str, n: int) -> dict[str, Any]:
    # A few are large enough to be stored outside the database.
    size = 150_000 if n % 2000 == 50 else 6000 if n % 100 == 10 else 20
    padding = Random(f"{source}{n}").randbytes(size // 2).hex()
    return {"source": source, "n": n, "block": n // BLOCK, "bit": 1 << n % BLOCK, "ts": EPOCH + n, "padding": padding}


@dataclass
class Path:
    """One source's way to one end: a sink, directly or counted by a window, or the dead letters."""

    source: str
    way: str
    end: str
    awaited: set[int] = field(default_factory=set)
    excused: set[int] = field(default_factory=set)
    ids: dict[int, str] = field(default_factory=dict)
    newest: int = -1

    def __str__(self) -> str:
        return f"{self.source} to {self.end} ({self.way})"


class Ledger:
    def __init__(self) -> None:
        self.made = dict.fromkeys(SOURCES, 0)
        ways = [(source, "reading") for source in SOURCES]
        ways += [(source, window) for source in ["log", "bus"] for window in ["by_arrival", "by_event"]]
        keys = [(source, way, sink) for source, way in ways for sink in SINKS]
        keys += [(source, "garbage", "dead_letters") for source in SOURCES]
        self.paths = {key: Path(*key) for key in keys}
        self.totals: Counter[str] = Counter()
        # What only reported damage can excuse: each with its source and reading.
        self.doubts: list[tuple[str, int, str]] = []
        self.damaged_below = dict.fromkeys(SOURCES, 0)
        self.late: set[str] = set()

    def make(self, source: str) -> bytes:
        n = self.made[source]
        self.made[source] += 1
        for path in self.paths.values():
            if path.source == source and (path.way == "garbage") == is_garbage(n):
                path.awaited.add(n)
        return f"garbage {source} {n}".encode() if is_garbage(n) else json.dumps(reading(source, n)).encode()

    def arrive(self, sink: str, line: bytes) -> None:
        try:
            record = json.loads(line)
            source, record_id = record["source"], record.pop("id")
        except (ValueError, TypeError, KeyError):
            # A write that a fault cut short was never confirmed, so its record is still awaited.
            if sink != "file":
                raise Broken(f"{sink} got {line[:200]!r}") from None
            self.totals["torn lines"] += 1
            return
        del record["edition"]
        if "n" in record:
            if record != reading(source, record["n"]):
                raise Broken(f"{sink} got an altered reading: {line[:200]!r}")
            self.tick(self.paths[source, "reading", sink], record["n"], record_id)
            return
        way, count = ("by_event", "event_count") if "event_count" in record else ("by_arrival", "arrival_count")
        first = record["block"] * BLOCK
        if record["bits"].bit_count() != record[count]:
            self.doubts.append((source, first, f"a window counted a reading twice: {line!r}"))
            # Its bits have carried, and no longer say which.
            self.paths[source, way, sink].awaited -= set(range(first, first + BLOCK))
            return
        for bit in range(BLOCK):
            if record["bits"] >> bit & 1:
                self.tick(self.paths[source, way, sink], first + bit, record_id)

    def find_dead(self, letter: dict[str, Any]) -> None:
        content = letter["content"]
        if isinstance(content, str) and (garbage := re.fullmatch(r"garbage (\w+) (\d+)", content)):
            path = self.paths[garbage[1], "garbage", "dead_letters"]
            if int(garbage[2]) not in path.ids:
                self.tick(path, int(garbage[2]), letter["id"])
        elif letter["id"] not in self.late:
            self.late.add(letter["id"])
            why = f"a sound reading is a dead letter: {letter['attributes']}"
            if not isinstance(content, dict) or "n" not in content:
                raise Broken(f"{why}: {str(content)[:200]}")
            self.doubts.append((content["source"], content["n"], why))

    def tick(self, path: Path, n: int, record_id: str) -> None:
        if n in path.ids:
            self.totals["repeats"] += 1
            # What the broker repeats is a new record, where no `dedupe` follows.
            if path.ids[n] != record_id and path.source != "direct":
                self.doubts.append((path.source, n, f"{path}: reading {n} took effect twice"))
            return
        if n not in path.awaited and n not in path.excused:
            self.doubts.append((path.source, n, f"{path}: reading {n} was never sent this way"))
        # Windows on arrival time have a key for each block, and keys close in any order.
        if n < path.newest and path.way != "by_arrival":
            self.doubts.append((path.source, n, f"{path}: reading {n} came after {path.newest}"))
        path.awaited.discard(n)
        path.excused.discard(n)
        path.ids[n], path.newest = record_id, max(path.newest, n)

    def missing(self, marks: dict[str, int]) -> dict[str, list[int]]:
        """What has not come of the readings below these numbers."""
        found = {str(path): sorted(n for n in path.awaited if n < marks[path.source]) for path in self.paths.values()}
        return {name: numbers for name, numbers in found.items() if numbers}

    def has_passed(self, marks: dict[str, int]) -> bool:
        """Whether a later reading has come by each path to a sink, so that no earlier one should still be under way."""
        return all(path.newest >= marks[path.source] for path in self.paths.values() if path.way != "garbage")

    def is_overtaken(self, marks: dict[str, int]) -> bool:
        paths = [path for path in self.paths.values() if path.way in ("reading", "by_event")]
        return any(n < min(path.newest, marks[path.source]) for path in paths for n in path.awaited)

    def excuse(self, marks: dict[str, int], reports: list[str]) -> None:
        """Writes off what is missing after a flipped byte. Where the agent gave numbers, it is held to them."""
        lost = set()
        for path in self.paths.values():
            gone = {n for n in path.awaited if n < marks[path.source]}
            path.awaited -= gone
            path.excused |= gone
            lost |= {(path.source, n) for n in gone}
        counts = [re.search(r" (\d+) records of the queue \S+ are lost", report) for report in reports]
        # One lost record may be a window's result.
        if all(counts) and len(lost) > BLOCK * sum(int(count[1]) for count in counts if count):
            raise Broken(f"{len(lost)} readings are lost, and the agent reported only {reports}")
        self.damaged_below = dict(self.made)

    def check_doubts(self) -> None:
        doubts, self.doubts = self.doubts, []
        if inexcusable := [why for source, n, why in doubts if n >= self.damaged_below[source]]:
            raise Broken("\n".join(inexcusable[:10]))
        self.totals["repeated or reordered after reported damage"] += len(doubts)

    def summary(self, marks: dict[str, int]) -> dict[str, int]:
        lost = {(path.source, n) for path in self.paths.values() for n in path.excused}
        audited = [(source, n) for source in SOURCES for n in range(marks[source])]
        dead = sum(is_garbage(n) and (source, n) not in lost for source, n in audited)
        outcomes = {"delivered": len(audited) - dead - len(lost), "dead letters": dead}
        return {"readings": len(audited), **outcomes, "lost within reported damage": len(lost), **self.totals}
