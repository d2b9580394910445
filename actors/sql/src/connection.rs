//! How to reach a database, as the user writes it. No message repeats a URL, which may hold a password.

use std::fmt;
use std::str::FromStr;

use anyhow::Result;
use percent_encoding::percent_decode_str;
use schemars::JsonSchema;
use serde::Deserialize;
use weirgate_core::settings::Objections;
use weirgate_core::{FilePath, Secret, Settings};
use weirgate_net::dial;
use weirgate_net::tls::Tls;

use crate::statement::Dialect;

/// A connection to a database.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Connection {
    /// `postgres://user@host:5432/database`, `mysql://user@host:3306/database` (MariaDB too), or `sqlite://` and a path.
    /// Add `?sslmode=verify-full` for TLS, or `?socket=PATH` for a Unix socket.
    pub(crate) url: Url,
    /// The name to log in with, if `url` has none.
    username: Option<String>,
    /// Write `"${NAME}"` to take it from the environment.
    password: Option<Secret>,
    /// A file that holds the password. It is read again at each connect.
    password_file: Option<FilePath>,
    /// Turns TLS on. The server's certificate is always verified; `{}` trusts the system's authorities.
    tls: Option<Tls>,
}

impl Settings for Connection {
    fn check(&self, objections: &mut Objections) {
        self.check_under("", objections);
    }
}

impl Connection {
    /// Finds what no single key shows. `under` is the key that holds these settings, or empty.
    pub fn check_under(&self, under: &str, objections: &mut Objections) {
        let path = |key: &str| if under.is_empty() { key.into() } else { format!("{under}.{key}") };
        if let Some(tls) = &self.tls {
            tls.check(&path("tls"), objections);
        }
        let mut error = |key: &str, message: &str, help: &str| objections.error(&path(key), message, help);
        let passwords = usize::from(self.password.is_some()) + usize::from(self.password_file.is_some());
        let Url::Server(server) = &self.url else {
            if passwords > 0 || self.username.is_some() || self.tls.is_some() {
                error("url", "SQLite has no login and no TLS", "remove `username`, `password` and `tls`");
            }
            return;
        };
        if passwords + usize::from(server.password.is_some()) > 1 {
            error("url", "there are two passwords", "keep one: in `url`, in `password` or in `password_file`");
        }
        match (&server.user, &self.username) {
            (None, None) => error("url", "nothing says who logs in", "write `user@` before the host, or `username`"),
            (Some(_), Some(_)) => error("username", "`url` names a user too", "remove one of them"),
            _ => {}
        }
        if self.tls.is_some() && server.wants_tls == Some(false) {
            error("url", "`tls` is set, but `url` turns it off", "remove `sslmode`");
        }
        if server.socket.is_some() && (self.tls.is_some() || server.wants_tls == Some(true)) {
            error("url", "a Unix socket has no TLS", "remove one of them");
        }
    }

    pub(crate) fn dialect(&self) -> Dialect {
        match &self.url {
            Url::Sqlite(_) => Dialect::Sqlite,
            Url::Server(server) => server.dialect,
        }
    }

    #[cfg(any(feature = "postgres", feature = "mysql"))]
    pub(crate) fn login(&self, server: &Server) -> Result<Login> {
        let written = self.password.as_ref().or(server.password.as_ref());
        Ok(Login {
            server: server.clone(),
            user: self.username.clone().or(server.user.clone()).unwrap_or_default(),
            password: weirgate_net::read_secret(written, self.password_file.as_deref())?,
            tls: self.tls.clone().or_else(|| (server.wants_tls == Some(true)).then(Tls::default)),
        })
    }
}

/// With no user and no password.
impl fmt::Display for Connection {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match &self.url {
            Url::Sqlite(path) => write!(out, "sqlite://{}", path.display()),
            Url::Server(Server { dialect, host, port, database, .. }) => {
                let scheme = if *dialect == Dialect::Postgres { "postgres" } else { "mysql" };
                write!(out, "{scheme}://{}/{database}", dial::authority(host, *port))
            }
        }
    }
}

#[cfg(any(feature = "postgres", feature = "mysql"))]
pub struct Login {
    pub server: Server,
    pub user: String,
    pub password: Option<String>,
    pub tls: Option<Tls>,
}

#[derive(Clone, Debug)]
pub enum Url {
    Sqlite(FilePath),
    Server(Server),
}

#[derive(Clone, Debug)]
pub struct Server {
    pub dialect: Dialect,
    pub host: String,
    pub port: u16,
    pub database: String,
    pub socket: Option<FilePath>,
    user: Option<String>,
    password: Option<Secret>,
    wants_tls: Option<bool>,
}

weirgate_core::text_schema!(Url, "url", "string");

impl FromStr for Url {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (scheme, rest) = text.trim().split_once("://").unwrap_or_default();
        let lacks = |feature: &str| Err(format!("this build has no driver for it\nbuild with the feature `{feature}`"));
        match scheme.to_ascii_lowercase().as_str() {
            "sqlite" if rest.is_empty() || rest == ":memory:" => {
                Err("this names no file\nwrite sqlite://line.db, or sqlite:///var/lib/line.db".into())
            }
            "sqlite" if rest.contains('?') => Err("SQLite takes no options here\nwrite only the file's path".into()),
            "sqlite" => rest.parse().map(Self::Sqlite),
            "postgres" | "postgresql" if !cfg!(feature = "postgres") => lacks("postgres"),
            "mysql" | "mariadb" if !cfg!(feature = "mysql") => lacks("mysql"),
            "postgres" | "postgresql" => Server::parse(rest, Dialect::Postgres, 5432).map(Self::Server),
            "mysql" | "mariadb" => Server::parse(rest, Dialect::Mysql, 3306).map(Self::Server),
            _ => Err("this is no address of a database\nbegin it with postgres://, mysql:// or sqlite://".into()),
        }
    }
}

impl Server {
    fn parse(text: &str, dialect: Dialect, usual_port: u16) -> Result<Self, String> {
        // The last `@`, since people do not escape what is in a password.
        let (login, text) = text.rsplit_once('@').unwrap_or(("", text));
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let (text, options) = text.split_once('?').unwrap_or((text, ""));
        let (address, database) = text.split_once('/').unwrap_or((text, ""));
        if database.is_empty() {
            return Err("this names no database\nadd it after the host, as in /plant".into());
        }
        let (mut socket, mut wants_tls) = (None, None);
        for option in options.split('&').filter(|option| !option.is_empty()) {
            match option.split_once('=').unwrap_or_default() {
                ("socket" | "host", path) if path.starts_with(['/', '%']) => socket = Some(decode(path)?.parse()?),
                ("sslmode", "disable") => wants_tls = Some(false),
                ("sslmode", "require" | "verify-ca" | "verify-full") => wants_tls = Some(true),
                _ => {
                    return Err("this has an unknown option\nthere are `sslmode=verify-full`, `sslmode=disable` and \
                                `socket=/path`; certificates go under `tls`"
                        .into());
                }
            }
        }
        let is_local = address.is_empty() && socket.is_some();
        let (host, port) = dial::host_and_port(if is_local { "localhost" } else { address })?;
        let given = |text: &str| (!text.is_empty()).then(|| decode(text)).transpose();
        let (user, password) = (given(user)?, given(password)?.map(Secret::new));
        let (port, database) = (port.unwrap_or(usual_port), decode(database)?);
        Ok(Self { dialect, host, port, database, socket, user, password, wants_tls })
    }
}

fn decode(text: &str) -> Result<String, &'static str> {
    let decoded = percent_decode_str(text).decode_utf8().map(String::from);
    decoded.or(Err("a `%` in this is not followed by the code of a letter\nwrite %25 for a percent sign"))
}

#[cfg(all(test, feature = "postgres", feature = "mysql"))]
mod tests {
    use super::*;

    #[test]
    fn a_password_may_hold_any_sign_escaped_or_not() {
        for written in ["p@s/s?w:rd", "p%40s%2Fs%3Fw%3Ard"] {
            let Ok(Url::Server(server)) = format!("postgresql://me:{written}@[::1]/plant").parse() else { panic!() };
            assert_eq!(server.password, Some(Secret::new("p@s/s?w:rd")));
            assert_eq!((server.host.as_str(), server.port, server.database.as_str()), ("::1", 5432, "plant"));
        }
    }

    #[test]
    fn no_refusal_repeats_the_password() {
        for wrong in [
            "mysql://me:hunter2@db",
            "mysql://me:hunter2/db",
            "oracle://me:hunter2@db/a",
            "mysql://db/a?password=hunter2",
        ] {
            assert!(!wrong.parse::<Url>().unwrap_err().contains("hunter2"));
        }
    }
}
