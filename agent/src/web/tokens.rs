//! Tells who a bearer token belongs to.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use ring::digest::{SHA256, digest};
use schemars::JsonSchema;
use serde::Serialize;
use weirgate_core::Secret;

use super::settings::{Role, WebSettings};
use crate::fleet::keys::{hex, random};

pub const ADMIN: &str = "admin";
pub const HOW_TO_MAKE: &str = "`openssl rand -hex 24` makes a good token";
const OWN_FILE: &str = "web-token";
const SHORTEST: usize = 16;

#[derive(Clone, Serialize, JsonSchema)]
pub struct User {
    /// The token's name.
    pub name: String,
    pub role: Role,
}

struct Token {
    user: User,
    written: Option<Secret>,
    file: Option<PathBuf>,
}

impl Token {
    fn read(&self) -> Result<String> {
        let text = weirgate_net::read_secret(self.written.as_ref(), self.file.as_deref())?.unwrap_or_default();
        check(text.trim()).map_err(|flaw| anyhow!("it {flaw}"))?;
        Ok(text.trim().into())
    }
}

/// Gives what is wrong with it.
pub fn check(token: &str) -> Result<(), &'static str> {
    match token {
        _ if !token.bytes().all(|byte| byte.is_ascii_graphic()) => Err("has a space, or a letter outside ASCII"),
        _ if token.len() < SHORTEST => Err("is shorter than 16 characters"),
        _ => Ok(()),
    }
}

pub fn new_token() -> Result<String> {
    Ok(hex(&random::<24>()?))
}

pub struct Tokens(Vec<Token>);

impl Tokens {
    pub fn only(token: &str, user: User) -> Self {
        Self(vec![Token { user, written: Some(Secret::new(token)), file: None }])
    }

    /// Also gives the file of the token that the agent made itself, if the settings name none.
    pub fn load(settings: &WebSettings, data_dir: &Path) -> Result<(Self, Option<PathBuf>)> {
        let has_none = settings.token_file.is_none() && settings.tokens.is_empty();
        let own = has_none.then(|| make_own(&data_dir.join(OWN_FILE))).transpose()?;
        let admin = settings.token_file.as_deref().or(own.as_deref()).map(|file| Token {
            user: User { name: ADMIN.into(), role: Role::Admin },
            written: None,
            file: Some(file.into()),
        });
        let named = settings.tokens.iter().map(|(name, token)| Token {
            user: User { name: name.clone(), role: token.role },
            written: token.token.clone(),
            file: token.token_file.as_deref().map(Into::into),
        });
        let (tokens, mut seen) = (Vec::from_iter(admin.into_iter().chain(named)), Vec::new());
        for token @ Token { user: User { name, .. }, .. } in &tokens {
            let text = token.read().map_err(|error| anyhow!("the web token `{name}`: {error:#}; {HOW_TO_MAKE}"))?;
            ensure!(!seen.contains(&text), "the web token `{name}` is the same as another; {HOW_TO_MAKE}");
            seen.push(text);
        }
        Ok((Self(tokens), own))
    }

    /// Digests are compared, so the time that it takes tells nothing about a token.
    pub fn user_of(&self, offered: &str) -> Option<User> {
        let offered = digest(&SHA256, offered.as_bytes());
        let is_offered = |text: String| digest(&SHA256, text.as_bytes()).as_ref() == offered.as_ref();
        self.0.iter().find(|token| token.read().is_ok_and(is_offered)).map(|token| token.user.clone())
    }
}

/// An empty file is one that a power cut caught.
fn make_own(path: &Path) -> Result<PathBuf> {
    if !path.metadata().is_ok_and(|file| file.len() > 0) {
        let token = new_token()?;
        let file = File::options().create(true).write(true).truncate(true).mode(0o600).open(path);
        file.and_then(|mut file| writeln!(file, "{token}").and_then(|()| file.sync_all()))
            .with_context(|| format!("cannot keep a web token in {}; set web.token_file", path.display()))?;
    }
    Ok(std::path::absolute(path)?)
}
