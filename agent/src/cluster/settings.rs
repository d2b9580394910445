//! The `cluster` part of agent.yaml.

use std::net::IpAddr;

use schemars::JsonSchema;
use serde::Deserialize;
use weirgate_core::settings::Objections;
use weirgate_core::{FilePath, Period, Secret};
use weirgate_net::dial;

use crate::identity;

const DEFAULT_PORT: u16 = 2181;

/// Makes this agent one of several that run the same flow.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ClusterSettings {
    /// The same on each node. Clusters with different names can share one ZooKeeper.
    pub name: String,
    /// Its servers, as in `zk1:2181,zk2:2181,zk3:2181`.
    zookeeper: Vec<String>,
    /// The name to log in with, by SASL DIGEST-MD5. ZooKeeper lets only this user at the cluster's data.
    #[serde(default = "default_username")]
    pub username: String,
    /// The same on each node. It also encrypts what they keep in ZooKeeper, and what they tell each other.
    pub password: Option<Secret>,
    /// A file that holds the password. It is read again for each session.
    pub password_file: Option<FilePath>,
    /// How long ZooKeeper waits for a silent node before its roles go to another.
    #[serde(default = "default_timeout")]
    pub timeout: Period,
    /// A node that has been away for this long is taken off the list. It joins again if it returns.
    #[serde(default = "default_remove_after")]
    pub remove_after: Period,
}

fn default_username() -> String {
    "weirgate".into()
}

fn default_timeout() -> Period {
    Period::seconds(10)
}

fn default_remove_after() -> Period {
    Period::seconds(7 * 86_400)
}

impl ClusterSettings {
    fn servers(&self) -> impl Iterator<Item = Result<(String, Option<u16>), &'static str>> {
        let written = self.zookeeper.iter().flat_map(|list| list.split(',')).map(str::trim);
        written.filter(|server| !server.is_empty()).map(dial::host_and_port)
    }

    pub fn addresses(&self) -> String {
        let address = |(host, port): (String, Option<u16>)| dial::authority(&host, port.unwrap_or(DEFAULT_PORT));
        self.servers().flatten().map(address).collect::<Vec<_>>().join(",")
    }

    pub fn check(&self, objections: &mut Objections) {
        if !identity::is_valid(&self.name) || self.name.starts_with('.') {
            let help = "use up to 64 letters, digits, `.`, `_` and `-`, and no `.` in front";
            objections.error("cluster.name", "this name cannot be part of a topic or a path", help);
        }
        if self.servers().next().is_none() || self.servers().any(|server| server.is_err()) {
            let help = "write hosts and ports alone, as in zk1:2181,zk2:2181,zk3:2181";
            objections.error("cluster.zookeeper", "this is no list of servers", help);
        }
        if !(Period::seconds(1)..=Period::seconds(600)).contains(&self.timeout) {
            objections.error("cluster.timeout", "this is out of range", "write a time from 1s to 10m");
        }
        if self.password.is_some() && self.password_file.is_some() {
            let help = "keep either `password` or `password_file`";
            objections.error("cluster.password_file", "there are two passwords", help);
        }
    }

    pub fn is_open_to_others(&self) -> bool {
        let is_local =
            |(host, _): (String, _)| host == "localhost" || host.parse().is_ok_and(|it: IpAddr| it.is_loopback());
        self.password.is_none() && self.password_file.is_none() && !self.servers().flatten().all(is_local)
    }
}
