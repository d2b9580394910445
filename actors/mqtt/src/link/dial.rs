//! Opens a socket to a broker. Credentials are read afresh each time, so renewed ones need no restart.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::rustls::{ClientConfig, HandshakeKind};
use weirgate_core::{FilePath, Period};
use weirgate_net::{read_credential, tls};

use super::Shared;
use crate::{Address, Connection, Tls, topic};

/// The kernel keeps little more than this unsent, so that a slow link shows as slow writes and not as silence.
const UNSENT_BYTES: u32 = 64 << 10;

/// The system's authorities are read again after this long.
const TLS_SHELF_LIFE: Duration = Duration::from_secs(86_400);

pub trait Socket: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Socket for T {}

#[derive(Default)]
pub struct Dialer {
    /// The last TLS settings that loaded, which serve while files are half replaced.
    last_good: Option<Loaded>,
}

/// It is kept while its files are unchanged, since it holds the tickets that resume a session.
struct Loaded {
    config: Arc<ClientConfig>,
    files: Vec<Vec<u8>>,
    at: Instant,
}

impl Dialer {
    /// Gives the socket and the password.
    pub async fn dial(&mut self, link: &Shared, address: &Address) -> Result<(Box<dyn Socket>, String)> {
        let limit = link.settings.patience();
        let socket = tokio::time::timeout(limit, self.open(link, address)).await;
        Ok((socket.map_err(|_| anyhow!("no answer in {}", Period(limit)))??, password(&link.settings)?))
    }

    async fn open(&mut self, link: &Shared, address: &Address) -> Result<Box<dyn Socket>> {
        let settings = link.settings.tls.clone().unwrap_or_default();
        if address.tls {
            // A bad file should be reported even while the network is down.
            self.load_tls(&settings, link)?;
        }
        let socket = TcpStream::connect((address.host.as_str(), address.port)).await?;
        socket.set_nodelay(true)?;
        // An old kernel lacks the option, and works without it.
        _ = socket2::SockRef::from(&socket).set_tcp_notsent_lowat(UNSENT_BYTES);
        link.meter.borrow_mut().watch(socket.as_fd().try_clone_to_owned().ok().map(Into::into));
        link.meter.borrow_mut().past.connects += 1;
        let Some(Loaded { config, .. }) = self.last_good.as_ref().filter(|_| address.tls) else {
            return Ok(Box::new(socket));
        };
        let name = ServerName::try_from(settings.server_name.unwrap_or_else(|| address.host.clone()))?;
        let secured = TlsConnector::from(config.clone()).connect(name, socket).await.map_err(|error| {
            // The authority that is lacking may be installed by the next attempt.
            self.last_good.iter_mut().for_each(|loaded| loaded.files.clear());
            anyhow!(
                tls::explain(&error, "broker", "mqtt://")
                    .unwrap_or_else(|| format!("the TLS handshake failed ({error}); is this a TLS port?"))
            )
        })?;
        let is_resumed = secured.get_ref().1.handshake_kind() == Some(HandshakeKind::Resumed);
        link.meter.borrow_mut().past.resumed += u64::from(is_resumed);
        Ok(Box::new(secured))
    }

    fn load_tls(&mut self, settings: &Tls, link: &Shared) -> Result<()> {
        let read = |path: &Option<FilePath>| path.as_deref().and_then(|it| std::fs::read(it).ok()).unwrap_or_default();
        let files = Vec::from([&settings.ca, &settings.cert, &settings.key].map(read));
        if self.last_good.as_ref().is_some_and(|loaded| loaded.files == files && loaded.at.elapsed() < TLS_SHELF_LIFE) {
            return Ok(());
        }
        match tls::load(settings) {
            Ok(config) => self.last_good = Some(Loaded { config, files, at: Instant::now() }),
            Err(error) if self.last_good.is_none() => return Err(error),
            Err(error) => link.client.borrow().report(&format!("{error:#}; the files as last read are used instead")),
        }
        Ok(())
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
