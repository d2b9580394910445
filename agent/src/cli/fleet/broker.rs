//! How the `fleet` commands reach their broker.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use weirgate_core::Secret;
use weirgate_core::settings::{self, Findings, Node, SourceFile};
use weirgate_mqtt::Connection;

use crate::cli::wrong_call;
use crate::fleet::SigningKey;
use crate::fleet::operator::{Operator, Publisher};
use crate::fleet::protocol::{DEFAULT_PREFIX, Topics};

const PASSWORD_VARIABLE: &str = "WEIRGATE_FLEET_PASSWORD";

#[derive(clap::Args)]
#[command(next_help_heading = "Broker")]
pub struct Broker {
    /// The fleet's broker, as in mqtts://broker.example
    #[arg(long, global = true, env = "WEIRGATE_FLEET_URL", hide_env_values = true)]
    url: Option<String>,
    /// The private key to sign with
    #[arg(long, global = true, env = "WEIRGATE_FLEET_KEY")]
    key: Option<PathBuf>,
    /// What the fleet's topics start with
    #[arg(long, global = true, env = "WEIRGATE_FLEET_PREFIX", default_value = DEFAULT_PREFIX)]
    prefix: Topics,
    /// The name to log in with; the password is in WEIRGATE_FLEET_PASSWORD or a file
    #[arg(long, global = true, env = "WEIRGATE_FLEET_USERNAME")]
    username: Option<String>,
    /// A file that holds the password
    #[arg(long, global = true, env = "WEIRGATE_FLEET_PASSWORD_FILE", value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// The authorities to trust, instead of the system's
    #[arg(long, global = true, env = "WEIRGATE_FLEET_TLS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// A client certificate
    #[arg(long, global = true, env = "WEIRGATE_FLEET_TLS_CERT", value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// The client certificate's key
    #[arg(long, global = true, env = "WEIRGATE_FLEET_TLS_KEY", value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// [default: weirgate-operator- and a random number]
    #[arg(long, global = true, env = "WEIRGATE_FLEET_CLIENT_ID", value_name = "ID")]
    client_id: Option<String>,
    /// 5 or 3.1.1
    #[arg(long, global = true, env = "WEIRGATE_FLEET_MQTT_VERSION", default_value = "5", value_name = "VERSION")]
    mqtt_version: String,
}

impl Broker {
    pub async fn operator(&self) -> Result<Operator> {
        Operator::connect(self.connection().map_err(wrong_call)?, self.prefix.clone()).await
    }

    pub async fn publisher(&self) -> Result<Publisher> {
        let path = self.key.as_deref().context("name the private key with --key, or in WEIRGATE_FLEET_KEY");
        let key = path.and_then(SigningKey::read).map_err(wrong_call)?;
        Ok(Publisher { key, operator: self.operator().await? })
    }

    /// Read as a flow's would be, for the same defaults and checks.
    fn connection(&self) -> Result<Connection> {
        let url = self.url.as_ref().context("name the broker with --url, or in WEIRGATE_FLEET_URL")?;
        let has_tls = self.tls_ca.is_some() || self.tls_cert.is_some() || self.tls_key.is_some();
        let random_id = || format!("weirgate-operator-{:08x}", fastrand::u32(..));
        let written = json!({
            "url": url,
            "tls": has_tls.then(|| json!({ "ca": self.tls_ca, "cert": self.tls_cert, "key": self.tls_key })),
            "client_id": self.client_id.clone().unwrap_or_else(random_id),
            "username": self.username,
            "password_file": self.password_file,
            "version": self.mqtt_version,
            "session_expiry": "0s",
        });
        let mut findings = Findings::default();
        let node = Node::parse(&SourceFile::new("", written.to_string())).map_err(|mistake| findings.push(mistake));
        let connection = node.ok().and_then(|node| settings::read_checked::<Connection>(&node, &mut findings));
        // A finding would show its whole line, with any password in the address.
        let mistake = findings.all().first().map(|it| format!("{}; {}", it.message, it.help)).unwrap_or_default();
        let mut connection = connection.context(mistake)?;
        connection.password = std::env::var(PASSWORD_VARIABLE).ok().map(Secret::new);
        let has_two = connection.password.is_some() && connection.password_file.is_some();
        ensure!(!has_two, "there are two passwords; keep either --password-file or {PASSWORD_VARIABLE}");
        Ok(connection)
    }
}
