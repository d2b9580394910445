"""Each command through each door, on an agent with many processors, a backlog, dead letters and a history."""

import json
import shlex
import subprocess
from collections.abc import Iterator
from functools import partial
from statistics import median

from field import modbus_unit
from inputs import SMALL, chain, readings
from rig import Baseline, Cost, Group, Process, Rig, Row, free_port, wait_until
from transforms import PARSE

TOKEN = "0123456789abcdef"
IDLE = "idle: {concurrency: 2, steps: {input: {type: wait, files: ['FOLDER/never']}}}"
JOB_VERBS = ("suspend", "resume", "kill", "rerun")
# Each has its command line, its REST request, and whether it goes through all the records.
REPEATABLE = {
    "status": ("status", "GET status", False),
    "metrics": ("", "GET ../../metrics", False),
    "history": ("", "GET history", False),
    "queue-list": ("queue list", "GET queues", False),
    "queue-peek": ("queue peek held", "GET queues/held", False),
    "queue-peek-id": ("queue peek held --id {id}", "GET queues/held?id={id}", True),
    "queue-export": ("queue export held", "", True),
    "search": ("provenance search", "GET provenance", False),
    "search-id": ("provenance search {id}", "GET provenance?id={id}", False),
    "search-attribute": ("provenance search --attr file=none", "GET provenance?attr=file%3Dnone", True),
    "search-content": ("provenance search --when temp==99", "GET provenance?when=temp%3D%3D99", True),
    "lineage": ("provenance lineage {id}", "GET provenance/{id}/lineage", False),
    "show": ("provenance show {id}", "GET provenance/{id}", False),
    "flow-show": ("flow show", "GET flow", False),
    "flow-graph": ("", "GET flow/graph", False),
    "flow-try": ("flow try flow.yaml", "POST flow/validate @flow.yaml", False),
    "flow-apply": ("flow apply flow.yaml", "PUT flow @flow.yaml", False),
    "reload": ("reload", "POST flow/reload", False),
    "stop": ("stop held", "POST processors/held/stop", False),
    "start": ("start held", "POST processors/held/start", False),
    "tap": ("tap tick0 -n 1", "GET tap/tick0", False),
    "log-level": ("log-level info", 'PUT log-level {{"level":"info"}}', False),
    "audit": ("audit", "GET audit", False),
    "job-list": ("job list", "GET jobs", False),
    "job-show": ("job show {job}", "GET jobs/{job}", False),
    "job-logs": ("job logs {job}", "GET jobs/{job}/logs", False),
    "job-dry-run": ("job submit job.yaml --dry-run", 'POST jobs/dry-run {{"workflow":"idle"}}', False),
}
START = ("job start idle --json", 'POST jobs {{"workflow":"idle"}}')
ONCE = {
    **{f"job-{verb}": (f"job {verb} {{job}}", f"POST jobs/{{job}}/{verb}", False) for verb in JOB_VERBS},
    "job-submit": ("job submit job.yaml", START[1], False),
    "replay": ("provenance replay --processor done --yes", 'POST provenance/replay {{"processor":"done"}}', True),
    "queue-retry": ("queue retry --to done", 'POST dead-letters/retry {{"to":"done"}}', True),
    "queue-purge": ("queue purge held --yes", 'POST queues/held/purge {{"all":true}}', True),
}


def ticking(count: int) -> list[str]:
    steps = [f"tick{at + 1}: {{type: set, from: tick{at}, attributes: {{step: {at}}}}}" for at in range(count)]
    last = f"ticked: {{type: filter, from: tick{count}, when: 'false'}}"
    return ["tick0: {type: generate, every: 50ms, content: x}", *steps, last, "never: {type: stdout, from: ticked}"]


class Device:
    def __init__(self, rig: Rig, door: str, times: int) -> None:
        self.rig, self.count, self.port, folder = rig, 10_000 * times, free_port(), rig.folder()
        url = f"mqtt://127.0.0.1:{rig.broker()}"
        self.broker = ["--url", url, "--key", "ops.key"]
        rig.start(rig.weirgate, "fleet", "keygen", "ops", folder=folder).until_ended()
        path = readings(rig, SMALL, self.count)
        self.processors = [
            *chain(path, [PARSE]),
            "done: {type: stdout, from: s1}",
            f"held: {{type: mqtt_out, from: s1, url: 'mqtt://127.0.0.1:{free_port()}', topic: up}}",
            "wrong: {type: parse, from: s0, format: number}",
            "numbers: {type: stdout, from: wrong}",
            *ticking(20 * times),
        ]
        web = f"web: {{listen: '127.0.0.1:{self.port}', tokens: {{bench: {{token: {TOKEN}, role: admin}}}}}}"
        fleet = (
            f"id: gw\nfleet: {{url: '{url}', trusted_keys: ops.pub}}\nallow: {{files: ['{rig.root}/inbox', '{path}']}}"
        )
        idle = IDLE.replace("FOLDER", f"{rig.root}/inbox")
        (folder / "job.yaml").write_text(f"workflows: {{{idle}}}")
        self.agent, self.job = rig.agent(self.processors, f"{web}\n{fleet}", idle, folder=folder), ""
        self.taking_in = self.agent.until_printed(self.count).seconds
        oldest = subprocess.check_output([rig.weirgate, "queue", "peek", "held", "--json"], cwd=folder)
        self.id = json.loads(oldest)[0]["id"]
        wait_until("the device has joined", lambda: self.succeeds(self.command("mqtt", "status", "")))
        # A run belongs to whoever started it.
        self.job = json.loads(subprocess.check_output(self.command(door, *START), cwd=folder))["id"]

    def succeeds(self, command: list[str]) -> bool:
        return subprocess.run(command, cwd=self.agent.folder, capture_output=True, check=False).returncode == 0

    def command(self, door: str, line: str, request: str) -> list[str]:
        if door != "rest":
            far = ["fleet", "on", "gw", *self.broker] if door == "mqtt" else []
            return [str(self.rig.weirgate), *far, *shlex.split(line.format(id=self.id, job=self.job))]
        method, path, *body = request.format(id=self.id, job=self.job).split()
        curl = ["curl", "-sS", "--fail-with-body", "--noproxy", "*", "-X", method, "--oauth2-bearer", TOKEN]
        return [*curl, *(body and ["--data-binary", *body]), f"http://127.0.0.1:{self.port}/api/v1/{path}"]

    def time(self, command: list[str], rounds: int) -> Cost:
        """The CPU time is that of the caller and the agent, and the memory the agent's."""
        before = self.agent.cpu()
        runs = [Process(command, self.agent.folder).until_ended() for _ in range(rounds)]
        cpu = (self.agent.cpu() - before + sum(run.cpu for run in runs)) / rounds
        return Cost(median(run.seconds for run in runs), cpu, self.agent.peak_mib())


def through(door: str, rig: Rig, times: int) -> Iterator[Row]:
    cases = {f"{name}/{door}": case for name, case in (REPEATABLE | ONCE).items() if case[door == "rest"]}
    if door == "mqtt":
        # Through this door it is a push, which is timed below.
        del cases["flow-apply/mqtt"]
    if not any(map(rig.wants, cases)):
        return
    device = Device(rig, door, times)
    least = Baseline("log-level", device.time(device.command(door, *REPEATABLE["log-level"][:2]), 5).seconds)
    for name in filter(rig.wants, cases):
        line, request, is_long = cases[name]
        rig.timed.update(line.split()[:1])
        cost = device.time(device.command(door, line, request), 1 if is_long or name.split("/")[0] in ONCE else 5)
        yield Row(name, device.count, cost, Baseline("taking the records in", device.taking_in) if is_long else least)
    if door == "mqtt":
        rig.timed.add("fleet")
        push = "push flow.yaml --to all"
        orders = {"list": "list", "dry-run": f"{push} --dry-run", "push": f"{push} --trial 0s", "history": "history"}
        for name, order in orders.items():
            cost = device.time([str(rig.weirgate), "fleet", *device.broker, *order.split()], 1)
            yield Row(f"fleet-{name}/mqtt", device.count, cost, least)


def alone(rig: Rig, times: int) -> Iterator[Row]:
    count, folder = 20 * times, rig.folder()
    (folder / "flow.yaml").write_text(rig.flow(ticking(count)))
    (folder / "flow.test.yaml").write_text("tests:\n  silence: [{wait: 10s}, {expect: {}}]")
    least = Baseline("--version", rig.start(rig.weirgate, "--version").until_ended().seconds)
    unit = f"modbus://127.0.0.1:{modbus_unit(rig)}"
    for line in (
        "check flow.yaml",
        "graph flow.yaml",
        "test flow.yaml",
        "reference",
        "schema",
        f"modbus read {unit} 0",
    ):
        rig.timed.add(word := line.split()[0])
        if rig.wants(f"{word}/cli"):
            yield Row(f"{word}/cli", count, rig.start(rig.weirgate, *line.split(), folder=folder).until_ended(), least)


GROUPS: list[Group] = [alone, *(partial(through, door) for door in ("cli", "rest", "mqtt"))]
