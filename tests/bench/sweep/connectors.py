"""MQTT and HTTP, near and far, beside the usual clients and servers."""

import re
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from inputs import KEYS, LARGE, SMALL, Shape, chain, piped, readings
from link import ROUND_TRIP, certificates, distant
from rig import Baseline, Cost, Group, Process, Rig, Row, free_port, wait_for_port, wait_until
from transforms import PARSE

PRINT = "out: {type: stdout, from: s0}"


def by_mosquitto_clients(rig: Rig, path: Path, count: int) -> Baseline:
    where = ["-h", "127.0.0.1", "-p", str(rig.broker()), "-q", "1", "-t", "up", "-V", "5"]
    subscriber = rig.start("mosquitto_sub", *where)
    time.sleep(0.2)
    # mosquitto_pub loses its place when more lines wait than there are packet ids.
    publisher = rig.start("split", "-l", "20000", "--filter", f"mosquitto_pub -l {' '.join(where)}", path)
    return Baseline("mosquitto_pub and _sub", subscriber.until_printed(count, publisher.began).seconds)


def between_agents(rig: Rig, path: Path, count: int, near: str, far: str, keys: str) -> Cost:
    """Of the two agents, gives the sum of the CPU time and the larger memory."""
    receiver = rig.agent([f"s0: {{type: mqtt_in, {near}, topics: ['up/#'], client_id: receiver}}", PRINT])
    wait_until("the receiver is connected", lambda: "connected" in (receiver.folder / "log").read_text())
    time.sleep(0.1)
    sender = rig.agent(chain(path, [PARSE, f"mqtt_out, {far}, {keys}"]))
    sent = sender.until_ended()
    received = receiver.until_printed(count, sender.began)
    return Cost(received.seconds, sent.cpu + received.cpu, max(sent.mib, received.mib))


def mqtt(rig: Rig, times: int) -> Iterator[Row]:
    plain, envelopes = "topic: 'up/{{ device }}'", "topic: up/gw, envelope: true"
    cases: dict[str, tuple[Shape, int, str]] = {
        "mqtt/50B": (SMALL, 5000, plain),
        "mqtt/1MB": (LARGE, 5, plain),
        "mqtt/topics": (KEYS, KEYS.count, plain),
        "mqtt/tls": (SMALL, 5000, plain),
        "mqtt/200ms": (SMALL, 100, plain),
        "envelopes/50B": (SMALL, 20_000, envelopes),
        "envelopes/1MB": (LARGE, 5, envelopes),
        "envelopes/200ms": (SMALL, 20_000, envelopes),
    }
    for name in filter(rig.wants, cases):
        shape, count, keys = cases[name]
        path = readings(rig, shape, count := count * times)
        if name.endswith("tls"):
            folder = certificates(rig)
            port = rig.broker(f"certfile {folder}/server.crt\nkeyfile {folder}/server.key")
            near = far = f"url: 'mqtts://127.0.0.1:{port}', tls: {{ca: '{folder}/ca.crt'}}"
        else:
            near = far = f"url: 'mqtt://127.0.0.1:{(port := rig.broker())}'"
        if name.endswith("200ms"):
            far = f"url: 'mqtt://127.0.0.1:{distant(rig, port)}'"
            # Mosquitto takes 20 messages at a time.
            baseline = Baseline("20 a round trip", count / 20 * ROUND_TRIP)
        else:
            baseline = by_mosquitto_clients(rig, path, count)
        yield Row(name, count, between_agents(rig, path, count, near, far, keys), baseline)


def nginx(rig: Rig) -> int:
    port, folder = free_port(), rig.folder()
    server = f"listen 127.0.0.1:{port}; client_max_body_size 0; keepalive_requests 1000000; return 200 'ok';"
    settings = f"daemon off; master_process off; pid {folder}/pid; events {{}}"
    (folder / "nginx.conf").write_text(f"{settings} http {{ access_log off; server {{ {server} }} }}")
    rig.start("nginx", "-e", "stderr", "-c", folder / "nginx.conf")
    wait_for_port(port)
    return port


def posts_a_second(rig: Rig, port: int, connections: int) -> float:
    script = rig.folder() / "post.lua"
    script.write_text(f"wrk.method = 'POST'\nwrk.body = '{readings(rig, SMALL, 1).read_text().strip()}'")
    wrk = ["wrk", "-t1", f"-c{connections}", "-d1", "-s", str(script), f"http://127.0.0.1:{port}"]
    said = subprocess.check_output(wrk, text=True)
    assert "Non-2xx" not in said, said
    return float(re.findall(r"Requests/sec:\s+(\S+)", said)[0])


def listening(rig: Rig, kind: str, settings: str = "") -> tuple[Process, int]:
    port = free_port()
    agent = rig.agent([f"s0: {{type: {kind}, listen: '127.0.0.1:{port}', {settings}}}", PRINT])
    wait_for_port(port)
    return agent, port


def http_in(rig: Rig, times: int) -> Iterator[Row]:
    for connections in (1, 64):
        if rig.wants(name := f"http_in/{connections}-at-once"):
            (agent, port), count = listening(rig, "http_in"), 10_000 * times
            seconds = count / posts_a_second(rig, port, connections)
            baseline = Baseline("nginx, which keeps nothing", count / posts_a_second(rig, nginx(rig), connections))
            yield Row(name, count, Cost(seconds, agent.cpu() * seconds, agent.peak_mib()), baseline)
    if rig.wants("http_in/one-body"):
        (agent, port), path = listening(rig, "http_in", "max_body: 200 MB"), readings(rig, LARGE, LARGE.count * times)
        curl = rig.start("curl", "-sf", "--noproxy", "*", "-T", path, f"http://127.0.0.1:{port}/").until_ended()
        cost = Cost(curl.seconds, agent.cpu(), agent.peak_mib())
        yield Row("http_in/one-body", path.stat().st_size, cost, piped(rig, path))


def http_out(rig: Rig, times: int) -> Iterator[Row]:
    cases: dict[str, tuple[Shape, int, str]] = {
        "http_out/single": (SMALL, 3000, ""),
        "http_out/1MB": (LARGE, 5, ""),
        "http_out/lines": (SMALL, 50_000, "format: lines"),
        "http_out/flowfile": (SMALL, 50_000, "format: flowfile"),
        "http_out/gzip": (SMALL, 50_000, "format: lines, gzip: true"),
        "http_out/200ms": (SMALL, 2000, "format: lines"),
    }
    for name in filter(rig.wants, cases):
        (shape, count, keys), port = cases[name], nginx(rig)
        path = readings(rig, shape, count := count * times)
        if name.endswith("200ms"):
            port, baseline = distant(rig, port), Baseline("1,000 a round trip", count / 1000 * ROUND_TRIP)
        elif name.endswith("single"):
            baseline = Baseline("wrk", count / posts_a_second(rig, port, 1))
        else:
            baseline = piped(rig, path)
        yield Row(name, count, rig.job(chain(path, [f"http_out, url: 'http://127.0.0.1:{port}', {keys}"])), baseline)


GROUPS: list[Group] = [mqtt, http_in, http_out]
