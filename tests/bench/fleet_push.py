#!/usr/bin/env python3
"""Usage: tests/bench/fleet_push.py WEIRGATE [AGENTS]

Times five pushes to idle agents on a Mosquitto of its own: from the start of `weirgate fleet push` until the last agent
logs that the flow is running on trial.
"""

import datetime
import json
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FLOW = """processors:
  sensors: {{ type: mqtt_in, url: "{url}", topics: ["sensors/{{{{ agent.id }}}}"] }}
  reading: {{ type: parse, from: sensors, format: json }}
  warm: {{ type: filter, from: reading, when: temp > {limit} }}
  cloud: {{ type: mqtt_out, from: warm, url: "{url}", topic: up }}
"""


def measure(weirgate, count, root, start):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"mqtt://127.0.0.1:{port}"
    start(["mosquitto", "-p", str(port)], root / "broker.log")

    def fleet(*arguments, check=True):
        command = [weirgate, "fleet", *arguments, "--url", url, "--key", "ops.key", "--json"]
        return json.loads(subprocess.run(command, cwd=root, capture_output=True, check=check).stdout or "[]")

    fleet("keygen", "ops")
    logs = [root / f"gw-{number}.log" for number in range(count)]
    for log in logs:
        config = log.with_suffix(".yaml")
        config.write_text(f"id: {log.stem}\ndata_dir: {log.stem}\nfleet: {{ url: '{url}', trusted_keys: ops.pub }}\n")
        start([weirgate, "run", "--config", config], log)
    deadline = time.monotonic() + 60
    while sum(device["online"] for device in fleet("list", check=False)) < count:
        if time.monotonic() > deadline:
            sys.exit("the agents have not all joined")
    for limit in range(5):
        time.sleep(2)
        (root / "next.yaml").write_text(FLOW.format(url=url, limit=limit))
        began = time.time()
        version = fleet("push", "next.yaml", "--to", "all", "--trial", "3s")["version"]
        lines = [line for log in logs for line in log.read_text().splitlines() if f"{version} is on trial" in line]
        last = max(datetime.datetime.fromisoformat(line.split()[0]).timestamp() for line in lines)
        print(f"running on {len(lines)} agents after {last - began:.2f} s")


def main():
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    children = []

    def start(command, log):
        with log.open("w") as output:
            children.append(subprocess.Popen(command, stdout=output, stderr=output))

    with tempfile.TemporaryDirectory() as root:
        try:
            measure(Path(sys.argv[1]).resolve(), int(sys.argv[2]) if sys.argv[2:] else 100, Path(root), start)
        finally:
            for child in children:
                child.kill()
                child.wait()


main()
