//! Outgoing connections.

use std::io;
use std::net::Ipv6Addr;
use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::ClientConfig;
use tokio_rustls::rustls::pki_types::ServerName;
use weirgate_core::FilePath;

use crate::tls::{self, Tls};

/// The kernel keeps little more than this unsent, so that a slow link shows as slow writes and not as silence.
const UNSENT_BYTES: u32 = 64 << 10;
/// The system's authorities are read again after this long.
const TLS_SHELF_LIFE: Duration = Duration::from_secs(86_400);

pub trait Socket: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Socket for T {}

/// Reads `host`, `host:port` or `[address]:port`. No message repeats the text.
pub fn host_and_port(text: &str) -> Result<(String, Option<u16>), &'static str> {
    let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((host, port)) => {
            (host, Some(port.parse::<NonZeroU16>().or(Err("this is no port\nwrite a number from 1 to 65535"))?.get()))
        }
        None => (text, None),
    };
    let is_name =
        |host: &&str| !host.is_empty() && host.chars().all(|it| it.is_ascii_alphanumeric() || "-._".contains(it));
    let host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(inner) => inner.parse::<Ipv6Addr>().is_ok().then_some(inner),
        None => Some(host).filter(is_name),
    };
    let host = host.ok_or("this has no valid host\nwrite a name, an IPv4 address, or an IPv6 address in [ ]")?;
    Ok((host.to_lowercase(), port))
}

/// The reverse of [`host_and_port`].
pub fn authority(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

pub async fn connect(host: &str, port: u16) -> io::Result<TcpStream> {
    let socket = TcpStream::connect((host, port)).await?;
    socket.set_nodelay(true)?;
    // An old kernel lacks the option, and works without it.
    _ = SockRef::from(&socket).set_tcp_notsent_lowat(UNSENT_BYTES);
    Ok(socket)
}

/// Has the kernel find out within two minutes that a peer which never has to speak is gone.
pub fn watch_peer(socket: &TcpStream) {
    let probes = TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10));
    _ = SockRef::from(socket).set_tcp_keepalive(&probes.with_retries(6));
}

/// The client's side of TLS. Files are looked at for each connection, so renewed ones need no restart.
#[derive(Default)]
pub struct Securer {
    /// The last settings that loaded, which serve while files are half replaced.
    last_good: Option<Loaded>,
}

/// It is kept while its files are unchanged, since it holds the tickets that resume a session.
struct Loaded {
    config: Arc<ClientConfig>,
    server_name: Option<String>,
    files: Vec<Vec<u8>>,
    at: Instant,
}

impl Securer {
    /// Comes before each [`Self::secure`]. Gives a warning if the files cannot be used now, but could be earlier.
    pub fn refresh(&mut self, settings: Option<&Tls>) -> Result<Option<String>> {
        let settings = settings.cloned().unwrap_or_default();
        let read = |path: &Option<FilePath>| path.as_deref().and_then(|it| std::fs::read(it).ok()).unwrap_or_default();
        let files = Vec::from([&settings.ca, &settings.cert, &settings.key].map(read));
        if self.last_good.as_ref().is_some_and(|loaded| loaded.files == files && loaded.at.elapsed() < TLS_SHELF_LIFE) {
            return Ok(None);
        }
        match tls::load(&settings) {
            Ok(config) => {
                self.last_good = Some(Loaded { config, server_name: settings.server_name, files, at: Instant::now() })
            }
            Err(error) if self.last_good.is_none() => return Err(error),
            Err(error) => return Ok(Some(tls::kept_after(&error))),
        }
        Ok(None)
    }

    /// `peer` and `plain` are as for [`tls::explain`].
    pub async fn secure<S: Socket>(&mut self, socket: S, host: &str, peer: &str, plain: &str) -> Result<TlsStream<S>> {
        let loaded = self.last_good.as_mut().expect("it was refreshed");
        let name = ServerName::try_from(loaded.server_name.as_deref().unwrap_or(host).to_owned())?;
        TlsConnector::from(loaded.config.clone()).connect(name, socket).await.map_err(|error| {
            // The authority that is lacking may be installed by the next attempt.
            loaded.files.clear();
            let unexplained = || format!("the TLS handshake failed ({error}); is this a TLS port?");
            anyhow!(tls::explain(&error, peer, plain).unwrap_or_else(unexplained))
        })
    }
}
