"""A time server for a guest whose network is restricted: it reads and writes the guest's frames through QEMU."""

import socket
import struct
import threading
import time

ADDRESS = "10.0.2.2"
SECONDS_FROM_1900 = 2_208_988_800


def answer(frame: bytes) -> bytes | None:
    """Turns an Ethernet frame that holds an NTP request into its reply. Swapping addresses keeps the IP checksum."""
    if len(frame) != 90 or frame[23] != socket.IPPROTO_UDP or frame[36:38] != struct.pack("!H", 123):
        return None
    now = struct.pack("!II", int(time.time()) + SECONDS_FROM_1900, 0)
    ethernet = frame[6:12] + frame[:6] + frame[12:14]
    ip = frame[14:26] + frame[30:34] + frame[26:30]
    udp = frame[36:38] + frame[34:36] + frame[38:40] + bytes(2)
    return ethernet + ip + udp + bytes([0x24, 1]) + bytes(14) + now + frame[82:90] + now + now


def serve(server: socket.socket) -> None:
    with server, server.accept()[0] as sent, server.accept()[0] as received, sent.makefile("rb") as frames:
        while length := frames.read(4):
            if reply := answer(frames.read(int.from_bytes(length, "big"))):
                received.sendall(len(reply).to_bytes(4, "big") + reply)


def start() -> list[str]:
    """Gives the options that attach QEMU to it."""
    server = socket.create_server(("127.0.0.1", 0))
    place = f"host=127.0.0.1,port={server.getsockname()[1]}"
    threading.Thread(target=serve, args=[server], daemon=True).start()
    return [
        *("-chardev", f"socket,id=sent,{place}", "-chardev", f"socket,id=received,{place}"),
        *("-object", "filter-mirror,id=mirror,netdev=net,queue=rx,outdev=sent"),
        *("-object", "filter-redirector,id=inject,netdev=net,queue=tx,indev=received"),
    ]
