"""A distant link and certificates, on loopback."""

import queue
import socket
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

from rig import Rig

ROUND_TRIP = 0.2


def carry(source: socket.socket, destination: socket.socket) -> None:
    under_way: queue.Queue[tuple[float, bytes]] = queue.Queue()

    def deliver() -> None:
        with suppress(OSError):
            while (due_and_bytes := under_way.get())[1]:
                time.sleep(max(0, due_and_bytes[0] - time.monotonic()))
                destination.sendall(due_and_bytes[1])
            destination.shutdown(socket.SHUT_WR)

    destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    threading.Thread(target=deliver, daemon=True).start()
    with suppress(OSError):
        while chunk := source.recv(1 << 18):
            under_way.put((time.monotonic() + ROUND_TRIP / 2, chunk))
    under_way.put((0, b""))


def distant(rig: Rig, port: int) -> int:
    """Gives a port that leads to `port`, a round trip away."""
    listener = rig.cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))

    def accept() -> None:
        with suppress(OSError):
            while True:
                near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=carry, args=ends, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return int(listener.getsockname()[1])


def certificates(rig: Rig) -> Path:
    """A folder with ca.crt, server.crt and server.key."""
    folder, new = rig.folder(), "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc"
    extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:false"
    for command in (
        f"{new} -subj /CN=authority -keyout ca.key -out ca.crt",
        f"{new} -subj /CN=server -keyout server.key -out server.crt -CA ca.crt -CAkey ca.key {extensions}",
    ):
        subprocess.run(command.split(), cwd=folder, capture_output=True, check=True)
    return folder
