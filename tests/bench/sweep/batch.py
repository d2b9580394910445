"""SQL, workflows and a cluster."""

import sqlite3
import subprocess
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from inputs import LARGE, SMALL, chain, readings
from rig import Baseline, Group, Rig, Row, free_port, seconds_of, wait_for_port, wait_until
from transforms import PARSE

TABLE = "CREATE TABLE t (device TEXT, ts INTEGER, temp REAL, humidity INTEGER, image TEXT)"


def database(rig: Rig) -> Path:
    with closing(sqlite3.connect(path := rig.folder() / "db")) as connection:
        connection.execute(TABLE)
    return path


def copy_in_python(source: Path, target: Path) -> None:
    with closing(sqlite3.connect(source)) as rows, closing(sqlite3.connect(target)) as copy, copy:
        copy.executemany("INSERT INTO t VALUES (?, ?, ?, ?, ?)", rows.execute("SELECT * FROM t"))


def sqlite(rig: Rig, times: int) -> Iterator[Row]:
    for shape in (SMALL, LARGE):
        if rig.wants(name := f"sqlite/{shape.name}"):
            source, path = database(rig), readings(rig, shape, count := shape.count * times)
            rig.job(chain(path, [PARSE, f"sql_out, url: 'sqlite://{source}', table: t"]))
            reader = f"rows: {{type: sql_in, url: 'sqlite://{source}', table: t}}"
            cost = rig.job([reader, f"copy: {{type: sql_out, from: rows, url: 'sqlite://{database(rig)}', table: t}}"])
            python = seconds_of(partial(copy_in_python, source, database(rig)))
            yield Row(name, count, cost, Baseline("Python's sqlite3", python))


def shell_loop(rig: Rig, count: int) -> Baseline:
    loop = rig.start("sh", "-c", f"for _ in $(seq {count}); do /bin/true; sync log; done")
    return Baseline("sh, with a sync for each", loop.until_ended().seconds)


def workflows(rig: Rig, times: int) -> Iterator[Row]:
    count, step = 10 * times, "type: program, program: /bin/true"
    if rig.wants("workflow/steps"):
        steps = ", ".join([f"s0: {{{step}}}", *(f"s{at + 1}: {{{step}, after: s{at}}}" for at in range(count - 1))])
        (folder := rig.folder()).joinpath("flow.yaml").write_text(f"workflows: {{long: {{steps: {{{steps}}}}}}}")
        cost = rig.start(rig.weirgate, "job", "run", "flow.yaml", folder=folder).until_ended()
        yield Row("workflow/steps", count, cost, shell_loop(rig, count))
    if rig.wants("workflow/runs"):
        source = f"s0: {{type: generate, count: {count}, content: '{{}}'}}"
        trigger = [source, "runs: {type: start_workflow, from: s0, workflow: short}"]
        append = "type: program, program: /bin/sh, args: [-c, 'echo >> ran']"
        agent = rig.agent(trigger, workflows=f"short: {{steps: {{only: {{{append}}}}}}}")
        ran = agent.folder / "ran"
        wait_until("all have run", lambda: ran.exists() and ran.stat().st_size == count)
        yield Row("workflow/runs", count, agent.so_far(), shell_loop(rig, count))
    if rig.wants("schedule"):
        agent = rig.agent(["s0: {type: schedule, cron: '* * * * * *'}", "out: {type: stdout, from: s0}"])
        yield Row("schedule", times, agent.until_printed(times), Baseline("the timer", times))
        agent.end()


def zookeeper(rig: Rig) -> int:
    port, folder = free_port(), rig.folder()
    settings = f"clientPortAddress=127.0.0.1\nclientPort={port}\ndataDir={folder}\ntickTime=1000\n"
    (folder / "zoo.cfg").write_text(settings + "admin.enableServer=false\n")
    server = "org.apache.zookeeper.server.ZooKeeperServerMain"
    rig.start("java", "-cp", "/usr/share/java/zookeeper.jar", server, "zoo.cfg", folder=folder)
    wait_for_port(port)
    return port


def cluster(rig: Rig, times: int) -> Iterator[Row]:
    lines = {"status": "cluster status", "search": "provenance search", "offload": "cluster offload n0"}
    if not any(rig.wants(f"cluster-{name}/cli") for name in lines):
        return
    rig.timed.add("cluster")
    path, port = readings(rig, SMALL, count := 5000 * times), zookeeper(rig)
    flow = chain(path, [f"mqtt_out, url: 'mqtt://127.0.0.1:{free_port()}', topic: up"])
    shared = f"cluster: {{name: bench, zookeeper: '127.0.0.1:{port}'}}"
    nodes = [rig.agent(flow, f"id: n{at}\n{shared}") for at in range(3)]

    def is_ready() -> bool:
        said = subprocess.run([rig.weirgate, "status"], cwd=nodes[0].folder, capture_output=True, check=False).stdout
        queues = (queue for node in nodes for queue in rig.status(node).get("queues", []))
        return said.count(b" connected") >= 3 and sum(queue["records"] for queue in queues) == 3 * count

    wait_until("the nodes have joined and read the file", is_ready)
    least = Baseline(
        "queue list", rig.start(rig.weirgate, "queue", "list", folder=nodes[0].folder).until_ended().seconds
    )
    taking_in = Baseline("file_in to stdout", rig.job(chain(path, ["stdout"])).seconds)
    for name, line in lines.items():
        cost = rig.start(rig.weirgate, *line.split(), folder=nodes[0].folder).until_ended()
        yield Row(f"cluster-{name}/cli", count, cost, taking_in if name == "offload" else least)


GROUPS: list[Group] = [sqlite, workflows, cluster]
