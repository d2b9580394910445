//! A real ZooKeeper on loopback, set up and started as the recipe in configs/cluster does it.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use tempfile::TempDir;
use zookeeper_client::{Client, SaslOptions};

use crate::support::{PATIENCE, Server, free_port, program, recipe, wait_for};

pub const PASSWORD: &str = "AGENT-PASSWORD";
const SERVERS: &str = "server.1=gw-1:2888:3888\nserver.2=gw-2:2888:3888\nserver.3=gw-3:2888:3888\n";

pub struct ZooKeeper {
    server: Option<Server>,
    folder: TempDir,
    pub port: u16,
}

impl ZooKeeper {
    /// A server by itself, not yet started.
    pub fn alone(tick_millis: u32) -> Self {
        Self::configured(&[(SERVERS, ""), ("tickTime=1000", &format!("tickTime={tick_millis}"))])
    }

    /// Three that elect a leader, not yet started.
    pub fn ensemble() -> [Self; 3] {
        let servers: String =
            (1..=3).map(|id| format!("server.{id}=127.0.0.1:{}:{}\n", free_port(), free_port())).collect();
        [1, 2, 3].map(|id| {
            let server = Self::configured(&[(SERVERS, &servers)]);
            fs::write(server.folder.path().join("data/myid"), id.to_string()).unwrap();
            server
        })
    }

    fn configured(changes: &[(&str, &str)]) -> Self {
        let (folder, port) = (TempDir::new().unwrap(), free_port());
        let (data, address) = (folder.path().join("data"), format!("clientPortAddress=127.0.0.1\nclientPort={port}"));
        let own = [("clientPort=2181", address.as_str()), ("/var/lib/zookeeper", data.to_str().unwrap())];
        fs::create_dir(&data).unwrap();
        fs::write(folder.path().join("zoo.cfg"), recipe("cluster/zoo.cfg", &[changes, &own].concat())).unwrap();
        fs::write(folder.path().join("jaas.conf"), recipe("cluster/jaas.conf", &[])).unwrap();
        Self { server: None, folder, port }
    }

    pub fn start(&mut self) -> &mut Self {
        let unit = recipe(
            "cluster/zookeeper.service",
            &[("/etc/zookeeper/conf", self.folder.path().to_str().unwrap()), ("\\\n", "")],
        );
        let arguments = unit.lines().find_map(|line| line.strip_prefix("ExecStart=/usr/bin/java")).unwrap();
        let mut java = Command::new(program("java"));
        self.server = Some(Server::start(java.args(arguments.split_whitespace()), &self.folder.path().join("log")));
        self
    }

    pub fn kill(&mut self) -> &mut Self {
        self.server = None;
        self
    }

    pub fn wipe(&mut self) -> &mut Self {
        fs::remove_dir_all(self.folder.path().join("data/version-2")).unwrap();
        self
    }

    /// All that it has stored, as text.
    pub fn files(&self) -> String {
        let files = fs::read_dir(self.folder.path().join("data/version-2")).unwrap().flatten();
        files.map(|file| String::from_utf8_lossy(&fs::read(file.path()).unwrap()).into_owned()).collect()
    }

    /// A line of its own report: `Zxid`, which each write raises, `Received` or `Mode`.
    pub fn figure(&self, name: &str) -> String {
        wait_for("ZooKeeper serves", || {
            let (mut socket, mut report) = (TcpStream::connect(("127.0.0.1", self.port)).ok()?, String::new());
            socket.set_read_timeout(Some(PATIENCE / 20)).ok()?;
            socket.write_all(b"srvr").and_then(|()| socket.read_to_string(&mut report)).ok()?;
            report.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(": ")?.into()))
        })
    }

    /// Does `work` as the agents' user, once the server answers.
    pub fn with_client<T>(&self, work: impl AsyncFnOnce(&Client) -> anyhow::Result<T>) -> T {
        let (system, address) = (actix::System::new(), format!("127.0.0.1:{}", self.port));
        self.figure("Mode");
        let connect = || {
            let connector = Client::connector().with_sasl(SaslOptions::digest_md5("weirgate", PASSWORD));
            system.block_on(connector.with_session_timeout(PATIENCE).connect(&address)).ok()
        };
        system.block_on(work(&wait_for("ZooKeeper takes a client", connect))).unwrap()
    }

    /// Waits until a position has been written in a later transaction than `after`, and gives that.
    pub fn wait_for_position(&self, after: i64) -> i64 {
        let wait = async |client: &Client| {
            for _ in 0..20 {
                for name in client.list_children("/weirgate/plant/positions").await.ok()? {
                    let written = client.check_stat(&format!("/weirgate/plant/positions/{name}")).await.ok()??.mzxid;
                    if written > after {
                        return Some(written);
                    }
                }
                tokio::time::sleep(std::time::Duration::from_millis(100)).await;
            }
            None
        };
        wait_for("a position is written", || self.with_client(async |client| Ok(wait(client).await)))
    }
}
