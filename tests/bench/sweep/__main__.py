"""Usage: python3 tests/bench/sweep WEIRGATE [PATTERN...]

Times every processor and every command, at one size and at ten times that, and ranks them against a baseline.
A pattern picks rows by name, as in 'window*' or '*/rest'.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import batch
import commands
import connectors
import databases
import field
import scale
import transforms
from rig import Rig, Row

GROUPS = [group for it in (transforms, scale, connectors, field, databases, batch, commands) for group in it.GROUPS]
# They draw on a terminal until they are told to stop, from what `status` gives.
ENDLESS = {"demo", "top", "help"}
HEADING = f"{'':34}{'count':>10}{'seconds':>9}{'CPU':>8}{'MiB':>5}{'growth':>8}{'MiB':>5}{'ratio':>8}  baseline"


def line(small: Row, large: Row) -> str:
    """Growth is the time at ten times the size over the time at one, and the memory that was added."""
    cost, before = large.cost, small.cost
    growth = f"{cost.seconds / before.seconds:7.1f}x{cost.mib - before.mib:+5.0f}"
    figures = f"{large.count:10,}{cost.seconds:9.3f}{cost.cpu:8.3f}{cost.mib:5.0f}"
    return f"{large.name:34}{figures}{growth}{large.ratio:8.1f}  {large.baseline.name}"


def left_out(rig: Rig) -> set[str]:
    reference, usage = (subprocess.check_output([rig.weirgate, word], text=True) for word in ("reference", "--help"))
    processors = re.findall(r"^### `(\w+)`", re.split("## Workflows|## Connections", reference)[0], re.MULTILINE)
    return {*processors, *re.findall(r"^  ([a-z][\w-]+)  ", usage, re.MULTILINE)} - rig.timed - ENDLESS


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    subprocess.run([Path(__file__).resolve().parents[2] / "install", "--bench"], check=True)
    pairs: list[tuple[Row, Row]] = []
    print(HEADING)
    with tempfile.TemporaryDirectory() as root:
        rig = Rig(Path(sys.argv[1]).resolve(), Path(root), sys.argv[2:])
        for group in GROUPS:
            for pair in zip(rig.rows(group, 1), rig.rows(group, 10), strict=True):
                pairs.append(pair)
                print(line(*pair), flush=True)
    print(f"\nFurthest from their baselines\n{HEADING}")
    for pair in sorted(pairs, key=lambda pair: -pair[1].ratio)[:20]:
        print(line(*pair))
    if not sys.argv[2:] and (missing := left_out(rig)):
        sys.exit(f"nothing times {', '.join(sorted(missing))}")


main()
