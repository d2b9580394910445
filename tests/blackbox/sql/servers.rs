//! A real PostgreSQL and a real MariaDB on loopback. The tests that run at the same time share them.
//!
//! `admin` needs no password. TLS is offered, with a certificate from the server's own authority.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::TempDir;

use super::Brand;
use crate::support::{Authority, LOOPBACK, Ran, Server, free_port, program, wait_until};

/// Neither server will run as root.
const NOBODY: u32 = 65_534;

pub struct Instance {
    brand: Brand,
    pub port: u16,
    pub authority: Authority,
    server: Option<Server>,
    pub folder: TempDir,
}

impl Instance {
    pub fn shared(brand: Brand) -> Arc<Self> {
        static RUNNING: [Mutex<Weak<Instance>>; 2] = [const { Mutex::new(Weak::new()) }; 2];
        let mut running = RUNNING[usize::from(brand == Brand::Mariadb)].lock().unwrap_or_else(PoisonError::into_inner);
        let instance = running.upgrade().unwrap_or_else(|| Arc::new(Self::start(brand)));
        *running = Arc::downgrade(&instance);
        instance
    }

    fn start(brand: Brand) -> Self {
        let (folder, authority) = (TempDir::new().unwrap(), Authority::new());
        let mut instance = Self { brand, port: free_port(), authority, server: None, folder };
        instance.authority.issue("server", LOOPBACK);
        for name in ["server.crt", "server.key"] {
            let copy = instance.folder.path().join(name);
            fs::write(&copy, instance.authority.read(name)).unwrap();
            fs::set_permissions(&copy, fs::Permissions::from_mode(0o600)).unwrap();
            hand_over(&copy);
        }
        hand_over(instance.folder.path());
        let mut command = if brand == Brand::Postgres { instance.postgres() } else { instance.mariadb() };
        instance.server = Some(Server::start(&mut command, &instance.folder.path().join("log")));
        let own = if brand == Brand::Postgres { "postgres" } else { "mysql" };
        wait_until("the server answers", || instance.client(own).output().unwrap().status.success());
        instance
    }

    fn postgres(&self) -> Command {
        let folder = self.folder.path().display();
        succeed(self.command(postgres_program("initdb"), "-D data -U admin -A trust -E UTF8 --no-locale --no-sync"));
        let rules = "local all all trust\nhost all admin 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n";
        fs::write(self.folder.path().join("data/pg_hba.conf"), rules).unwrap();
        // A zone other than UTC, which must make no difference.
        let options = format!(
            "-D data -h 127.0.0.1 -p {} -k {folder} -F -c TimeZone=Asia/Tokyo -c DateStyle=German -c autovacuum=off \
             -c ssl=on -c ssl_cert_file={folder}/server.crt -c ssl_key_file={folder}/server.key",
            self.port
        );
        self.command(postgres_program("postgres"), &options)
    }

    fn mariadb(&self) -> Command {
        let folder = self.folder.path().display();
        let common = format!("--no-defaults --datadir={folder}/data --tmpdir={folder} --innodb-log-file-size=32M");
        succeed(self.command(program("mariadb-install-db"), &format!("{common} --skip-test-db")));
        fs::write(
            self.folder.path().join("init"),
            "CREATE USER admin;\nGRANT ALL ON *.* TO admin WITH GRANT OPTION;\n",
        )
        .unwrap();
        // Not strict either, which must make no difference.
        let options = format!(
            "{common} --bind-address=127.0.0.1 --port={} --socket={folder}/socket --init-file={folder}/init \
             --character-set-server=utf8mb4 --default-time-zone=+09:00 --sql-mode= --innodb-flush-log-at-trx-commit=2 \
             --max-allowed-packet=80M \
             --ssl-cert={folder}/server.crt --ssl-key={folder}/server.key",
            self.port
        );
        self.command(program("mariadbd"), &options)
    }

    fn command(&self, program: PathBuf, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command.args(arguments.split(' ')).current_dir(&self.folder);
        if geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    /// The server's own client, which reads SQL from its input and prints a line a row, in UTC.
    pub fn client(&self, database: &str) -> Command {
        let mut client = Command::new(match self.brand {
            Brand::Postgres => postgres_program("psql"),
            _ => program("mariadb"),
        });
        match self.brand {
            Brand::Postgres => client.args(["-XqAt", "-F\t", "-Pnull=NULL", "-vON_ERROR_STOP=1", "-Uadmin", "-p"]),
            _ => client
                .args([
                    "--no-defaults",
                    "-BNrn",
                    "--default-character-set=utf8mb4",
                    "--init-command=SET time_zone = '+00:00'",
                ])
                .args(["-uadmin", "-P"]),
        };
        client.args([&self.port.to_string(), "-h127.0.0.1", database]);
        client.envs([("PGTZ", "UTC"), ("PGDATESTYLE", "ISO"), ("PGSSLMODE", "disable"), ("PGCLIENTENCODING", "UTF8")]);
        client
    }
}

impl Drop for Instance {
    /// A PostgreSQL that is killed leaves its shared memory behind.
    fn drop(&mut self) {
        let file = self.folder.path().join("data/postmaster.pid");
        let pid = fs::read_to_string(&file).ok().and_then(|text| Pid::from_raw(text.lines().next()?.parse().ok()?));
        if pid.is_some_and(|pid| kill_process(pid, Signal::QUIT).is_ok()) && !std::thread::panicking() {
            wait_until("the server has stopped", || !file.exists());
        }
    }
}

fn hand_over(path: &Path) {
    if geteuid().is_root() {
        chown(path, Some(NOBODY), Some(NOBODY)).unwrap();
    }
}

fn succeed(mut command: Command) {
    let ran = Ran::of(&mut command);
    assert_eq!(ran.code, Some(0), "{ran:?}");
}

/// Debian keeps these off the PATH, in a folder for each version.
fn postgres_program(name: &str) -> PathBuf {
    program("pg_ctlcluster");
    let versions = fs::read_dir("/usr/lib/postgresql").unwrap().map(|entry| entry.unwrap().path().join("bin"));
    versions.filter(|folder| folder.join("initdb").exists()).max().expect("PostgreSQL is installed").join(name)
}
