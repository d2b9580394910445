"""Files of JSON Lines in several shapes. Each record has `device`, `ts`, `temp` and `humidity`."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rig import Baseline, Rig


@dataclass(frozen=True)
class Shape:
    name: str
    count: int
    more_fields: Callable[[random.Random], str] = lambda _: ""
    # With none, each second record has a new one.
    devices: int | None = 100

    def device(self, number: int) -> str:
        return f"d{number % self.devices if self.devices else number // 2:03}"


def wide(dice: random.Random) -> str:
    return "".join(f',"channel{at}":{dice.randrange(9999) / 10}' for at in range(500))


def deep(dice: random.Random) -> str:
    return ',"tree":' + '{"n":1,"below":[' * 50 + str(dice.random()) + "]}" * 50


SMALL = Shape("50B", 20_000)
WIDE = Shape("wide", 200, wide)
DEEP = Shape("deep", 500, deep)
LARGE = Shape("1MB", 5, lambda dice: f',"image":"{dice.randbytes(500_000).hex()}"', devices=10)
KEYS = Shape("keys", 20_000, devices=None)
SHAPES = [SMALL, WIDE, DEEP, LARGE, KEYS]


def readings(rig: Rig, shape: Shape, count: int) -> Path:
    path, dice = rig.root / f"{shape.name}-{count}.jsonl", random.Random(count)
    if not path.exists():
        with path.open("w") as file:
            for at in range(count):
                values = f'"temp":{dice.randrange(100, 300) / 10},"humidity":{dice.randrange(30, 90)}'
                names = f'"device":"{shape.device(at)}","ts":{1_700_000_000 + at // 100}'
                file.write(f"{{{names},{values}{shape.more_fields(dice)}}}\n")
    return path


def reading(path: Path) -> str:
    return f"s0: {{type: file_in, paths: ['{path}'], follow: false}}"


def chain(path: Path, steps: list[str]) -> list[str]:
    return [reading(path), *(f"s{at + 1}: {{from: s{at}, type: {step}}}" for at, step in enumerate(steps))]


def piped(rig: Rig, path: Path) -> Baseline:
    return Baseline("file_in to stdout", rig.job(chain(path, ["stdout"])).seconds)
