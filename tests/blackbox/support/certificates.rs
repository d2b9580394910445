//! A certificate authority in a folder of its own, run by the `openssl` command as a user would.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use super::program;

pub const LOOPBACK: &str = "subjectAltName=IP:127.0.0.1,DNS:localhost";

/// Its own certificate is `ca.crt`. Each `NAME` that it issues is `NAME.crt` and `NAME.key`.
pub struct Authority {
    folder: TempDir,
}

impl Authority {
    pub fn new() -> Self {
        let authority = Self { folder: TempDir::new().unwrap() };
        authority.new_key("ca");
        authority.openssl(&format!("req -x509 -key ca.key -subj /CN=authority-{} -out ca.crt", fastrand::u32(..)));
        authority
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Issues a certificate with this extension, for `NAME.key` if that exists and else for a new PKCS#8 key.
    pub fn issue(&self, name: &str, extension: &str) -> &Self {
        self.request(name);
        fs::write(self.path("extensions"), extension).unwrap();
        self.openssl(&format!("x509 -req -in request -CA ca.crt -CAkey ca.key -extfile extensions -out {name}.crt"))
    }

    pub fn issue_version_1(&self, name: &str) -> &Self {
        self.request(name);
        let signing = format!("-in request -CA ca.crt -CAkey ca.key -out {name}.crt");
        // OpenSSL before 3.2 has no such option, and makes version 1 when there is no extension.
        if !self.run(&format!("req -x509v1 -config /dev/null {signing}")).status.success() {
            self.openssl(&format!("x509 -req {signing}"));
        }
        self
    }

    #[track_caller]
    pub fn openssl(&self, arguments: &str) -> &Self {
        let output = self.run(arguments);
        assert!(output.status.success(), "openssl {arguments}: {}", String::from_utf8_lossy(&output.stderr));
        self
    }

    fn run(&self, arguments: &str) -> std::process::Output {
        Command::new(program("openssl")).args(arguments.split(' ')).current_dir(&self.folder).output().unwrap()
    }

    fn new_key(&self, name: &str) {
        self.openssl(&format!("genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out {name}.key"));
    }

    fn request(&self, name: &str) {
        if !self.path(&format!("{name}.key")).exists() {
            self.new_key(name);
        }
        self.openssl(&format!("req -new -key {name}.key -subj /CN={name} -out request"));
    }
}
