"""The agent under test, kept running as a service manager would."""

import json
import os
import signal
import socket
import subprocess
from pathlib import Path
from typing import Any

from card import Card
from ledger import Broken


class Agent:
    def __init__(self, binary: Path, folder: Path, card: Card, port: int) -> None:
        self.binary, self.folder, self.card, self.port = binary, folder, card, port
        self.log, self.edition, self.starts = folder / "agent.log", 0, 0
        self.process: subprocess.Popen[bytes] | None = None
        self.may_give_up = False
        self.faketime = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"))
        (folder / "agent.yaml").write_text(f"id: tortured\ndata_dir: {card.data}\nstorage: {{ max_size: 8 MiB }}\n")
        self.change_flow()
        self.set_clock(0)

    def replace(self, name: str, content: str) -> None:
        (self.folder / "draft").write_text(content)
        (self.folder / "draft").rename(self.folder / name)

    def change_flow(self) -> None:
        """Each edition changes a transform, and every other one a sink too."""
        self.edition += 1
        flow = Path(__file__).with_name("flow.yaml").read_text()
        flow = flow.replace("SET_EDITION", str(self.edition)).replace("SINK_EDITION", str(self.edition // 2))
        self.replace("flow.yaml", flow.replace("${PORT}", str(self.port)))

    def set_clock(self, seconds_ahead: int) -> None:
        self.replace("clock", f"{seconds_ahead:+}")

    def keep_running(self) -> None:
        """An agent may refuse to start on a failing card. Any other end of its own is a failure."""
        if self.process and (code := self.process.poll()) is not None:
            if code != 1 or not self.may_give_up:
                raise Broken(f"the agent ended by itself, with status {code}")
            self.process = None
        if not self.process:
            self.start()
        self.may_give_up |= not self.card.is_sound()

    def start(self) -> None:
        environment = self.card.environment()
        environment["LD_PRELOAD"] += f" {self.faketime}"
        environment |= {"FAKETIME_TIMESTAMP_FILE": str(self.folder / "clock"), "FAKETIME_NO_CACHE": "1"}
        environment |= {"FAKETIME_DONT_FAKE_MONOTONIC": "1", "NO_FAKE_STAT": "1"}
        self.may_give_up, self.starts = not self.card.is_sound(), self.starts + 1
        with open(self.log, "ab") as log:
            self.process = subprocess.Popen([self.binary, "run"], cwd=self.folder, env=environment, stderr=log)

    def answers(self) -> bool:
        with socket.socket(socket.AF_UNIX) as control:
            return control.connect_ex(str(self.card.data / "control.sock")) == 0

    def reload(self) -> None:
        self.change_flow()
        if self.process and self.answers():
            self.process.send_signal(signal.SIGHUP)

    def end(self, how: signal.Signals = signal.SIGKILL) -> None:
        if self.process:
            self.process.send_signal(how)
            self.process.wait()
            self.process = None
        (self.card.data / "control.sock").unlink(missing_ok=True)

    def ask(self, *arguments: str) -> str:
        command = [self.binary, *arguments]
        return subprocess.run(command, cwd=self.folder, env={}, capture_output=True, text=True, check=False).stdout

    def dead_letters(self) -> list[dict[str, Any]]:
        lines = self.ask("queue", "export", "dead_letters").splitlines() if self.answers() else []
        return [json.loads(line) for line in lines]

    def levels(self) -> dict[str, int]:
        assert self.process
        process = Path(f"/proc/{self.process.pid}")
        status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
        return {
            "RSS KiB": int(status["VmRSS"].split()[0]),
            "descriptors": len(os.listdir(process / "fd")),
            "threads": int(status["Threads"]),
            "disk KiB": self.card.used_bytes() // 1024,
        }
