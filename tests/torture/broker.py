"""A Mosquitto of the run's own, with a sender and a reader."""

import shutil
import socket
import subprocess
import time
from pathlib import Path

PATIENCE = 120


def packet(kind: int, body: bytes) -> bytes:
    head, size = [kind], len(body)
    while size > 127:
        head.append(size & 127 | 128)
        size >>= 7
    return bytes([*head, size]) + body


def text(value: str) -> bytes:
    return len(value).to_bytes(2) + value.encode()


class Broker:
    def __init__(self, folder: Path, port: int) -> None:
        self.folder, self.port, self.received = folder, port, folder / "received"
        self.process: subprocess.Popen[bytes] | None = None
        self.bytes_read = 0
        folder.mkdir()
        (folder / "mosquitto.conf").write_text(
            f"user root\nlistener {port} 127.0.0.1\nallow_anonymous true\nmax_queued_messages 0\nset_tcp_nodelay true\n"
            f"persistence true\npersistence_location {folder}/\nlog_dest file {folder}/log\nlog_type subscribe\n"
        )
        self.start()
        reader = ["mosquitto_sub", "-h", "127.0.0.1", "-p", str(port), "-i", "reader", "-c", "-q", "1", "-t", "out"]
        subprocess.run([*reader, "-E"], check=True)
        with open(self.received, "wb") as output:
            self.reader = subprocess.Popen(reader, stdout=output)

    def start(self) -> None:
        if self.process:
            return
        self.process = subprocess.Popen(
            [shutil.which("mosquitto") or "/usr/sbin/mosquitto", "-c", self.folder / "mosquitto.conf"],
            stderr=subprocess.DEVNULL,
        )
        while True:
            try:
                self.sender = socket.create_connection(("127.0.0.1", self.port), PATIENCE)
                break
            except ConnectionRefusedError:
                if self.process.poll() is not None:
                    raise
                time.sleep(0.02)
        # MQTT 3.1.1, a clean session, and no keep-alive to speak of.
        self.ask(packet(0x10, text("MQTT") + b"\x04\x02\xff\xff" + text("sender")), b"\x20\x02\0\0")

    def ask(self, request: bytes, answer: bytes) -> None:
        self.sender.sendall(request)
        if (got := self.sender.recv(len(answer))) != answer:
            raise ConnectionError(f"the broker answered {got!r}")

    def has_subscriber(self, topic: str) -> bool:
        return topic in (self.folder / "log").read_text()

    def publish(self, topic: str, payload: bytes) -> None:
        """It returns once the broker has the message, so the sender never repeats one."""
        self.ask(packet(0x32, text(topic) + b"\0\1" + payload), b"\x40\x02\0\1")

    def new_messages(self) -> list[bytes]:
        with open(self.received, "rb") as received:
            received.seek(self.bytes_read)
            lines = received.read().split(b"\n")[:-1]
        self.bytes_read += sum(len(line) + 1 for line in lines)
        return lines

    def stop(self) -> None:
        """In good order, so that it saves its sessions: what a broker loses is not the agent's to answer for."""
        if self.process:
            self.process.terminate()
            self.process.wait()
            self.sender.close()
            self.process = None

    def close(self) -> None:
        self.reader.kill()
        self.reader.wait()
        self.stop()
