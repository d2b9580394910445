"""Sockets, syslog, serial ports, Modbus, and the sources that run on a timer."""

import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from connectors import PRINT, listening, nginx
from inputs import SMALL, chain, piped, readings
from rig import Baseline, Group, Rig, Row, wait_until
from transforms import PARSE

SYSLOG = b"<134>Jan  4 10:00:00 plc-4 sshd[812]: "
FASTEST_TIMER = 0.01
SERIAL_BAUD = 4_000_000


def streams(rig: Rig, times: int) -> Iterator[Row]:
    path = readings(rig, SMALL, count := SMALL.count * times)
    for kind, head in (("socket_in", b""), ("syslog_in", SYSLOG)):
        if rig.wants(name := f"{kind}/tcp"):
            stream = b"".join(head + line for line in path.read_bytes().splitlines(keepends=True))
            (agent, port), began = listening(rig, kind), time.perf_counter()
            with socket.create_connection(("127.0.0.1", port)) as sender:
                sender.sendall(stream)
            yield Row(name, count, agent.until_printed(count, began), piped(rig, path))
    if rig.wants("exec_in"):
        cost = rig.job([f"s0: {{type: exec_in, program: /bin/cat, args: ['{path}'], once: true}}", PRINT])
        yield Row("exec_in", count, cost, piped(rig, path))
    if rig.wants("generate"):
        cost = rig.job([f"s0: {{type: generate, count: {count}, content: '{{{{ attr.sequence }}}}'}}", PRINT])
        yield Row("generate", count, cost, piped(rig, path))


def datagrams(rig: Rig, times: int) -> Iterator[Row]:
    if rig.wants("syslog_in/udp"):
        count, rate = 10_000 * times, 50_000
        (agent, port), began = listening(rig, "syslog_in"), time.perf_counter()
        with socket.socket(type=socket.SOCK_DGRAM) as sender:
            for number in range(count):
                sender.sendto(SYSLOG + b"Accepted publickey, port %d" % number, ("127.0.0.1", port))
                if number % 100 == 0:
                    time.sleep(max(0.0, began + number / rate - time.perf_counter()))
        time.sleep(1.5)
        # The count says how many were not shed.
        yield Row("syslog_in/udp", agent.printed, agent.until_printed(0, began), Baseline("the sender", count / rate))


def serial(rig: Rig, times: int) -> Iterator[Row]:
    if rig.wants("serial"):
        folder, path = rig.folder(), readings(rig, SMALL, count := 1000 * times)
        rig.start("socat", "pty,raw,echo=0,link=near", "pty,raw,echo=0,link=far", folder=folder)
        wait_until("the ports exist", (folder / "far").exists)
        receiver = rig.agent([f"s0: {{type: serial_in, device: '{folder}/far', baud: {SERIAL_BAUD}}}", PRINT])
        time.sleep(0.5)
        sender = rig.agent(chain(path, [f"serial_out, device: '{folder}/near', baud: {SERIAL_BAUD}"]))
        wire = Baseline("the wire", path.stat().st_size * 10 / SERIAL_BAUD)
        yield Row("serial", count, receiver.until_printed(count, sender.began), wire)


def modbus_unit(rig: Rig) -> int:
    """Answers each read with zeros, and accepts each write."""
    listener = rig.cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))

    def serve() -> None:
        with suppress(OSError):
            while True:
                with listener.accept()[0] as client:
                    while request := client.recv(300):
                        length = request[11] * 2
                        answer = request[6:8] + bytes([length, *bytes(length)]) if request[7] == 3 else request[6:12]
                        client.sendall(request[:4] + struct.pack(">H", len(answer)) + answer)

    threading.Thread(target=serve, daemon=True).start()
    return int(listener.getsockname()[1])


def round_trips(port: int, count: int) -> Baseline:
    began = time.perf_counter()
    with socket.create_connection(("127.0.0.1", port)) as unit:
        for _ in range(count):
            unit.sendall(bytes.fromhex("000100000006010600000001"))
            unit.recv(300)
    return Baseline("bare round trips", time.perf_counter() - began)


def modbus_out(rig: Rig, times: int) -> Iterator[Row]:
    if rig.wants("modbus_out"):
        port, path = modbus_unit(rig), readings(rig, SMALL, count := 1000 * times)
        sink = f"modbus_out, url: 'modbus://127.0.0.1:{port}', max_age: 1h, fields: {{humidity: {{address: 0}}}}"
        yield Row("modbus_out", count, rig.job(chain(path, [PARSE, sink])), round_trips(port, count))


def timers(rig: Rig, times: int) -> Iterator[Row]:
    count, fields = 20 * times, ", ".join(f"f{at}: {{address: {at * 2}, type: f32}}" for at in range(200))
    sources: dict[str, Callable[[], str]] = {
        "modbus_in": lambda: f"url: 'modbus://127.0.0.1:{modbus_unit(rig)}', fields: {{{fields}}}",
        "http_poll": lambda: f"url: 'http://127.0.0.1:{nginx(rig)}'",
        "host_metrics": lambda: "",
    }
    for kind in filter(rig.wants, sources):
        agent = rig.agent([f"s0: {{type: {kind}, every: {FASTEST_TIMER * 1000:.0f}ms, {sources[kind]()}}}", PRINT])
        yield Row(kind, count, agent.until_printed(count), Baseline("the timer", count * FASTEST_TIMER))
        agent.end()


GROUPS: list[Group] = [streams, datagrams, serial, modbus_out, timers]
