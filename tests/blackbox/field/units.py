"""Modbus units served by pymodbus, for the black-box tests.

Usage: units.py tcp|rtu+tcp|rtu PORT MAP

MAP is JSON: {"1": {"holding": {"100": [17254, 0]}, "late": 100}}. A register that is not in it gives exception 2,
and a unit that is not in it stays silent. The second read at `late` is answered after a second and a half.
It prints `serving`, and a line for each read that is asked for and each write that is taken.
"""

import asyncio
import json
import sys
import time
from typing import Any

from pymodbus import FramerType
from pymodbus.pdu import ModbusPdu
from pymodbus.server import ModbusSerialServer, ModbusTcpServer
from pymodbus.simulator import DataType, SimData, SimDevice

READS = (1, 2, 3, 4)


def unit(number: str, layout: dict[str, Any]) -> SimDevice:
    reads_of_late = 0

    def bits(table: str) -> list[SimData]:
        runs = layout.get(table, {}).items()
        return [SimData(int(at), values=[bool(bit) for bit in run], datatype=DataType.BITS) for at, run in runs]

    def registers(table: str) -> list[SimData]:
        return [SimData(int(at), values=run, datatype=DataType.REGISTERS) for at, run in layout.get(table, {}).items()]

    async def on_access(function: int, _start: int, address: int, _count: int, _held: list[int], written: Any) -> None:
        nonlocal reads_of_late
        if written is not None:
            print(f"write {number} f{function} {address} {[int(value) for value in written]}", flush=True)
        elif address == layout.get("late"):
            reads_of_late += 1
            if reads_of_late == 2:
                # It blocks the whole server, as a slow device answers nothing else meanwhile.
                time.sleep(1.5)  # noqa: ASYNC251

    tables = (bits("coil"), bits("discrete"), registers("holding"), registers("input"))
    return SimDevice(int(number), tables, action=on_access)


def show_read(is_sending: bool, pdu: ModbusPdu) -> ModbusPdu:
    if not is_sending and pdu.function_code in READS:
        print(f"read {pdu.dev_id} {pdu.address} {pdu.count}", flush=True)
    return pdu


async def serve(mode: str, port: str, layouts: dict[str, Any]) -> None:
    units = [unit(number, layout) for number, layout in layouts.items()]
    common: dict[str, Any] = {
        "framer": FramerType.SOCKET if mode == "tcp" else FramerType.RTU,
        "ignore_missing_devices": True,
        "trace_pdu": show_read,
    }
    server: ModbusSerialServer | ModbusTcpServer
    if mode == "rtu":
        server = ModbusSerialServer(units, port=port, **common)
    else:
        server = ModbusTcpServer(units, address=("127.0.0.1", int(port)), **common)
    await server.serve_forever(background=True)
    print("serving", flush=True)
    await server.serving


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1], sys.argv[2], json.loads(sys.argv[3])))
