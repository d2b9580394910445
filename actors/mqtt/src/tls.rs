//! TLS settings from PEM files, and handshake failures in words that say what to do.

use std::io;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{AlertDescription, CertificateError, ClientConfig, Error, RootCertStore, crypto};

use crate::Tls;

const REISSUE: &str = "reissue it as version 3 with a subjectAltName, by signing with `openssl x509 -req -extfile`";

pub fn load(settings: &Tls) -> Result<Arc<ClientConfig>> {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but is small and cross-builds simply")]
    let provider = Arc::new(crypto::ring::default_provider());
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots(settings.ca.as_deref())?);
    let mut config = match settings.cert.as_deref().zip(settings.key.as_deref()) {
        None => builder.with_no_client_auth(),
        Some((cert, key)) => {
            builder.with_client_auth_cert(certificates(cert)?, private_key(key)?).map_err(|error| {
                let (cert, key) = (cert.display(), key.display());
                match error {
                    Error::InconsistentKeys(_) => anyhow!("the key {key} does not belong to the certificate {cert}"),
                    _ if is_old_version(&error) => anyhow!("{cert} is an X.509 version 1 certificate; {REISSUE}"),
                    Error::InvalidCertificate(_) => anyhow!("cannot use the certificate {cert}: {error}"),
                    _ => anyhow!(
                        "cannot use the key {key}; it must be RSA of 2048 bits or more, P-256, P-384 or Ed25519"
                    ),
                }
            })?
        }
    };
    config.alpn_protocols = settings.alpn.iter().map(|name| name.clone().into_bytes()).collect();
    Ok(Arc::new(config))
}

fn roots(ca: Option<&Path>) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    match ca {
        Some(path) => {
            roots.add_parsable_certificates(certificates(path)?);
            ensure!(!roots.is_empty(), "no certificate in {} can serve as an authority", path.display());
        }
        None => {
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            ensure!(!roots.is_empty(), "this system trusts no authority; install ca-certificates, or set `tls.ca`");
        }
    }
    Ok(roots)
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let pem = crate::read_credential(path)?;
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
    found.ok().filter(|found| !found.is_empty()).with_context(|| {
        format!("{} holds no whole PEM certificate, from `-----BEGIN CERTIFICATE-----` to its end", path.display())
    })
}

fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    let (pem, name) = (crate::read_credential(path)?, path.display());
    if pem.contains("BEGIN ENCRYPTED") || pem.contains("4,ENCRYPTED") {
        bail!("the key {name} is encrypted; write a plain copy that only the agent can read, with `openssl pkey`");
    }
    PrivateKeyDer::from_pem_slice(pem.as_bytes()).map_err(|_| anyhow!("{name} holds no whole PEM private key"))
}

/// rustls passes this cause on only as an opaque error.
fn is_old_version(error: &Error) -> bool {
    format!("{error:?}").contains("UnsupportedCertVersion")
}

/// Gives nothing for an error that does not come from TLS.
pub fn explain(error: &io::Error) -> Option<String> {
    use AlertDescription as Alert;
    use CertificateError as Bad;
    let error = error.get_ref()?.downcast_ref::<Error>()?;
    Some(match error {
        _ if is_old_version(error) => format!("the broker's certificate is X.509 version 1; {REISSUE}"),
        Error::InvalidCertificate(Bad::NotValidForNameContext { presented, .. }) if presented.is_empty() => {
            format!("the broker's certificate has no subjectAltName, and a common name does not count; {REISSUE}")
        }
        Error::InvalidCertificate(bad @ (Bad::NotValidForName | Bad::NotValidForNameContext { .. })) => {
            format!("the broker's {bad}; set `tls.server_name` to a name that it bears")
        }
        Error::InvalidCertificate(Bad::UnknownIssuer | Bad::BadSignature) => {
            "the broker's certificate is not from a trusted authority; set `tls.ca` to the one that signed it".into()
        }
        Error::InvalidCertificate(bad @ (Bad::ExpiredContext { .. } | Bad::NotValidYetContext { .. })) => {
            format!("the broker's {bad}; check this device's clock, then the certificate")
        }
        _ if format!("{error:?}").contains("CaUsedAsEndEntity") => {
            "the broker presents an authority's certificate as its own; issue it one with CA:FALSE".into()
        }
        Error::AlertReceived(Alert::CertificateRequired) => {
            "the broker wants a client certificate; set `tls.cert` and `tls.key`".into()
        }
        Error::AlertReceived(
            alert @ (Alert::UnknownCA
            | Alert::BadCertificate
            | Alert::CertificateExpired
            | Alert::CertificateRevoked
            | Alert::CertificateUnknown
            | Alert::DecryptError),
        ) => format!("the broker rejected the client certificate in `tls.cert` ({alert:?})"),
        Error::InvalidMessage(_) => "the answer is not TLS; is this a port for mqtt://?".into(),
        _ => format!("TLS failed: {error}"),
    })
}
