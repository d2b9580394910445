"""Modbus units served by pymodbus, for the black-box tests.

Usage: units.py tcp|rtu+tcp|rtu PORT MAP

MAP is JSON: {"1": {"holding": {"100": [17254, 0]}, "late": 100}}. An address that is not in it gives exception 2,
and a unit that is not in it stays silent. The second read at `late` is answered after a second and a half.
It prints `serving`, and a line for each read and write.
"""

import asyncio
import json
import sys
import time
from typing import Any

from pymodbus import Framer
from pymodbus.datastore import ModbusServerContext, ModbusSlaveContext, ModbusSparseDataBlock
from pymodbus.server import ModbusSerialServer, ModbusTcpServer

TABLES = {"co": "coil", "di": "discrete", "hr": "holding", "ir": "input"}


class Unit(ModbusSlaveContext):
    def __init__(self, number: str, layout: dict[str, Any]) -> None:
        blocks = {
            key: ModbusSparseDataBlock({int(address): words for address, words in layout.get(table, {}).items()})
            for key, table in TABLES.items()
        }
        super().__init__(zero_mode=True, **blocks)
        self.number = number
        self.late = layout.get("late")
        self.reads_of_late = 0

    def getValues(self, fc_as_hex: int, address: int, count: int = 1) -> Any:
        if fc_as_hex <= 4:
            print(f"read {self.number} {address} {count}", flush=True)
        if address == self.late:
            self.reads_of_late += 1
            if self.reads_of_late == 2:
                time.sleep(1.5)
        return super().getValues(fc_as_hex, address, count)

    def setValues(self, fc_as_hex: int, address: int, values: Any) -> None:
        print(f"write {self.number} f{fc_as_hex} {address} {[int(value) for value in values]}", flush=True)
        super().setValues(fc_as_hex, address, values)


async def serve(mode: str, port: str, layouts: dict[str, Any]) -> None:
    units = {int(number): Unit(number, layout) for number, layout in layouts.items()}
    context = ModbusServerContext(slaves=units, single=False)
    server: ModbusSerialServer | ModbusTcpServer
    if mode == "rtu":
        server = ModbusSerialServer(context, framer=Framer.RTU, port=port, ignore_missing_slaves=True)
    else:
        framer = Framer.SOCKET if mode == "tcp" else Framer.RTU
        server = ModbusTcpServer(context, framer=framer, address=("127.0.0.1", int(port)), ignore_missing_slaves=True)
    assert await server.listen()
    print("serving", flush=True)
    await server.serving


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1], sys.argv[2], json.loads(sys.argv[3])))
