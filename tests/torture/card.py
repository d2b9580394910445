"""The agent's storage card: the other half of card.c."""

import ctypes
import mmap
import os
import shutil
import struct
import subprocess
from pathlib import Path
from random import Random

PAGE = 4096
LIBC, AT_FDCWD, STATX_INO_AND_BTIME = ctypes.CDLL(None), -100, 0x900
MOODS = ["is_full", "is_read_only", "lies", "read_errors", "write_errors", "sync_errors"]


def id_of(path: Path) -> str:
    """As card.c names it. Python has no call that gives the time of birth."""
    about = ctypes.create_string_buffer(256)
    if LIBC.statx(AT_FDCWD, bytes(path), 0, STATX_INO_AND_BTIME, about) != 0:
        return "missing"
    return "-".join(map(str, struct.unpack_from("32x Q 40x q I", about)))


def read(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""


class Card:
    def __init__(self, folder: Path, random: Random, lies: bool) -> None:
        self.folder, self.random, self.lies = folder, random, lies
        self.live, self.synced = folder / "live", folder / "synced"
        self.data, self.output = self.live / "data", self.live / "output"
        self.output.mkdir(parents=True)
        self.library = folder / "card.so"
        source = Path(__file__).with_name("card.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-O1", "-U_FORTIFY_SOURCE", "-o", self.library, source], check=True)
        with open(folder / "mood", "w+b") as file:
            file.truncate(len(MOODS))
            self.mood = mmap.mmap(file.fileno(), len(MOODS))
        self.set_mood()
        self.sync_everything()

    def environment(self) -> dict[str, str]:
        seed = str(self.random.getrandbits(63))
        return {"LD_PRELOAD": str(self.library), "CARD": str(self.folder), "CARD_SEED": seed}

    def set_mood(self, **moods: int) -> None:
        """Those that are not named end."""
        self.mood[:] = bytes({"lies": self.lies, **moods}.get(name, 0) for name in MOODS)

    def is_sound(self) -> bool:
        return not any(value for name, value in zip(MOODS, self.mood[:], strict=True) if name != "lies")

    def sync_everything(self) -> None:
        """Only while the agent is down."""
        shutil.rmtree(self.synced, ignore_errors=True)
        self.synced.mkdir()
        mood, self.mood[:] = self.mood[:], bytes(len(MOODS))
        subprocess.run(["sync", self.live, *self.live.rglob("*")], env=os.environ | self.environment(), check=True)
        self.mood[:] = mood

    def cut_power(self) -> None:
        """Leaves what was synced. In half of the cuts, some of the other pages have reached the card too."""
        before, luck = self.live.rename(self.folder / "before"), self.random.choice([0, 0, 0.5, 0.9])
        self.restore_folder(id_of(before), before, self.live, luck)
        # file_out syncs its folder by a direct system call, which card.c cannot see. So there every name counts.
        shutil.rmtree(self.output)
        self.output.mkdir()
        for file in (before / "output").iterdir():
            self.restore_file(id_of(file), file, self.output / file.name, luck)
        shutil.rmtree(before)
        self.sync_everything()

    def restore_folder(self, identity: str, before: Path, folder: Path, luck: float) -> None:
        folder.mkdir(mode=0o700)
        for line in read(self.synced / identity).decode().splitlines():
            child, name = line.split(" ", 1)
            restore = self.restore_folder if name.endswith("/") else self.restore_file
            restore(child, before / name, folder / name, luck)

    def restore_file(self, identity: str, before: Path, file: Path, luck: float) -> None:
        if (self.synced / identity).exists():
            shutil.copy2(self.synced / identity, file)
        file.touch()
        if id_of(before) != identity:
            return
        cache = before.read_bytes()
        with open(file, "r+b") as card:
            for page, is_dirty in enumerate(read(self.synced / f"{identity}.dirty")):
                if is_dirty and self.random.random() < luck:
                    os.pwrite(card.fileno(), cache[page * PAGE : (page + 1) * PAGE], page * PAGE)
                elif is_dirty and page * PAGE + PAGE > file.stat().st_size:
                    # As in ext4, a file grows only over pages that have been written.
                    break

    def synced_output(self) -> list[bytes]:
        """The whole lines that a power cut would leave in the latest output files. Older ones are deleted."""
        current = id_of(self.output / "readings")
        rotated = sorted(self.output.glob("readings.*"))
        contents = [read(self.synced / identity) for identity in [*map(id_of, rotated), current]]
        for file in rotated[:-1]:
            (self.synced / id_of(file)).unlink(missing_ok=True)
            file.unlink()
        return [line for content in contents for line in content.split(b"\n")[:-1]]

    def flip_a_byte(self) -> str:
        """In the database or its log, while the agent is down. Most of either is idle, so the aim is at what is not."""
        files = [file for file in sorted(self.data.glob("queues.db*")) if file.stat().st_size > 0]
        if not files:
            return "nothing"
        file = self.random.choice(files)
        content = bytearray(file.read_bytes())
        places = [self.random.randrange(len(content)) for _ in range(8)]
        at = next((place for place in places if content[place]), places[0])
        if file.suffix == ".db" and self.random.random() < 0.5:
            # The first pages hold the schema, the state and the roots, and each page begins with its own layout.
            page = self.random.randrange(min(24, len(content) // PAGE or 1))
            within = self.random.choice([self.random.randrange(24), PAGE - 1 - self.random.randrange(400)])
            at = min(page * PAGE + within, len(content) - 1)
        content[at] ^= self.random.randrange(1, 256)
        file.write_bytes(content)
        # As its operator would, since what is set aside counts towards no quota.
        for earlier in self.data.glob("damaged/*-*"):
            earlier.unlink()
        self.sync_everything()
        return f"{file.name} at {at}"

    def damage_reports(self) -> list[str]:
        return read(self.data / "damaged/report.txt").decode(errors="replace").splitlines()

    def used_bytes(self) -> int:
        report = subprocess.run(["du", "--summarize", "--block-size=1", self.data], capture_output=True, check=False)
        return int(report.stdout.split()[0])
