//! A server's certificate. It is read again for new connections, so that a renewed one needs no restart.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio_rustls::rustls::ServerConfig;

use crate::tls::{self, ServerTls};

const SHELF_LIFE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Certificate {
    settings: ServerTls,
    /// The last that loaded, which serves while the files are half replaced.
    config: Arc<ServerConfig>,
    read_at: Instant,
}

impl Certificate {
    pub fn load(settings: &ServerTls) -> Result<Self> {
        Ok(Self { settings: settings.clone(), config: tls::load_server(settings)?.into(), read_at: Instant::now() })
    }

    pub fn current(&mut self, warn: &dyn Fn(String)) -> Arc<ServerConfig> {
        if self.read_at.elapsed() > SHELF_LIFE {
            self.read_at = Instant::now();
            match tls::load_server(&self.settings) {
                Ok(fresh) => self.config = fresh.into(),
                Err(error) => warn(tls::kept_after(&error)),
            }
        }
        self.config.clone()
    }
}
