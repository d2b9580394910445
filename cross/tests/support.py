"""The main job and the real brokers at its two ends, all on loopback."""

import getpass
import json
import signal
import socket
import subprocess
import tempfile
import time
import unittest
from collections.abc import Callable
from pathlib import Path

CROSS = Path(__file__).resolve().parent.parent
DIST = CROSS.parent / "dist"
PATIENCE = 120

# Readings come from a local broker, and the warm ones go on over TLS, with a client certificate.
MAIN_JOB = """
connections:
  hq:
    url: "mqtts://{host}:{uplink}"
    tls: {{ ca: ca.crt, cert: device.crt, key: device.key, server_name: hq.test }}
processors:
  sensors: {{ type: mqtt_in, url: "mqtt://{host}:{local}", topics: ["sensors/#"] }}
  reading: {{ type: parse, from: sensors, format: json }}
  warm: {{ type: filter, from: reading, when: temp > 20 }}
  convert: {{ type: set, from: warm, fields: {{ temp_f: temp * 1.8 + 32 }} }}
  cloud: {{ type: mqtt_out, from: convert, connection: hq, topic: "up/{{{{ agent.id }}}}/{{{{ vars.site }}}}" }}
"""


def run(*command: str | Path, stdin: str = "", cwd: Path | None = None) -> str:
    ran = subprocess.run(command, input=stdin, cwd=cwd, capture_output=True, text=True, check=False)
    assert ran.returncode == 0, f"{command} ended with {ran.returncode}:\n{ran.stdout}{ran.stderr}"
    return ran.stdout


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def reading(number: int) -> dict[str, float]:
    """Every fifth is cold. The serial number does not fit 32 bits, nor a float."""
    return {"n": number, "temp": 25 if number % 5 else 10, "serial": 2**63 + number}


def warm(numbers: range) -> list[int]:
    return [number for number in numbers if number % 5]


class Case(unittest.TestCase):
    """Has a folder, and ends what it started."""

    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def start(self, log: str, *command: str | Path) -> "subprocess.Popen[bytes]":
        with (self.folder / f"{log}.log").open("ab") as output:
            process = subprocess.Popen(command, cwd=self.folder, stdin=subprocess.PIPE, stdout=output, stderr=output)
        self.enterContext(process)
        self.addCleanup(process.kill)
        return process

    def log(self, name: str) -> str:
        return (self.folder / f"{name}.log").read_text(errors="replace")

    def wait_until(self, what: str, holds: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not holds():
            if time.monotonic() > deadline:
                logs = (f"--- {log.name}\n{self.log(log.stem)[-3000:]}" for log in self.folder.glob("*.log"))
                self.fail("\n".join([f"gave up waiting until {what}", *logs]))
            time.sleep(0.2)


class WithBrokers(Case):
    def setUp(self) -> None:
        super().setUp()
        self.local, self.uplink, self.office = free_port(), free_port(), free_port()
        self.issue("ca")
        self.issue("hq", "-addext", "subjectAltName=DNS:hq.test")
        self.issue("device")
        self.start_broker("local", f"listener {self.local} 127.0.0.1")
        self.hq = self.start_broker(
            "hq",
            f"listener {self.office} 127.0.0.1",
            f"listener {self.uplink} 127.0.0.1",
            *("cafile ca.crt", "certfile hq.crt", "keyfile hq.key"),
            *("require_certificate true", "use_identity_as_username true"),
        )
        self.start("arrived", "mosquitto_sub", "-h", "127.0.0.1", "-p", str(self.office), "-q", "1", "-v", "-t", "up/#")
        self.wait_until("the office listens", lambda: "Sending SUBACK" in self.log("hq"))

    def issue(self, name: str, *extensions: str) -> None:
        signer = ["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"] if name != "ca" else []
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", f"{name}.key"]
        request = ["openssl", "req", "-x509", "-subj", f"/CN={name}", "-out", f"{name}.crt"]
        run(*request, *key, *signer, *extensions, cwd=self.folder)

    def start_broker(self, name: str, *listeners: str) -> "subprocess.Popen[bytes]":
        general = [f"user {getpass.getuser()}", "allow_anonymous true", "max_queued_messages 0", "log_type all"]
        (self.folder / f"{name}.conf").write_text("\n".join([*general, *listeners, ""]))
        broker = self.start(name, "mosquitto", "-c", f"{name}.conf")
        self.wait_until(f"the broker {name} runs", lambda: " running" in self.log(name))
        return broker

    def write_main_job(self, host: str, settings: str) -> None:
        (self.folder / "flow.yaml").write_text(MAIN_JOB.format(host=host, local=self.local, uplink=self.uplink))
        (self.folder / "agent.yaml").write_text(settings)

    def set_uplink(self, up: bool) -> None:
        self.hq.send_signal(signal.SIGCONT if up else signal.SIGSTOP)

    def wait_for_subscriptions(self, count: int) -> None:
        self.wait_until("the agent subscribes", lambda: self.log("local").count("Sending SUBACK") >= count)

    def publish(self, numbers: range) -> None:
        lines = "".join(f"{json.dumps(reading(number))}\n" for number in numbers)
        run("mosquitto_pub", "-h", "127.0.0.1", "-p", str(self.local), "-q", "1", "-l", "-t", "sensors/a", stdin=lines)

    def acknowledged(self) -> int:
        """How many readings the agent has taken off the local broker."""
        return self.log("local").count("Received PUBACK")

    def arrivals(self) -> list[tuple[str, dict[str, float]]]:
        whole_lines = self.log("arrived").split("\n")[:-1]
        return [(topic, json.loads(content)) for topic, content in (line.split(" ", 1) for line in whole_lines)]

    def assert_arrive(self, numbers: range) -> None:
        """Exactly the warm readings, converted, and first seen in their order."""

        def first_seen() -> list[float]:
            return list(dict.fromkeys(record["n"] for _, record in self.arrivals()))

        self.wait_until("the last reading arrives", lambda: warm(numbers)[-1] in first_seen())
        self.assertEqual(first_seen(), warm(numbers))
        for _, record in self.arrivals():
            self.assertEqual(record, {**reading(int(record["n"])), "temp_f": 77})
