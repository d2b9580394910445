//! The `web` part of agent.yaml.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weirgate_core::settings::{IndexMap, Objections};
use weirgate_core::{FilePath, Secret};
use weirgate_net::Listen;
use weirgate_net::tls::ServerTls;

use super::tokens;

/// The REST API, Prometheus metrics and the console.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct WebSettings {
    /// An address and port, such as `127.0.0.1:8686`. Without it there is no web server.
    pub listen: Option<Listen>,
    /// A file that holds the token named `admin`. With no token at all, one is made in the data folder.
    pub token_file: Option<FilePath>,
    /// Further tokens, by the names that the audit log gives them.
    pub tokens: IndexMap<String, TokenSettings>,
    pub tls: Option<ServerTls>,
    /// Serve without TLS on an address other than loopback, where tokens and records can be overheard.
    pub plain_http: bool,
}

/// One bearer token, of at least 16 characters.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TokenSettings {
    /// The token itself, best given as `${VARIABLE}`.
    pub token: Option<Secret>,
    /// A file that holds it. Changing or deleting the file takes effect at once.
    pub token_file: Option<FilePath>,
    #[serde(default)]
    pub role: Role,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// May look at everything, records included, and change nothing.
    #[default]
    ReadOnly,
    /// May also change the flow, stop processors, and retry, purge and replay records.
    Admin,
}

impl WebSettings {
    pub fn check(&self, objections: &mut Objections) {
        let is_exposed = self.listen.is_some_and(|listen| !listen.0.ip().to_canonical().is_loopback());
        if is_exposed && self.tls.is_none() && !self.plain_http {
            let help = "set `web.tls`, or listen on 127.0.0.1, or on a network you trust set `plain_http: true`";
            objections.error("web.listen", "without TLS, others on the network could read the tokens", help);
        }
        for (name, TokenSettings { token, token_file, .. }) in &self.tokens {
            let key = format!("web.tokens.{name}");
            if token.is_some() == token_file.is_some() {
                objections.error(&key, "a token needs either `token` or `token_file`", tokens::HOW_TO_MAKE);
            } else if let Some(Err(flaw)) = token.as_ref().map(|token| tokens::check(token.expose())) {
                objections.error(&key, format!("this token {flaw}"), tokens::HOW_TO_MAKE);
            }
            if name == tokens::ADMIN && self.token_file.is_some() {
                objections.error(&key, "the token in `web.token_file` has this name", "choose another");
            }
        }
    }

    /// Whoever could read these could act as any user.
    pub fn secret_files(&self) -> impl Iterator<Item = &FilePath> {
        let tls = self.tls.iter().flat_map(|tls| [&tls.cert, &tls.key].into_iter().chain(&tls.client_ca));
        self.tokens.values().flat_map(|token| &token.token_file).chain(&self.token_file).chain(tls)
    }
}
