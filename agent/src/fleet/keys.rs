//! Ed25519 keys, in the PEM files that OpenSSL reads and writes (RFC 8410).

use std::fmt;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::digest::{SHA256, digest};
use ring::rand::SystemRandom;
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use rustls_pki_types::pem::PemObject;
use rustls_pki_types::{PrivatePkcs8KeyDer, SubjectPublicKeyInfoDer};
use serde::{Deserialize, Serialize};
use weirgate_core::settings::SourceFile;

/// The DER that comes before the 32 bytes of each key. ring itself writes a later form, which OpenSSL 3.0 refuses.
const PRIVATE_HEAD: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
const PUBLIC_HEAD: &[u8] = b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";

/// In base64.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PublicKey(String);

impl PublicKey {
    /// A file may hold several.
    pub fn read(path: &Path) -> Result<Vec<Self>> {
        let (pem, name) = (SourceFile::read(path)?, path.display());
        ensure!(!pem.text.contains("PRIVATE KEY"), "{name} is a private key; name the .pub file instead");
        let read =
            |der: Result<SubjectPublicKeyInfoDer, _>| Some(Self(STANDARD.encode(der.ok()?.strip_prefix(PUBLIC_HEAD)?)));
        let keys: Option<Vec<_>> = SubjectPublicKeyInfoDer::pem_slice_iter(pem.text.as_bytes()).map(read).collect();
        keys.filter(|keys| !keys.is_empty())
            .with_context(|| format!("{name} holds no Ed25519 public key; `weirgate fleet keygen` makes one"))
    }

    pub fn has_signed(&self, message: &[u8], signature: &str) -> bool {
        let (Ok(key), Ok(signature)) = (STANDARD.decode(&self.0), STANDARD.decode(signature)) else { return false };
        UnparsedPublicKey::new(&ED25519, key).verify(message, &signature).is_ok()
    }
}

/// Enough of it for a person to tell keys apart.
impl fmt::Display for PublicKey {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:.10}", self.0)
    }
}

pub struct SigningKey(Ed25519KeyPair);

impl SigningKey {
    /// Writes `NAME.key` and `NAME.pub`, and gives their paths. It replaces neither.
    pub fn generate(name: &Path) -> Result<[PathBuf; 2]> {
        let paths = ["key", "pub"].map(|extension| name.with_added_extension(extension));
        if let Some(taken) = paths.iter().find(|path| path.symlink_metadata().is_ok()) {
            bail!("{} exists, and devices may depend on it; choose another name", taken.display());
        }
        let seed: [u8; 32] = random()?;
        let pair = Ed25519KeyPair::from_seed_unchecked(&seed).ok().context("cannot make a key")?;
        write_pem(&paths[0], "PRIVATE", &[PRIVATE_HEAD, &seed].concat(), 0o600)?;
        write_pem(&paths[1], "PUBLIC", &[PUBLIC_HEAD, pair.public_key().as_ref()].concat(), 0o644)?;
        Ok(paths)
    }

    pub fn read(path: &Path) -> Result<Self> {
        let (pem, name) = (SourceFile::read(path)?, path.display());
        let der = PrivatePkcs8KeyDer::from_pem_slice(pem.text.as_bytes()).ok();
        match der.and_then(|der| Ed25519KeyPair::from_pkcs8_maybe_unchecked(der.secret_pkcs8_der()).ok()) {
            Some(pair) => Ok(Self(pair)),
            None if pem.text.contains("PUBLIC KEY") => bail!("{name} is a public key; name the .key file instead"),
            None => bail!("{name} holds no unencrypted Ed25519 private key; `weirgate fleet keygen` makes one"),
        }
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(STANDARD.encode(self.0.public_key()))
    }

    pub fn sign(&self, message: &[u8]) -> String {
        STANDARD.encode(self.0.sign(message))
    }
}

fn write_pem(path: &Path, kind: &str, der: &[u8], mode: u32) -> Result<()> {
    let pem = format!("-----BEGIN {kind} KEY-----\n{}\n-----END {kind} KEY-----\n", STANDARD.encode(der));
    let file = File::options().write(true).create_new(true).mode(mode).open(path);
    file.and_then(|mut file| file.write_all(pem.as_bytes()).and_then(|()| file.sync_all()))
        .with_context(|| format!("cannot write {}", path.display()))
}

pub fn random<const BYTES: usize>() -> Result<[u8; BYTES]> {
    let bytes = ring::rand::generate(&SystemRandom::new()).ok().context("the system gives no random numbers")?;
    Ok(bytes.expose())
}

/// Text that nobody can foresee, and that never comes twice.
pub fn nonce() -> Result<String> {
    Ok(hex(&random::<16>()?))
}

pub fn sha256(bytes: &[u8]) -> String {
    hex(digest(&SHA256, bytes).as_ref())
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
