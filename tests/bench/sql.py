#!/usr/bin/env python3
"""Times a copy of a million rows of mixed types beside each server's own tools, all with default settings.

Usage: tests/bench/sql.py target/release/weirgate [ROUNDS]
"""

import os
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROWS = 1_000_000
# Neither server will run as root.
OWNER = 65534 if os.geteuid() == 0 else None
POSTGRES = max(Path("/usr/lib/postgresql").glob("*/bin/initdb")).parent
COLUMNS = (
    "id BIGINT PRIMARY KEY, device VARCHAR(20), seen {time}, day DATE, level DOUBLE PRECISION, price DECIMAL(14, 4), "
    "pieces INT, is_on BOOLEAN, note TEXT, raw {bytes}"
)
ROW = (
    "n, concat('pump-', n % 1000), {time}, {day}, sqrt(n), n * 1.0625, n % 5000, n % 3 = 0, "
    "CASE WHEN n % 10 > 0 THEN concat('batch ', md5(concat(n))) END, {bytes}"
)


@dataclass
class Server:
    name: str
    pid: int
    url: str
    # A shell command that takes a database, and SQL on its input.
    client: str
    # Copies `source.t` to `target.t` with the server's own tools.
    pipe: str
    checksum: str

    def run(self, database: str, sql: str) -> str:
        command = f"{self.client} {database}"
        return subprocess.run(command, shell=True, input=sql, text=True, stdout=subprocess.PIPE, check=True).stdout

    def cpu_seconds(self) -> float:
        """With that of its children which have ended."""
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def serving(folder: Path, setup: str, command: str, probe: str) -> Iterator[int]:
    quiet = {"cwd": folder, "user": OWNER, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    subprocess.run(setup.split(), check=True, **quiet)
    with subprocess.Popen(command.split(), **quiet) as process:
        try:
            while subprocess.run(probe, shell=True, input=b"", capture_output=True, check=False).returncode != 0:
                if process.poll() is not None:
                    sys.exit(f"this has failed: {command}")
                time.sleep(0.1)
            yield process.pid
        finally:
            process.send_signal(signal.SIGTERM)


@contextmanager
def postgres(folder: Path) -> Iterator[Server]:
    port = free_port()
    client = f"{POSTGRES}/psql -XqAt -vON_ERROR_STOP=1 -h127.0.0.1 -p{port} -Uadmin"
    setup = f"{POSTGRES}/initdb -D postgres -U admin -A trust -E UTF8 --no-locale"
    command = f"{POSTGRES}/postgres -D postgres -h 127.0.0.1 -p {port} -k {folder}"
    with serving(folder, setup, command, f"{client} postgres") as pid:
        pipe = rf"{client} source -c '\copy t to stdout' | {client} target -c '\copy t from stdin'"
        checksum = "SELECT count(*), sum(hashtext(t::text)) FROM t"
        server = Server("PostgreSQL", pid, f"postgres://admin@127.0.0.1:{port}", client, pipe, checksum)
        row = ROW.format(
            time="'2027-01-08Z'::timestamptz + n * interval '1.000003 s'",
            day="'2000-01-01'::date + n % 9000",
            bytes="decode(left(md5(concat(n)), 16), 'hex')",
        )
        columns = COLUMNS.format(time="TIMESTAMPTZ", bytes="BYTEA")
        fill(server, "postgres", columns, f"{row} FROM generate_series(1, {ROWS}) AS n; VACUUM ANALYZE; CHECKPOINT")
        yield server


@contextmanager
def mariadb(folder: Path) -> Iterator[Server]:
    port = free_port()
    login, data = f"--no-defaults -h127.0.0.1 -P{port} -uroot", f"--no-defaults --datadir={folder}/mariadb"
    setup = f"mariadb-install-db {data} --auth-root-authentication-method=normal"
    options = f"--bind-address=127.0.0.1 --port={port} --socket={folder}/socket --character-set-server=utf8mb4"
    with serving(folder, setup, f"/usr/sbin/mariadbd {data} {options}", f"mariadb {login}") as pid:
        pipe = f"mariadb-dump {login} source t | mariadb {login} target"
        url = f"mysql://root@127.0.0.1:{port}"
        server = Server("MariaDB", pid, url, f"mariadb {login} -BN", pipe, "CHECKSUM TABLE t")
        row = ROW.format(
            time="TIMESTAMP '2027-01-08 00:00:00' + INTERVAL n * 1000003 MICROSECOND",
            day="DATE '2000-01-01' + INTERVAL n % 9000 DAY",
            bytes="unhex(left(md5(n), 16))",
        )
        columns = COLUMNS.format(time="TIMESTAMP(6) NULL", bytes="VARBINARY(16)")
        fill(server, "mysql", columns, f"{row} FROM (SELECT seq AS n FROM seq_1_to_{ROWS}) AS numbers")
        yield server


def fill(server: Server, own_database: str, columns: str, rows: str) -> None:
    for database in ("source", "target"):
        server.run(own_database, f"CREATE DATABASE {database}")
        server.run(database, f"CREATE TABLE t ({columns})")
    server.run("source", f"INSERT INTO t SELECT {rows}")


def measure(server: Server, command: str, folder: Path, expected: str) -> tuple[float, float, float, float]:
    """Gives the seconds, the CPU seconds of the command and of the server, and the command's peak memory in MiB."""
    server.run("target", "TRUNCATE t")
    shutil.rmtree(folder / "data", ignore_errors=True)
    began, spent = time.monotonic(), server.cpu_seconds()
    process = subprocess.Popen(command, shell=True, cwd=folder)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.monotonic() - began
    # PostgreSQL's processes count once they have ended.
    time.sleep(0.3)
    spent = server.cpu_seconds() - spent
    if status != 0 or server.run("target", server.checksum).removeprefix("target") != expected:
        sys.exit(f"the copy differs after: {command}")
    return seconds, usage.ru_utime + usage.ru_stime, spent, usage.ru_maxrss / 1024


def compare(server: Server, agent: Path, folder: Path, rounds: int) -> None:
    (folder / "flow.yaml").write_text(
        f"processors:\n  rows: {{type: sql_in, url: '{server.url}/source', table: t}}\n"
        f"  copy: {{type: sql_out, from: rows, url: '{server.url}/target', table: t}}\n"
    )
    commands = {"own tools": server.pipe, "Weirgate": f"exec {agent} run --data-dir data --log-level error"}
    expected = server.run("source", server.checksum).removeprefix("source")
    runs = [{name: measure(server, it, folder, expected) for name, it in commands.items()} for _ in range(rounds)]
    medians = {name: [statistics.median(it) for it in zip(*(run[name] for run in runs))] for name in commands}
    for name, (seconds, client, spent, memory) in medians.items():
        cpu = f"CPU {client:5.2f} s in the client and {spent:5.2f} s in the server"
        print(f"{server.name:10} {name:9} {seconds:6.2f} s, {cpu}, {memory:3.0f} MiB")
    print(f"{server.name:10} ratio     {medians['Weirgate'][0] / medians['own tools'][0]:6.2f}", flush=True)


def main() -> None:
    agent, rounds = Path(sys.argv[1]).resolve(), int(sys.argv[2]) if sys.argv[2:] else 3
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, OWNER or -1, -1)
        for start in (postgres, mariadb):
            with start(Path(folder)) as server:
                compare(server, agent, Path(folder), rounds)


if __name__ == "__main__":
    main()
