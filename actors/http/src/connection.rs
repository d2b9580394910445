//! How to reach an HTTP server, as the user writes it.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result};
use base64::Engine;
use hyper::header::{AUTHORIZATION, HeaderName, HeaderValue};
use hyper::http::uri::PathAndQuery;
use schemars::JsonSchema;
use serde::Deserialize;
use weirgate_core::settings::Objections;
use weirgate_core::{FilePath, Period, Secret};
use weirgate_net::tls::Tls;
use weirgate_net::{dial, read_secret};

use crate::target::Header;

/// An HTTP server.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Connection {
    /// `http://host:8080/path` or `https://host/path`. Redirects are not followed.
    pub url: Url,
    /// Certificates for an `https://` address.
    pub tls: Option<Tls>,
    /// Sent as `Authorization: Bearer …`. Write `"${NAME}"` to take it from the environment.
    token: Option<Secret>,
    /// A file that holds the token. It is read again at each connect.
    token_file: Option<FilePath>,
    /// Sends the token bare in this header instead, such as `X-API-Key`.
    token_header: Option<Header>,
    /// The name for Basic authentication.
    username: Option<String>,
    /// Its password.
    password: Option<Secret>,
    /// An HTTP proxy to go through.
    pub proxy: Option<Proxy>,
    /// How long connecting, a pause in a transfer, or the answer may take.
    #[serde(default = "default_timeout")]
    pub timeout: Period,
}

fn default_timeout() -> Period {
    Period::seconds(30)
}

/// A forward proxy. TLS goes through it unopened.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Proxy {
    /// Such as `http://proxy:3128`.
    pub url: Url,
    /// The name to log in with.
    username: Option<String>,
    /// Its password.
    password: Option<Secret>,
}

impl Proxy {
    pub fn login(&self) -> Option<HeaderValue> {
        basic(&self.username, &self.password)
    }
}

impl Connection {
    pub fn check(&self, objections: &mut Objections) {
        if let Some(tls) = &self.tls {
            tls.check("connection.tls", objections);
        }
        let mut error =
            |key: &str, message: &str, help: &str| objections.error(&format!("connection.{key}"), message, help);
        if self.tls.is_some() && !self.url.is_secure {
            error("url", "`tls` is set, but an http:// address is not encrypted", "write https://");
        }
        if self.token.is_some() && self.token_file.is_some() {
            error("token_file", "there are two tokens", "keep one of them");
        }
        let has_token = self.token.is_some() || self.token_file.is_some();
        if has_token && (self.username.is_some() || self.password.is_some()) {
            error("username", "there is both a token and a login", "keep one of them");
        }
        if self.token_header.is_some() && !has_token {
            error("token_header", "there is no token to send", "add `token` or `token_file`");
        }
        if self.proxy.as_ref().is_some_and(|proxy| proxy.url.is_secure) {
            error(
                "proxy.url",
                "a proxy cannot be reached over TLS",
                "write http://; TLS to the server goes through it",
            );
        }
        if self.timeout.0.is_zero() {
            error("timeout", "every request would time out", "write a time like 30s");
        }
    }

    /// The header that says who is asking.
    pub fn credentials(&self) -> Result<Option<(HeaderName, HeaderValue)>> {
        let Some(token) = read_secret(self.token.as_ref(), self.token_file.as_deref())? else {
            return Ok(basic(&self.username, &self.password).map(|login| (AUTHORIZATION, login)));
        };
        let (name, scheme) = self.token_header.as_ref().map_or((AUTHORIZATION, "Bearer "), |it| (it.0.clone(), ""));
        let value = format!("{scheme}{}", token.trim()).try_into().ok();
        Ok(Some((name, value.context("the token holds a line break or another control character")?)))
    }
}

fn basic(username: &Option<String>, password: &Option<Secret>) -> Option<HeaderValue> {
    let login = format!("{}:{}", username.as_deref().unwrap_or_default(), password.as_ref().map_or("", Secret::expose));
    let encoded = (login != ":").then(|| base64::engine::general_purpose::STANDARD.encode(login))?;
    format!("Basic {encoded}").try_into().ok()
}

#[derive(Clone, Debug)]
pub struct Url {
    pub is_secure: bool,
    pub host: String,
    pub port: u16,
    /// The host and port as they were written.
    pub authority: String,
    /// Empty, or from its first `/`.
    pub path: String,
    pub query: Option<String>,
}

weirgate_core::text_schema!(Url, "url", "string");

impl FromStr for Url {
    type Err = &'static str;

    /// No message repeats the text, which may hold a secret.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.contains("{{") {
            return Err("`url` is the same for every request\nput the part with `{{ }}` in `path`");
        }
        let (scheme, rest) = text.trim().split_once("://").unwrap_or_default();
        let is_secure = match scheme.to_lowercase().as_str() {
            "http" => false,
            "https" => true,
            _ => return Err("this is no HTTP address\nwrite it like http://host:8080/path or https://host/path"),
        };
        let rest = rest.split('#').next().unwrap_or_default();
        let (authority, target) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        if authority.contains('@') {
            return Err("an address shows in logs, so it cannot hold a login\nuse `username` and `password`");
        }
        if format!("/{target}").parse::<PathAndQuery>().is_err() {
            return Err("this holds a space or another character that an address cannot\nwrite a space as %20");
        }
        let (host, port) = dial::host_and_port(authority)?;
        let (path, query) = target.split_once('?').map_or((target, None), |(path, query)| (path, Some(query.into())));
        let port = port.unwrap_or(if is_secure { 443 } else { 80 });
        Ok(Self { is_secure, host, port, authority: authority.into(), path: path.into(), query })
    }
}

/// Without the query, which may hold a key.
impl fmt::Display for Url {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}://{}{}", if self.is_secure { "https" } else { "http" }, self.authority, self.path)
    }
}
