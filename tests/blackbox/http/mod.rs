//! The HTTP connectors against curl, nginx, tinyproxy and a mock.

pub mod mock;
mod nifi;
mod polling;
mod receiving;
mod sending;

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use crate::support::{Server, free_port, program, wait_for_port};

/// It serves and stores files in its folder, over TLS if `directives` name a certificate.
struct Nginx {
    _server: Server,
    folder: TempDir,
    url: String,
}

impl Nginx {
    fn start(directives: &str) -> Self {
        let (folder, port) = (TempDir::new().unwrap(), free_port());
        let (root, (ssl, scheme)) =
            (folder.path().display(), if directives.contains("ssl_") { ("ssl", "https") } else { ("", "http") });
        let temporary =
            ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|it| format!("{it}_temp_path {root}/.{it};"));
        let configuration = format!(
            "daemon off; master_process off; pid {root}/pid; events {{}} http {{ access_log {root}/access.log; {} \
             server {{ listen 127.0.0.1:{port} {ssl}; root {root}; dav_methods PUT; create_full_put_path on; {directives} }} }}",
            temporary.concat()
        );
        fs::write(folder.path().join("nginx.conf"), configuration).unwrap();
        let mut nginx = Command::new(program("nginx"));
        nginx.args(["-e", "stderr", "-c"]).arg(folder.path().join("nginx.conf"));
        let server = Server::start(&mut nginx, &folder.path().join("log"));
        wait_for_port(port);
        Self { _server: server, url: format!("{scheme}://127.0.0.1:{port}"), folder }
    }

    fn file(&self, name: &str) -> Vec<u8> {
        fs::read(self.folder.path().join(name)).unwrap_or_default()
    }
}

/// Bytes that do not compress.
fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}
