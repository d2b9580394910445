//! One session with ZooKeeper, rooted at `/weirgate/NAME`.
//!
//! | Path | Kind | Holds |
//! |---|---|---|
//! | `present/ID` | ephemeral | What a node says of itself |
//! | `roster/ID` | | What the coordinator has noted of it |
//! | `coordinator`, `primary` | ephemeral | Nothing: the session that owns one has the role |
//! | `term` | | Nothing: its version rises with each new primary, and fences the writes of the last |
//! | `positions/DIGEST`, `fetched/DIGEST` | | Delivered positions, and the retained values that were fetched |
//! | `flow`, `bundles/PLACE` | | The cluster's flow |
//! | `mail/ID@LETTER` | ephemeral | Questions and answers between nodes |
//!
//! A value is a format byte, then the content. With a password that is a nonce and ChaCha20-Poly1305, bound to its path.

use std::time::Duration;

use actix::Arbiter;
use anyhow::{Context, Result, anyhow, bail, ensure};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hkdf::{HKDF_SHA256, Salt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;
use zookeeper_client::{Acl, Acls, Client, CreateMode, CreateOptions, Error, Permission, SaslOptions, SessionState};

use super::ClusterSettings;
use crate::fleet::random;

pub const PRESENT: &str = "/present";
pub const ROSTER: &str = "/roster";
pub const COORDINATOR: &str = "/coordinator";
pub const PRIMARY: &str = "/primary";
pub const TERM: &str = "/term";
pub const POSITIONS: &str = "/positions";
pub const FETCHED: &str = "/fetched";
pub const FLOW: &str = "/flow";
pub const BUNDLES: &str = "/bundles";
pub const MAIL: &str = "/mail";

/// ZooKeeper hangs up on a request of over a megabyte.
pub const MAX_VALUE: usize = 768 << 10;
/// What stands between the name of a long value and the number of each further piece.
pub const PIECE_MARK: char = '#';

const PLAIN: u8 = 1;
const SEALED: u8 = 2;
const HOME: &str = "/weirgate";
/// Any user may add a cluster there, and none may delete another's.
static HOME_ACL: [Acl; 2] =
    [Acl::new_const(Permission::CREATE, "world", "anyone"), Acl::new_const(Permission::READ, "world", "anyone")];
const GOODBYE_PATIENCE: Duration = Duration::from_secs(1);

pub struct Session {
    pub client: Client,
    key: Option<LessSafeKey>,
}

impl Session {
    /// Its pings come from `thread`, so that long work on this one, such as checking a large flow, costs no role.
    pub async fn open(settings: &ClusterSettings, thread: &Arbiter) -> Result<Self> {
        let password = weirgate_net::read_secret(settings.password.as_ref(), settings.password_file.as_deref())?;
        ensure!(password.as_deref() != Some(""), "the cluster's password is empty");
        let key = password.as_ref().map(|password| derive_key(password, &settings.name)).transpose()?;
        let mut connector = Client::connector().with_session_timeout(settings.timeout.0).with_fail_eagerly();
        if let Some(password) = password {
            connector = connector.with_sasl(SaslOptions::digest_md5(settings.username.clone(), password));
        }
        let ((reply, connected), addresses) = (oneshot::channel(), settings.addresses());
        thread.spawn(async move { _ = reply.send(connector.connect(&addresses).await) });
        let mut session = Self { client: connected.await??, key };
        let root = format!("{HOME}/{}", settings.name);
        let home = CreateMode::Persistent.with_acls(Acls::new(&HOME_ACL));
        for (path, options) in [(HOME, home), (&root, session.options(CreateMode::Persistent))] {
            session.make(path, &options).await?;
        }
        session.client = session.client.chroot(root).ok().context("the cluster's name is no path")?;
        for path in ["/", PRESENT, ROSTER, TERM, POSITIONS, FETCHED, FLOW, BUNDLES, MAIL] {
            session.make(path, &session.options(CreateMode::Persistent)).await?;
            // A cluster may have been given its password later.
            if session.key.is_some() && session.client.get_acl(path).await?.0.iter().any(|it| it.scheme() == "world") {
                session.client.set_acl(path, &Acls::creator_all(), None).await?;
            }
        }
        Ok(session)
    }

    /// It looks first, since even a refused write goes into ZooKeeper's log.
    async fn make(&self, path: &str, options: &CreateOptions<'_>) -> Result<()> {
        if self.client.check_stat(path).await?.is_none() {
            allow(self.client.create(path, &[], options).await, Error::NodeExists)?;
        }
        Ok(())
    }

    pub fn options(&self, mode: CreateMode) -> CreateOptions<'static> {
        mode.with_acls(if self.key.is_some() { Acls::creator_all() } else { Acls::anyone_all() })
    }

    pub fn id(&self) -> i64 {
        self.client.session_id().0
    }

    pub fn is_connected(&self) -> bool {
        self.client.state() == SessionState::SyncConnected
    }

    pub fn is_sealed(&self) -> bool {
        self.key.is_some()
    }

    pub fn seal(&self, path: &str, mut content: Vec<u8>) -> Result<Vec<u8>> {
        let Some(key) = &self.key else { return Ok([&[PLAIN], &content[..]].concat()) };
        let nonce: [u8; NONCE_LEN] = random()?;
        let sealed = key.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(path), &mut content);
        sealed.ok().context("cannot encrypt")?;
        Ok([&[SEALED], &nonce[..], &content].concat())
    }

    pub fn unseal(&self, path: &str, value: &[u8]) -> Result<Vec<u8>> {
        let opened = match (value, &self.key) {
            ([PLAIN, content @ ..], None) => Some(content.to_vec()),
            ([SEALED, rest @ ..], Some(key)) => rest.split_first_chunk().and_then(|(nonce, sealed)| {
                let nonce = Nonce::assume_unique_for_key(*nonce);
                key.open_in_place(nonce, Aad::from(path), &mut sealed.to_vec()).ok().map(|content| content.to_vec())
            }),
            _ => None,
        };
        opened.with_context(|| format!("{path} in ZooKeeper was written with another password, or by a newer agent"))
    }

    pub fn encode(&self, path: &str, value: &impl Serialize) -> Result<Vec<u8>> {
        self.seal(path, serde_json::to_vec(value)?)
    }

    pub fn decode<T: DeserializeOwned>(&self, path: &str, value: &[u8]) -> Result<T> {
        serde_json::from_slice(&self.unseal(path, value)?).with_context(|| format!("cannot read {path} in ZooKeeper"))
    }

    /// Writes content of any length, in pieces. The first, which says how many follow, is written last.
    pub async fn put(&self, path: &str, content: Vec<u8>, mode: CreateMode) -> Result<()> {
        let (sealed, options) = (self.seal(path, content)?, self.options(mode));
        let pieces: Vec<_> = sealed.chunks(MAX_VALUE).collect();
        let Ok(more) = u8::try_from(pieces.len() - 1) else { bail!("{} bytes are too many to pass on", sealed.len()) };
        for number in 1..=more {
            self.client.create(&piece(path, number), pieces[usize::from(number)], &options).await?;
        }
        self.client.create(path, &[&[more], pieces[0]].concat(), &options).await?;
        Ok(())
    }

    pub async fn get(&self, path: &str) -> Result<Vec<u8>> {
        let (first, _) = self.client.get_data(path).await?;
        let (more, start) = first.split_first().ok_or_else(|| anyhow!("{path} in ZooKeeper is empty"))?;
        let mut sealed = start.to_vec();
        for number in 1..=*more {
            sealed.extend(self.client.get_data(&piece(path, number)).await?.0);
        }
        self.unseal(path, &sealed)
    }

    /// Deletes what [`Self::put`] has written, or begun to.
    pub async fn discard(&self, path: &str) -> Result<()> {
        let (folder, name) = path.rsplit_once('/').unwrap_or_default();
        let mut names = self.client.list_children(folder).await?;
        names.retain(|it| it.split(PIECE_MARK).next() == Some(name));
        names.sort_unstable();
        for name in names {
            allow(self.client.delete(&format!("{folder}/{name}"), None).await, Error::NoNode)?;
        }
        Ok(())
    }

    /// Gives up this node's place and roles now, where closing the session would wait for its last holder.
    pub async fn withdraw(&self) {
        let withdrawn = async {
            let mut writer = self.client.new_multi_writer();
            for path in self.client.list_ephemerals("/").await?.iter().filter(|path| !path.starts_with(MAIL)) {
                writer.add_delete(path, None)?;
            }
            anyhow::Ok(writer.commit().await?)
        };
        _ = tokio::time::timeout(GOODBYE_PATIENCE, withdrawn).await;
    }
}

fn piece(path: &str, number: u8) -> String {
    format!("{path}{PIECE_MARK}{number}")
}

fn derive_key(password: &str, cluster: &str) -> Result<LessSafeKey> {
    let (secret, info) =
        (Salt::new(HKDF_SHA256, b"weirgate-cluster-1").extract(password.as_bytes()), [cluster.as_bytes()]);
    let key = secret.expand(&info, &CHACHA20_POLY1305).ok().context("cannot derive the cluster's key")?;
    Ok(LessSafeKey::new(UnboundKey::from(key)))
}

/// `None` for the one error that is no failure.
pub fn allow<T>(outcome: Result<T, impl Into<Error>>, harmless: Error) -> Result<Option<T>> {
    match outcome.map_err(Into::into) {
        Ok(done) => Ok(Some(done)),
        Err(error) if error == harmless => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// What an operator can do something about.
pub fn explain(error: &anyhow::Error, settings: &ClusterSettings) -> String {
    let ClusterSettings { name, username, .. } = settings;
    match error.downcast_ref() {
        Some(Error::AuthFailed) => {
            format!("ZooKeeper refuses the login of `{username}`; check the password, here and in its JAAS file")
        }
        Some(Error::NoAuth) => format!("ZooKeeper keeps `{name}` for another user; check `username` and `password`"),
        Some(Error::InvalidAcl) => {
            "ZooKeeper has not checked the login; give it a JAAS file, as in configs/cluster".into()
        }
        Some(Error::NoHosts | Error::Timeout | Error::ConnectionLoss | Error::Custom(_)) => {
            format!("ZooKeeper does not answer at {}", settings.addresses())
        }
        Some(Error::SessionExpired) => "the session with ZooKeeper has timed out".into(),
        Some(other) => format!("ZooKeeper: {other}"),
        None => format!("{error:#}"),
    }
}
