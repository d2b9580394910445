//! Opens a socket to a broker. Credentials are read afresh each time, so renewed ones need no restart.

use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::ClientConfig;
use tokio_rustls::rustls::pki_types::ServerName;
use weirgate_core::Period;
use weirgate_net::{read_credential, tls};

use super::Shared;
use crate::{Address, Connection, topic};

/// The kernel keeps little more than this unsent, so that a slow link shows as slow writes and not as silence.
const UNSENT_BYTES: u32 = 64 << 10;

pub trait Socket: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Socket for T {}

#[derive(Default)]
pub struct Dialer {
    /// The last TLS settings that loaded, which serve while files are half replaced.
    last_good: Option<Arc<ClientConfig>>,
}

impl Dialer {
    /// Gives the socket and the password.
    pub async fn dial(&mut self, link: &Shared, address: &Address) -> Result<(Box<dyn Socket>, String)> {
        let limit = link.settings.keep_alive.0;
        let socket = tokio::time::timeout(limit, self.open(link, address)).await;
        Ok((socket.map_err(|_| anyhow!("no answer in {}", Period(limit)))??, password(&link.settings)?))
    }

    async fn open(&mut self, link: &Shared, address: &Address) -> Result<Box<dyn Socket>> {
        let settings = link.settings.tls.clone().unwrap_or_default();
        if address.tls && self.last_good.is_none() {
            // A bad file should be reported even while the network is down.
            self.last_good = Some(tls::load(&settings)?);
        }
        let socket = TcpStream::connect((address.host.as_str(), address.port)).await?;
        socket.set_nodelay(true)?;
        // An old kernel lacks the option, and works without it.
        _ = socket2::SockRef::from(&socket).set_tcp_notsent_lowat(UNSENT_BYTES);
        let Some(config) = self.last_good.as_mut().filter(|_| address.tls) else { return Ok(Box::new(socket)) };
        match tls::load(&settings) {
            Ok(fresh) => *config = fresh,
            Err(error) => link.client.borrow().report(&format!("{error:#}; the files as last read are used instead")),
        }
        let name = ServerName::try_from(settings.server_name.unwrap_or_else(|| address.host.clone()))?;
        let secured = TlsConnector::from(config.clone()).connect(name, socket).await.map_err(|error| {
            anyhow!(
                tls::explain(&error, "broker", "mqtt://")
                    .unwrap_or_else(|| format!("the TLS handshake failed ({error}); is this a TLS port?"))
            )
        })?;
        Ok(Box::new(secured))
    }
}

fn password(settings: &Connection) -> Result<String> {
    let password = match (&settings.password, &settings.password_file) {
        (Some(password), _) => password.expose().to_owned(),
        (None, Some(path)) => read_credential(path)?.trim_end_matches(['\r', '\n']).to_owned(),
        (None, None) => String::new(),
    };
    ensure!(password.len() <= topic::MAX_TEXT, "the password has more than the 65,535 bytes that MQTT allows");
    Ok(password)
}
