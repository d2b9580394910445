"""A copy of rows of mixed types within a database server, beside the server's own tools. All have default settings."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rig import Baseline, Group, Rig, Row, free_port, wait_until

# Neither server will run as root.
OWNER = 65534 if os.geteuid() == 0 else None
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
    url: str
    # A shell command that takes a database, and SQL on its input.
    client: str
    # Copies `source.t` to `target.t` with the server's own tools.
    pipe: str
    checksum: str

    def run(self, database: str, sql: str) -> str:
        command = f"{self.client} {database}"
        return subprocess.run(command, shell=True, input=sql, text=True, stdout=subprocess.PIPE, check=True).stdout


def serve(rig: Rig, setup: str, command: str, client: str) -> None:
    folder = rig.cleanup.enter_context(tempfile.TemporaryDirectory())
    os.chown(folder, OWNER or -1, -1)

    def start(line: str) -> subprocess.Popen[bytes]:
        words, quiet = line.replace("FOLDER", folder).split(), subprocess.DEVNULL
        return subprocess.Popen(words, cwd=folder, user=OWNER, stdout=quiet, stderr=quiet)

    def answers() -> bool:
        return subprocess.run(client.split(), input=b"", capture_output=True, check=False).returncode == 0

    if start(setup).wait() != 0:
        sys.exit(f"this has failed: {setup}")
    rig.cleanup.callback(rig.cleanup.enter_context(start(command)).terminate)
    wait_until(f"this answers: {client}", answers)


def postgres(rig: Rig, count: int) -> Server:
    port, programs = free_port(), max(Path("/usr/lib/postgresql").glob("*/bin/initdb")).parent
    client = f"{programs}/psql -XqAt -vON_ERROR_STOP=1 -h127.0.0.1 -p{port} -Uadmin"
    setup = f"{programs}/initdb -D postgres -U admin -A trust -E UTF8 --no-locale"
    serve(rig, setup, f"{programs}/postgres -D postgres -h 127.0.0.1 -p {port} -k FOLDER", f"{client} postgres")
    pipe = rf"{client} source -c '\copy t to stdout' | {client} target -c '\copy t from stdin'"
    checksum = "SELECT count(*), sum(hashtext(t::text)) FROM t"
    server = Server(f"postgres://admin@127.0.0.1:{port}", client, pipe, checksum)
    row = ROW.format(
        time="'2027-01-08Z'::timestamptz + n * interval '1.000003 s'",
        day="'2000-01-01'::date + n % 9000",
        bytes="decode(left(md5(concat(n)), 16), 'hex')",
    )
    columns = COLUMNS.format(time="TIMESTAMPTZ", bytes="BYTEA")
    fill(server, "postgres", columns, f"{row} FROM generate_series(1, {count}) AS n; VACUUM ANALYZE; CHECKPOINT")
    return server


def mariadb(rig: Rig, count: int) -> Server:
    port = free_port()
    login, data = f"--no-defaults -h127.0.0.1 -P{port} -uroot", "--no-defaults --datadir=FOLDER/mariadb"
    setup = f"mariadb-install-db {data} --auth-root-authentication-method=normal"
    options = f"--bind-address=127.0.0.1 --port={port} --socket=FOLDER/socket --character-set-server=utf8mb4"
    serve(rig, setup, f"/usr/sbin/mariadbd {data} {options}", f"mariadb {login}")
    pipe = f"mariadb-dump {login} source t | mariadb {login} target"
    server = Server(f"mysql://root@127.0.0.1:{port}", f"mariadb {login} -BN", pipe, "CHECKSUM TABLE t")
    row = ROW.format(
        time="TIMESTAMP '2027-01-08 00:00:00' + INTERVAL n * 1000003 MICROSECOND",
        day="DATE '2000-01-01' + INTERVAL n % 9000 DAY",
        bytes="unhex(left(md5(n), 16))",
    )
    columns = COLUMNS.format(time="TIMESTAMP(6) NULL", bytes="VARBINARY(16)")
    fill(server, "mysql", columns, f"{row} FROM (SELECT seq AS n FROM seq_1_to_{count}) AS numbers")
    return server


def fill(server: Server, own_database: str, columns: str, rows: str) -> None:
    for database in ("source", "target"):
        server.run(own_database, f"CREATE DATABASE {database}")
        server.run(database, f"CREATE TABLE t ({columns})")
    server.run("source", f"INSERT INTO t SELECT {rows}")


def check_and_clear(server: Server) -> None:
    if len({server.run(database, server.checksum).removeprefix(database) for database in ("source", "target")}) > 1:
        sys.exit(f"the copy differs in {server.url}")
    server.run("target", "TRUNCATE t")


def copying(start: Callable[[Rig, int], Server], rig: Rig, times: int) -> Iterator[Row]:
    if not rig.wants(name := f"{start.__name__}/copy"):
        return
    server = start(rig, count := 100_000 * times)
    own_tools = Baseline("the server's tools", rig.start("sh", "-c", server.pipe).until_ended().seconds)
    check_and_clear(server)
    reader = f"rows: {{type: sql_in, url: '{server.url}/source', table: t}}"
    cost = rig.job([reader, f"copy: {{type: sql_out, from: rows, url: '{server.url}/target', table: t}}"])
    check_and_clear(server)
    yield Row(name, count, cost, own_tools)


GROUPS: list[Group] = [partial(copying, postgres), partial(copying, mariadb)]
