"""Starts agents and servers in a scratch folder, and measures what an agent takes."""

import json
import os
import re
import select
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

STALL_SECONDS = 60


@dataclass
class Cost:
    seconds: float
    cpu: float = 0
    mib: float = 0


@dataclass
class Baseline:
    name: str
    seconds: float


@dataclass
class Row:
    name: str
    count: int
    cost: Cost
    baseline: Baseline

    @property
    def ratio(self) -> float:
        return self.cost.seconds / self.baseline.seconds


# It is given 1 or 10, to multiply its sizes by.
Group = Callable[["Rig", int], Iterator[Row]]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def wait_until(what: str, holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + STALL_SECONDS
    while not holds():
        if time.monotonic() > deadline:
            sys.exit(f"gave up waiting until {what}")
        time.sleep(0.005)


def wait_for_port(port: int) -> None:
    def is_open() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_until(f"port {port} is open", is_open)


def seconds_of(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


class Process:
    """A program whose lines of output are counted."""

    def __init__(self, command: Sequence[str | Path], folder: Path) -> None:
        self.folder, self.began = folder, time.perf_counter()
        self.printed, self.printed_at = 0, self.began
        with (folder / "log").open("a") as log:
            self.child = subprocess.Popen(
                command, cwd=folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log
            )
        threading.Thread(target=self.count_lines, daemon=True).start()

    def count_lines(self) -> None:
        assert self.child.stdout
        with self.child.stdout as output:
            while chunk := os.read(output.fileno(), 1 << 20):
                self.printed_at = time.perf_counter()
                self.printed += chunk.count(b"\n")

    def peak_mib(self) -> float:
        found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{self.child.pid}/status").read_text())
        return int(found[1]) / 1024 if found else 0

    def cpu(self) -> float:
        fields = Path(f"/proc/{self.child.pid}/stat").read_text().rsplit(")", 1)[1].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def fail(self, how: str) -> None:
        sys.exit(f"{self.child.args!r} {how}:\n{(self.folder / 'log').read_text()[-3000:]}")

    def until_printed(self, count: int, began: float | None = None) -> Cost:
        asked = time.perf_counter()
        while self.printed < count:
            if time.perf_counter() > max(asked, self.printed_at) + STALL_SECONDS:
                self.fail(f"has printed {self.printed} lines of {count}")
            time.sleep(0.005)
        return Cost(self.printed_at - (began or self.began), self.cpu(), self.peak_mib())

    def so_far(self) -> Cost:
        return Cost(time.perf_counter() - self.began, self.cpu(), self.peak_mib())

    def until_ended(self) -> Cost:
        # The peak that wait4 gives includes this interpreter's, from before the exec.
        ending, peak = os.pidfd_open(self.child.pid), 0.0
        while not select.select([ending], [], [], 0.005)[0]:
            peak = max(peak, self.peak_mib())
        seconds = time.perf_counter() - self.began
        os.close(ending)
        _, self.child.returncode, usage = os.wait4(self.child.pid, 0)
        if self.child.returncode != 0:
            self.fail("has failed")
        return Cost(seconds, usage.ru_utime + usage.ru_stime, peak)

    def end(self) -> None:
        self.child.kill()
        self.child.wait()


class Rig:
    def __init__(self, weirgate: Path, root: Path, patterns: list[str]) -> None:
        self.weirgate, self.root, self.patterns = weirgate, root, patterns
        self.timed: set[str] = set()
        self.cleanup, self.folders = ExitStack(), 0

    def rows(self, group: Group, times: int) -> list[Row]:
        with self.cleanup:
            return list(group(self, times))

    def wants(self, name: str) -> bool:
        return not self.patterns or any(fnmatch(name, pattern) for pattern in self.patterns)

    def folder(self) -> Path:
        self.folders += 1
        folder = self.root / str(self.folders)
        folder.mkdir()
        self.cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        return folder

    def start(self, *command: str | Path, folder: Path | None = None) -> Process:
        process = Process(command, folder or self.folder())
        self.cleanup.callback(process.end)
        return process

    def flow(self, processors: list[str]) -> str:
        self.timed.update(re.findall(r"type: (\w+)", " ".join(processors)))
        return "\n  ".join(["processors:", *processors])

    def agent(
        self,
        processors: list[str],
        settings: str = "",
        workflows: str = "",
        wrapper: Sequence[str] = (),
        folder: Path | None = None,
    ) -> Process:
        folder = folder or self.folder()
        (folder / "flow.yaml").write_text(self.flow(processors) + (workflows and f"\nworkflows: {{{workflows}}}"))
        (folder / "agent.yaml").write_text(f"data_dir: data\n{settings}")
        self.timed.add("run")
        return self.start(*wrapper, self.weirgate, "run", folder=folder)

    def job(self, processors: list[str], wrapper: Sequence[str] = ()) -> Cost:
        """Runs a flow to its end. No record may fail, as that would be timing something else."""
        agent = self.agent(processors, wrapper=wrapper)
        cost = agent.until_ended()
        if "WARN" in (agent.folder / "log").read_text():
            agent.fail("has warned")
        shutil.rmtree(agent.folder)
        return cost

    def status(self, agent: Process) -> Any:
        ran = subprocess.run([self.weirgate, "status", "--json"], cwd=agent.folder, capture_output=True, check=False)
        return json.loads(ran.stdout or "{}")

    def broker(self, settings: str = "") -> int:
        port, folder = free_port(), self.folder()
        always = "user root\nallow_anonymous true\nmax_queued_messages 0\nset_tcp_nodelay true\nlog_type error"
        (folder / "mosquitto.conf").write_text(f"{always}\nlistener {port} 127.0.0.1\n{settings}\n")
        self.start("mosquitto", "-c", "mosquitto.conf", folder=folder)
        wait_for_port(port)
        return port
