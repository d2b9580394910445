#!/usr/bin/env -S python3 -B
"""Runs flow.yaml under random faults, and accounts for every record. See docs/testing.md."""

import argparse
import shutil
import signal
import socket
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from random import Random

from broker import PATIENCE, Broker
from card import Card
from ledger import SOURCES, Broken, Ledger

from agent import Agent

GENTLE = ["full_disk", "read_only_disk", "io_errors", "broker_restart", "clock_jump", "reload"]
FAULTS = [*GENTLE, "kill", "restart", "power_cut", "flipped_byte"]
# How much a level may rise between the second quarter of a soak and the last, as a share and as an amount.
LEVELS = {"RSS KiB": (0.05, 256), "descriptors": (0, 2), "threads": (0, 0), "disk KiB": (0.1, 256)}


class Torture:
    """A run is a series of rounds. Each applies faults, which overlap, then mends all and waits for its readings."""

    def __init__(self, options: argparse.Namespace, folder: Path, broker: Broker) -> None:
        self.options, self.broker, self.random = options, broker, Random(options.seed)
        # The card's draws depend on timing, so they must not disturb the order of the faults.
        self.card = Card(folder / "card", Random(options.seed + 1), options.lying_fsync)
        self.agent, self.ledger = Agent(options.binary.resolve(), folder, self.card, broker.port), Ledger()
        self.input = folder / "input/readings.log"
        self.input.parent.mkdir()
        self.input.touch()
        self.faults: Counter[str] = Counter()
        self.levels: list[dict[str, int]] = []
        self.marks, self.fed_at = dict(self.ledger.made), time.monotonic()
        self.lines_seen: set[int] = set()
        self.reports_seen = 0
        self.moods: dict[str, int] = {}
        self.endings: list[tuple[int, Callable[[], object]]] = []

    def note(self, what: str) -> None:
        with open(self.agent.log, "a") as log:
            print(f"--- {what} {self.ledger.made}", file=log)

    def work(self, seconds: float = 0.05) -> None:
        """Keeps the agent running, and the readings coming."""
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            self.agent.keep_running()
            count = int((time.monotonic() - self.fed_at) * self.options.rate / len(SOURCES))
            self.fed_at = time.monotonic() if count else self.fed_at
            for _ in range(min(count, self.options.rate)):
                with open(self.input, "ab") as log:
                    log.write(self.ledger.make("log") + b"\n")
                for source in ["bus", "direct"] if self.broker.process else []:
                    self.broker.publish(f"in/{source}", self.ledger.make(source))
            time.sleep(0.025)

    def collect(self) -> None:
        for line in self.broker.new_messages():
            self.ledger.arrive("cloud", line)
        for line in self.card.synced_output():
            if hash(line) not in self.lines_seen:
                self.lines_seen.add(hash(line))
                self.ledger.arrive("file", line)

    def wait_until_running(self) -> None:
        began = time.monotonic()
        while self.card.is_sound() and not self.agent.answers():
            if time.monotonic() - began > PATIENCE:
                raise Broken("the agent does not start")
            self.work()

    def for_a_while(self, ending: Callable[[], object]) -> None:
        """Lets a fault last through the next few."""
        self.endings.append((self.faults.total() + self.random.randrange(3), ending))

    def set_moods(self, **moods: int) -> None:
        self.moods |= moods
        self.card.set_mood(**self.moods)
        self.agent.may_give_up |= any(moods.values())
        if any(moods.values()):
            self.for_a_while(lambda: self.set_moods(**dict.fromkeys(moods, 0)))

    def end_faults(self, until: float) -> None:
        due = [ending for count, ending in self.endings if count <= until]
        self.endings = [(count, ending) for count, ending in self.endings if count > until]
        for ending in due:
            ending()

    def apply(self, fault: str) -> None:
        self.faults[fault] += 1
        self.note(fault)
        match fault:
            case "full_disk":
                self.set_moods(is_full=1)
            case "read_only_disk":
                self.set_moods(is_read_only=1)
            case "io_errors":
                calls = self.random.sample(["read_errors", "write_errors", "sync_errors"], self.random.randint(1, 3))
                self.set_moods(**{call: self.random.choice([2, 30, 100]) for call in calls})
                self.note(str(self.moods))
            case "broker_restart":
                self.broker.stop()
                self.for_a_while(self.broker.start)
            case "clock_jump":
                leaps = [0, 3, -3, 3600, -3600, 400 * 86_400, 1000 - int(time.time())]
                self.agent.set_clock(self.random.choice(leaps))
            case "reload":
                self.agent.reload()
            case "kill":
                self.agent.end()
            case "restart":
                self.agent.end(signal.SIGTERM)
            case "power_cut":
                self.agent.end()
                self.card.cut_power()
            case "flipped_byte":
                self.broker.stop()
                self.work(self.random.uniform(0, 2))
                self.agent.end(self.random.choice([signal.SIGKILL, signal.SIGTERM]))
                self.note(self.card.flip_a_byte())
                if self.random.random() < 0.3:
                    self.set_moods(**{self.random.choice(["is_full", "read_errors", "write_errors"]): 5})
        # Some faults meet the agent while it starts.
        if self.random.random() < 0.8:
            self.wait_until_running()
        self.work(self.random.uniform(0.02, 1))
        self.end_faults(self.faults.total())

    def settle(self, after_flip: bool = False) -> None:
        """Ends all faults, and waits until every reading made so far is accounted for."""
        self.end_faults(float("inf"))
        self.broker.start()
        self.note("settling")
        self.wait_until_running()
        self.marks, missing, since = dict(self.ledger.made), {}, time.monotonic()
        while True:
            self.work(0.2)
            self.collect()
            has_passed = self.ledger.has_passed(self.marks)
            for letter in self.agent.dead_letters() if has_passed else []:
                self.ledger.find_dead(letter)
            reports = self.card.damage_reports()[self.reports_seen :]
            before, missing = missing, self.ledger.missing(self.marks)
            since = since if missing == before else time.monotonic()
            is_excused = after_flip and reports
            if is_excused and has_passed and (not missing or time.monotonic() - since > 2):
                self.ledger.excuse(self.marks, reports)
                break
            if not after_flip:
                self.ledger.check_doubts()
            if has_passed and not missing:
                break
            if time.monotonic() - since > PATIENCE or (not after_flip and self.ledger.is_overtaken(self.marks)):
                gaps = (f"{path}: {len(numbers)}, from {numbers[:5]}" for path, numbers in missing.items())
                raise Broken("\n".join(["readings are missing", *gaps, self.agent.ask("status")]))
        self.ledger.check_doubts()
        if reports and not self.faults["flipped_byte"]:
            raise Broken(f"the agent reports damage, and no byte was flipped: {reports}")
        if b"panicked" in self.agent.log.read_bytes():
            raise Broken("the agent panicked")
        self.reports_seen += len(reports)
        self.agent.may_give_up = False
        self.input.rename(self.input.with_suffix(".log.1"))
        self.input.touch()

    def run(self) -> None:
        began, kinds = time.monotonic(), self.options.only or (GENTLE if self.options.soak else FAULTS)

        def is_done() -> bool:
            if self.options.seconds:
                return bool(time.monotonic() - began > self.options.seconds)
            return bool(self.faults.total() >= self.options.faults)

        while not (self.broker.has_subscriber("in/bus") and self.broker.has_subscriber("in/direct")):
            if time.monotonic() - began > PATIENCE:
                raise Broken("the agent does not subscribe")
            self.agent.keep_running()
            time.sleep(0.05)
        self.settle()
        while not is_done():
            deck = self.random.sample(kinds, len(kinds))
            for fault in deck:
                if fault != "flipped_byte" and not is_done():
                    self.apply(fault)
            self.settle()
            # In a round of its own, so that its report can excuse no other loss.
            if "flipped_byte" in deck and not is_done():
                self.apply("flipped_byte")
                self.settle(after_flip=True)
            self.levels.append(self.agent.levels())

    def check_levels(self) -> None:
        quarter = len(self.levels) // 4
        if not quarter:
            raise Broken("the soak was too short to tell")
        for name, (share, amount) in LEVELS.items():
            values = [levels[name] for levels in self.levels]
            early, late = statistics.median(values[quarter : 2 * quarter]), statistics.median(values[-quarter:])
            print(f"{name}: {early:.0f} in the second quarter, {late:.0f} in the last, {max(values)} at most")
            if late > early * (1 + share) + amount:
                raise Broken(f"{name} grew: {values}")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="a dynamically linked weirgate")
    parser.add_argument("--faults", type=int, default=100, help="how many to apply (default: 100)")
    parser.add_argument("--seconds", type=int, help="run for this long instead")
    parser.add_argument("--seed", type=int, default=1, help="chooses the faults and their order")
    parser.add_argument("--rate", type=int, default=60, help="readings a second (default: 60)")
    parser.add_argument("--only", nargs="+", choices=FAULTS, metavar="FAULT", help=", ".join(FAULTS))
    parser.add_argument("--soak", action="store_true", help="keep one process alive, and check that it stays level")
    parser.add_argument("--lying-fsync", action="store_true", help="sync nothing in the data folder, which must fail")
    parser.add_argument("--port", type=int, help="for the broker (default: a free one)")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    folder = Path(tempfile.mkdtemp(prefix="torture-")).resolve()
    with ExitStack() as cleanup:
        broker = Broker(folder / "broker", options.port or free_port())
        cleanup.callback(broker.close)
        torture = Torture(options, folder, broker)
        cleanup.callback(torture.agent.end)
        try:
            torture.run()
            if options.soak:
                torture.check_levels()
        except Broken as broken:
            print(f"FAILED after {torture.faults.total()} faults: {broken}\nThe logs and the card are in {folder}")
            return 1
    print(f"passed {torture.faults.total()} faults:", ", ".join(f"{n} {name}" for name, n in torture.faults.items()))
    totals = torture.ledger.summary(torture.marks) | {"damage reports": torture.reports_seen}
    print(", ".join(f"{count} {name}" for name, count in totals.items()))
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
