//! Incoming connections.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use weirgate_core::Monitor;
use weirgate_core::settings::Resource;

use crate::dial::{Socket, host_and_port, watch_peer};
use crate::tls::ServerTls;
use crate::{Certificate, Task, Trouble};

const BACKLOG: u32 = 1024;
const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(10);

/// An address of this device, and a port.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Listen(pub SocketAddr);

weirgate_core::text_schema!(Listen, "address", "string");

impl FromStr for Listen {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let read = |(host, port): (String, Option<u16>)| {
            let address = if host == "localhost" { Ipv4Addr::LOCALHOST.into() } else { host.parse().ok()? };
            Some(Self(SocketAddr::new(address, port?)))
        };
        let help = "write 127.0.0.1:8080 for this device only, or 0.0.0.0:8080 for every network";
        host_and_port(text).ok().and_then(read).ok_or_else(|| format!("`{text}` is no IP address and port\n{help}"))
    }
}

impl fmt::Display for Listen {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl Listen {
    pub fn resource(&self, protocol: &str) -> Resource {
        Resource { name: format!("the {protocol} address {self}"), terms: None }
    }

    pub fn failure(&self, protocol: &str) -> String {
        let hint = if self.0.port() < 1024 { " (a port below 1024 takes CAP_NET_BIND_SERVICE)" } else { "" };
        format!("cannot listen for {protocol} on {self}{hint}")
    }

    /// Hands each connection to `handle`. Past `most` at a time, new ones wait in the kernel until one ends.
    pub fn serve<F: Future<Output = ()> + 'static>(
        &self,
        tls: Option<&ServerTls>,
        most: usize,
        monitor: &Monitor,
        handle: impl Fn(Box<dyn Socket>, IpAddr) -> F + 'static,
    ) -> Result<Task> {
        let mut certificate = tls.map(Certificate::load).transpose()?;
        let listener = self.bind().with_context(|| self.failure("TCP"))?;
        let (handle, monitor) = (Rc::new(handle), monitor.clone());
        Ok(Task::spawn(async move {
            let (mut open, mut trouble) = (JoinSet::new(), Trouble::new(&monitor));
            loop {
                let is_full = open.len() >= most;
                trouble.set(is_full.then(|| format!("{most} connections are open, so new ones have to wait")));
                let accepted = tokio::select! {
                    Some(_) = open.join_next() => continue,
                    accepted = listener.accept(), if !is_full => accepted,
                };
                match accepted {
                    Ok((socket, sender)) => {
                        let acceptor =
                            certificate.as_mut().map(|it| it.current(&|warning| monitor.report(warning)).into());
                        let (handle, monitor, sender) = (handle.clone(), monitor.clone(), sender.ip().to_canonical());
                        open.spawn_local(async move {
                            match greet(socket, acceptor).await {
                                Ok(socket) => handle(socket, sender).await,
                                Err(error) => {
                                    monitor.report(format!("the TLS handshake with {sender} failed: {error}"))
                                }
                            }
                        });
                    }
                    Err(error) => {
                        monitor.report(format!("cannot accept a connection: {error}"));
                        sleep(Duration::from_secs(1)).await;
                    }
                }
            }
        }))
    }

    fn bind(&self) -> std::io::Result<TcpListener> {
        let socket = if self.0.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(self.0)?;
        socket.listen(BACKLOG)
    }
}

async fn greet(socket: TcpStream, acceptor: Option<TlsAcceptor>) -> Result<Box<dyn Socket>> {
    _ = socket.set_nodelay(true);
    watch_peer(&socket);
    Ok(match acceptor {
        Some(acceptor) => Box::new(timeout(HANDSHAKE_PATIENCE, acceptor.accept(socket)).await??),
        None => Box::new(socket),
    })
}
