//! A signed message: one line of JSON. The signature covers the message's kind and its fleet too, so that it cannot
//! be passed off as another kind, or in another fleet that trusts the same key.

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::protocol::Topics;
use super::{PublicKey, SigningKey};

pub trait Signable: Serialize + DeserializeOwned {
    const KIND: &str;
}

#[derive(Clone, Serialize, Deserialize)]
struct Envelope {
    key: PublicKey,
    signature: String,
    /// JSON as text, so that what is signed is exactly what is read.
    body: String,
}

/// A body that `signer` has really signed. Whether that key is trusted is for the holder to check.
#[derive(Clone)]
pub struct Signed<T> {
    pub body: T,
    envelope: Envelope,
}

impl<T: Signable> Signed<T> {
    pub fn new(body: T, key: &SigningKey, topics: &Topics) -> Result<Self> {
        let text = serde_json::to_string(&body)?;
        let signature = key.sign(Self::message(&text, topics).as_bytes());
        Ok(Self { body, envelope: Envelope { key: key.public(), signature, body: text } })
    }

    pub fn read(line: &[u8], topics: &Topics) -> Result<Self> {
        let envelope: Envelope = serde_json::from_slice(line).ok().context("it is not signed")?;
        let is_genuine = envelope.key.has_signed(Self::message(&envelope.body, topics).as_bytes(), &envelope.signature);
        ensure!(is_genuine, "its signature does not match: it was altered, or made for another fleet");
        let body = weirgate_core::json::read(&envelope.body).context("this version of the agent cannot read it")?;
        Ok(Self { body, envelope })
    }

    /// One result for each line that is not blank.
    pub fn read_lines(payload: &[u8], topics: &Topics) -> impl Iterator<Item = Result<Self>> {
        let lines = payload.split(|byte| *byte == b'\n').filter(|line| !line.trim_ascii().is_empty());
        lines.map(|line| Self::read(line, topics))
    }

    pub fn signer(&self) -> &PublicKey {
        &self.envelope.key
    }

    pub fn trusted_by(self, keys: &[PublicKey]) -> Result<T> {
        ensure!(keys.contains(self.signer()), "it is signed by the key {}, which is not trusted", self.signer());
        Ok(self.body)
    }

    pub fn line(&self) -> String {
        serde_json::to_string(&self.envelope).expect("it holds only text") + "\n"
    }

    fn message(body: &str, topics: &Topics) -> String {
        format!("weirgate-1\n{}\n{}\n{body}", T::KIND, topics.prefix())
    }
}
