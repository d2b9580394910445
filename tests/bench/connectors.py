#!/usr/bin/env python3
"""Times the connectors that carry high rates, on loopback and with default settings. It needs wrk, curl and nginx.

Usage: tests/bench/connectors.py target/release/weirgate
"""

import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

BINARY = Path(sys.argv[1]).resolve()
READING = '{"device":"pump-%d","temp":21.5,"pressure":3.25,"flow":118,"state":"running","site":"north"}'
SYSLOG = "<134>Jan  4 10:00:00 plc-4 sshd[812]: Accepted publickey for service from 10.0.0.7 port %d ssh2"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def wait_for_port(port: int) -> None:
    for _ in range(500):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.01)
    sys.exit(f"nothing listens on port {port}")


def lines(pattern: str, count: int) -> bytes:
    return "".join(pattern % number + "\n" for number in range(count)).encode()


class Listener:
    """An agent that prints what its source takes in."""

    def __init__(self, folder: Path, kind: str, settings: str) -> None:
        self.port, self.printed, self.last_printed_at = free_port(), 0, 0.0
        source = f"{{ type: {kind}, listen: '127.0.0.1:{self.port}', {settings} }}"
        (folder / "flow.yaml").write_text(f"processors: {{ input: {source}, show: {{ type: stdout, from: input }} }}")
        self.process = subprocess.Popen([BINARY, "run", "--log-level", "error"], cwd=folder, stdout=subprocess.PIPE)
        threading.Thread(target=self.count, daemon=True).start()
        wait_for_port(self.port)

    def count(self) -> None:
        assert self.process.stdout
        while chunk := os.read(self.process.stdout.fileno(), 1 << 20):
            self.printed, self.last_printed_at = self.printed + chunk.count(b"\n"), time.monotonic()

    def wait_for(self, count: int) -> None:
        """Returns early if nothing more comes."""
        began = time.monotonic()
        while self.printed < count and time.monotonic() < max(began, self.last_printed_at) + 2:
            time.sleep(0.01)

    def report(self, what: str, figure: str) -> None:
        peak = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[0]
        print(f"{what}: {figure}, peak memory {int(peak) / 1024:.0f} MiB", flush=True)


@contextmanager
def listening(kind: str, settings: str = "") -> Iterator[Listener]:
    with tempfile.TemporaryDirectory() as folder:
        agent = Listener(Path(folder), kind, settings)
        try:
            yield agent
        finally:
            agent.process.terminate()
            agent.process.wait()


def streams() -> None:
    for kind, pattern in [("socket_in", READING), ("syslog_in", SYSLOG)]:
        count, stream = 1_000_000, lines(pattern, 1_000_000)
        with listening(kind) as agent, socket.create_connection(("127.0.0.1", agent.port)) as sender:
            began = time.monotonic()
            sender.sendall(stream)
            agent.wait_for(count)
            assert agent.printed == count
            agent.report(f"{kind}, TCP", f"{count / (agent.last_printed_at - began):,.0f} a second")


def datagrams() -> None:
    messages = lines(SYSLOG, 200_000).splitlines()
    with listening("syslog_in") as agent, socket.socket(type=socket.SOCK_DGRAM) as sender:
        began = time.monotonic()
        for number, message in enumerate(messages):
            sender.sendto(message, ("127.0.0.1", agent.port))
            if number % 100 == 0:
                time.sleep(max(0.0, began + number / 100_000 - time.monotonic()))
        rate = len(messages) / (time.monotonic() - began)
        agent.wait_for(len(messages))
        shed = len(messages) - agent.printed
        agent.report("syslog_in, UDP", f"{shed} of {len(messages)} shed at {rate:,.0f} a second")


def posts(folder: Path) -> None:
    (folder / "post.lua").write_text(f"wrk.method = 'POST'\nwrk.body = '{READING % 1}'")
    for connections in [1, 64]:
        with listening("http_in") as agent:
            wrk = ["wrk", "-t1", f"-c{connections}", "-d3", "-s", "post.lua", f"http://127.0.0.1:{agent.port}"]
            said = subprocess.check_output(wrk, cwd=folder, text=True)
            assert "Non-2xx" not in said, said
            rate = float(re.findall(r"Requests/sec:\s+(\S+)", said)[0])
            agent.report(f"http_in, {connections} connections", f"{rate:,.0f} a second")
    (folder / "large").write_bytes(os.urandom(100_000_000))
    with listening("http_in", "max_body: 100 MB") as agent:
        began = time.monotonic()
        curl = ["curl", "-sf", "--noproxy", "*", "-T", "large", f"http://127.0.0.1:{agent.port}/"]
        subprocess.check_call(curl, cwd=folder)
        agent.report("http_in, one body of 100 MB", f"{100 / (time.monotonic() - began):.0f} MB a second")


def upload(server: str, port: int, count: int, settings: str) -> None:
    source = "{ type: file_in, paths: [lines], follow: false }"
    sink = f"{{ type: http_out, from: input, url: 'http://127.0.0.1:{port}', {settings} }}"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "lines").write_bytes(lines(READING, count))
        Path(folder, "flow.yaml").write_text(f"processors: {{ input: {source}, output: {sink} }}")
        began = time.monotonic()
        subprocess.check_call([BINARY, "run", "--log-level", "warn"], cwd=folder)
        print(f"http_out to {server}, {settings}: {count / (time.monotonic() - began):,.0f} a second", flush=True)


class Distant(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        time.sleep(0.1)
        self.wfile.write(b"HTTP/1.1 204 No Content\r\n\r\n")


def distant_uploads() -> None:
    ThreadingHTTPServer.request_queue_size = 64
    with ThreadingHTTPServer(("127.0.0.1", 0), Distant) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for count, settings in [(20, "format: single"), (480, "max_in_flight: 16"), (20_000, "format: lines")]:
            upload("a server 100 ms away", server.server_port, count, settings)
        server.shutdown()


def uploads(folder: Path) -> None:
    port = free_port()
    server = f"listen 127.0.0.1:{port}; client_max_body_size 0; return 200;"
    settings = f"daemon off; master_process off; pid {folder}/pid; events {{}}"
    (folder / "nginx.conf").write_text(f"{settings} http {{ access_log off; server {{ {server} }} }}")
    nginx = subprocess.Popen(["nginx", "-e", "stderr", "-c", folder / "nginx.conf"])
    try:
        wait_for_port(port)
        for count, how in [
            (30_000, "single"),
            (500_000, "lines"),
            (300_000, "flowfile"),
            (300_000, "flowfile, gzip: true"),
        ]:
            upload("nginx", port, count, f"format: {how}")
    finally:
        nginx.terminate()
        nginx.wait()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        streams()
        datagrams()
        posts(Path(scratch))
        uploads(Path(scratch))
        distant_uploads()
