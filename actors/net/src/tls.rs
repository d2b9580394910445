//! TLS settings from PEM files, and handshake failures in words that say what to do.

use std::io;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio_rustls::rustls::crypto::{self, CryptoProvider};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{AlertDescription, CertificateError, ClientConfig, Error, RootCertStore, ServerConfig};
use weirgate_core::FilePath;
use weirgate_core::settings::Objections;

const REISSUE: &str = "reissue it as version 3 with a subjectAltName, by signing with `openssl x509 -req -extfile`";

/// Files in PEM format. They are read again at each connect.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    /// The authorities to trust, instead of the system's.
    pub ca: Option<FilePath>,
    /// The client's certificate, followed by any intermediate ones.
    pub cert: Option<FilePath>,
    /// The client's private key: PKCS#8, PKCS#1 or SEC1, not encrypted.
    pub key: Option<FilePath>,
    /// The name that the server's certificate must bear, if not the host in `url`.
    pub server_name: Option<String>,
    /// Protocol names to offer, which some services need on port 443.
    #[serde(default)]
    pub alpn: Vec<String>,
}

impl Tls {
    /// Finds what no single key shows. `under` is the key that holds these settings.
    pub fn check(&self, under: &str, objections: &mut Objections) {
        if self.cert.is_some() != self.key.is_some() {
            objections.error(under, "a client certificate needs both `cert` and `key`", "one file may serve as both");
        }
        if self.server_name.as_deref().is_some_and(|name| ServerName::try_from(name).is_err()) {
            let help = "write the name in the certificate";
            objections.error(&format!("{under}.server_name"), "this is no host name or IP address", help);
        }
        if self.alpn.iter().any(|name| !(1..=255).contains(&name.len())) {
            let message = "a protocol name must have 1 to 255 bytes";
            objections.error(&format!("{under}.alpn"), message, "write one like mqtt");
        }
    }
}

/// What a listening end presents, in PEM format.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ServerTls {
    /// The server's certificate, followed by any intermediate ones.
    pub cert: FilePath,
    /// The server's private key: PKCS#8, PKCS#1 or SEC1, not encrypted.
    pub key: FilePath,
    /// Admits only clients with a certificate from these authorities.
    pub client_ca: Option<FilePath>,
}

pub fn load(settings: &Tls) -> Result<Arc<ClientConfig>> {
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots(settings.ca.as_deref())?);
    let mut config = match settings.cert.as_deref().zip(settings.key.as_deref()) {
        None => builder.with_no_client_auth(),
        Some((cert, key)) => builder
            .with_client_auth_cert(certificates(cert)?, private_key(key)?)
            .map_err(|error| unusable_pair(&error, cert, key))?,
    };
    config.alpn_protocols = settings.alpn.iter().map(|name| name.clone().into_bytes()).collect();
    Ok(Arc::new(config))
}

pub fn load_server(settings: &ServerTls) -> Result<ServerConfig> {
    let ServerTls { cert, key, client_ca } = settings;
    let verifier = match client_ca {
        Some(ca) => WebPkiClientVerifier::builder_with_provider(Arc::new(roots(Some(ca))?), provider()).build()?,
        None => WebPkiClientVerifier::no_client_auth(),
    };
    ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(verifier)
        .with_single_cert(certificates(cert)?, private_key(key)?)
        .map_err(|error| unusable_pair(&error, cert, key))
}

pub(crate) fn kept_after(error: &anyhow::Error) -> String {
    format!("{error:#}; the files as last read are used instead")
}

fn provider() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but is small and cross-builds simply")]
    Arc::new(crypto::ring::default_provider())
}

fn unusable_pair(error: &Error, cert: &Path, key: &Path) -> anyhow::Error {
    let (cert, key) = (cert.display(), key.display());
    match error {
        Error::InconsistentKeys(_) => anyhow!("the key {key} does not belong to the certificate {cert}"),
        _ if is_old_version(error) => anyhow!("{cert} is an X.509 version 1 certificate; {REISSUE}"),
        Error::InvalidCertificate(_) => anyhow!("cannot use the certificate {cert}: {error}"),
        _ => anyhow!("cannot use the key {key}; it must be RSA of 2048 bits or more, P-256, P-384 or Ed25519"),
    }
}

/// The usable certificates in the file `ca`, or else those that the system trusts.
pub fn authorities(ca: Option<&Path>) -> Result<Vec<CertificateDer<'static>>> {
    let mut found = ca.map_or_else(|| Ok(rustls_native_certs::load_native_certs().certs), certificates)?;
    found.retain(|certificate| RootCertStore::empty().add(certificate.clone()).is_ok());
    match ca {
        Some(path) => ensure!(!found.is_empty(), "no certificate in {} can serve as an authority", path.display()),
        None => ensure!(!found.is_empty(), "this system trusts no authority; install ca-certificates, or set `tls.ca`"),
    }
    Ok(found)
}

fn roots(ca: Option<&Path>) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(authorities(ca)?);
    Ok(roots)
}

/// `tool` is the openssl command that converts this kind of file.
fn read_pem(path: &Path, tool: &str) -> Result<String> {
    crate::read_credential(path).map_err(|error| match error.downcast_ref::<std::io::Error>() {
        Some(_) => error,
        None => anyhow!("{} is not PEM in UTF-8; `openssl {tool} -inform der` converts DER", path.display()),
    })
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let pem = read_pem(path, "x509")?;
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
    found.ok().filter(|found| !found.is_empty()).with_context(|| {
        format!("{} holds no whole PEM certificate, from `-----BEGIN CERTIFICATE-----` to its end", path.display())
    })
}

fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    let (pem, name) = (read_pem(path, "pkey")?, path.display());
    if pem.contains("BEGIN ENCRYPTED") || pem.contains("4,ENCRYPTED") {
        bail!("the key {name} is encrypted; write a plain copy that only the agent can read, with `openssl pkey`");
    }
    PrivateKeyDer::from_pem_slice(pem.as_bytes()).map_err(|_| anyhow!("{name} holds no whole PEM private key"))
}

/// rustls passes this cause on only as an opaque error.
fn is_old_version(error: &Error) -> bool {
    format!("{error:?}").contains("UnsupportedCertVersion")
}

/// Gives nothing for an error that does not come from TLS. `peer` is what a user calls the other end, and `plain`
/// is the scheme without TLS.
pub fn explain(error: &io::Error, peer: &str, plain: &str) -> Option<String> {
    use AlertDescription as Alert;
    use CertificateError as Bad;
    let error = error.get_ref()?.downcast_ref::<Error>()?;
    Some(match error {
        _ if is_old_version(error) => format!("the {peer}'s certificate is X.509 version 1; {REISSUE}"),
        Error::InvalidCertificate(Bad::NotValidForNameContext { presented, .. }) if presented.is_empty() => {
            format!("the {peer}'s certificate has no subjectAltName, and a common name does not count; {REISSUE}")
        }
        Error::InvalidCertificate(bad @ (Bad::NotValidForName | Bad::NotValidForNameContext { .. })) => {
            format!("the {peer}'s {bad}; set `tls.server_name` to a name that it bears")
        }
        Error::InvalidCertificate(Bad::UnknownIssuer | Bad::BadSignature) => {
            format!("the {peer}'s certificate is not from a trusted authority; set `tls.ca` to the one that signed it")
        }
        Error::InvalidCertificate(bad @ (Bad::ExpiredContext { .. } | Bad::NotValidYetContext { .. })) => {
            format!("the {peer}'s {bad}; check this device's clock, then the certificate")
        }
        _ if format!("{error:?}").contains("CaUsedAsEndEntity") => {
            format!("the {peer} presents an authority's certificate as its own; issue it one with CA:FALSE")
        }
        Error::AlertReceived(Alert::CertificateRequired) => {
            format!("the {peer} wants a client certificate; set `tls.cert` and `tls.key`")
        }
        Error::AlertReceived(
            alert @ (Alert::UnknownCA
            | Alert::BadCertificate
            | Alert::CertificateExpired
            | Alert::CertificateRevoked
            | Alert::CertificateUnknown
            | Alert::DecryptError),
        ) => format!("the {peer} rejected the client certificate in `tls.cert` ({alert:?})"),
        Error::InvalidMessage(_) => format!("the answer is not TLS; is this a port for {plain}?"),
        _ => format!("TLS failed: {error}"),
    })
}
