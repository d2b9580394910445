//! Opens a socket to a broker. Credentials are read afresh each time, so renewed ones need no restart.

use std::os::fd::AsFd;

use anyhow::{Result, anyhow, ensure};
use tokio_rustls::rustls::HandshakeKind;
use weirgate_core::Period;
pub use weirgate_net::dial::Socket;
use weirgate_net::dial::{Securer, connect};
use weirgate_net::read_secret;

use super::Shared;
use crate::{Address, Connection, topic};

#[derive(Default)]
pub struct Dialer {
    securer: Securer,
}

impl Dialer {
    /// Gives the socket and the password.
    pub async fn dial(&mut self, link: &Shared, address: &Address) -> Result<(Box<dyn Socket>, String)> {
        let limit = link.settings.patience();
        let socket = tokio::time::timeout(limit, self.open(link, address)).await;
        Ok((socket.map_err(|_| anyhow!("no answer in {}", Period(limit)))??, password(&link.settings)?))
    }

    async fn open(&mut self, link: &Shared, address: &Address) -> Result<Box<dyn Socket>> {
        // A bad file should be reported even while the network is down.
        if address.tls
            && let Some(warning) = self.securer.refresh(link.settings.tls.as_ref())?
        {
            link.client.borrow().report(&warning);
        }
        let socket = connect(&address.host, address.port).await?;
        link.meter.borrow_mut().watch(socket.as_fd().try_clone_to_owned().ok().map(Into::into));
        link.meter.borrow_mut().past.connects += 1;
        if !address.tls {
            return Ok(Box::new(socket));
        }
        let secured = self.securer.secure(socket, &address.host, "broker", "mqtt://").await?;
        let is_resumed = secured.get_ref().1.handshake_kind() == Some(HandshakeKind::Resumed);
        link.meter.borrow_mut().past.resumed += u64::from(is_resumed);
        Ok(Box::new(secured))
    }
}

fn password(settings: &Connection) -> Result<String> {
    let password = read_secret(settings.password.as_ref(), settings.password_file.as_deref())?.unwrap_or_default();
    ensure!(password.len() <= topic::MAX_TEXT, "the password has more than the 65,535 bytes that MQTT allows");
    Ok(password)
}
