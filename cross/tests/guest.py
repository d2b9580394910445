"""A machine in QEMU that reaches only this test's own servers, with a root shell on its console."""

import re
from pathlib import Path

from support import PATIENCE, Case


class Guest:
    def __init__(self, case: Case, *command: str | Path) -> None:
        self.case, self.commands = case, 0
        self.name = f"console-{len(list(case.folder.glob('console-*')))}"
        self.qemu = case.start(self.name, *command)

    def console(self) -> str:
        assert self.qemu.poll() is None, self.case.log(self.name)
        return self.case.log(self.name).replace("\r", "")

    def wait_for(self, text: str, times: int = 1) -> None:
        self.case.wait_until(f"the console says {text!r}", lambda: self.console().count(text) >= times)

    def type(self, line: str) -> None:
        assert self.qemu.stdin
        self.qemu.stdin.write(f"{line}\n".encode())
        self.qemu.stdin.flush()

    def shell(self, command: str) -> str:
        """Gives what the command printed."""
        self.wait_for("# ")
        self.commands += 1
        # The quotes keep the echo of what is typed from looking like the answer.
        self.type(f'out=$({command} 2>&1); echo "<"{self.commands}">$out<"/{self.commands}">"')
        self.wait_for(f"</{self.commands}>")
        return str(re.findall(f"<{self.commands}>(.*)</{self.commands}>", self.console(), re.DOTALL)[0])

    def pull_the_plug(self) -> None:
        self.qemu.kill()
        self.qemu.wait(PATIENCE)
