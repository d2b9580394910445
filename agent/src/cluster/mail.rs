//! Questions and answers between nodes. Each is an ephemeral value in ZooKeeper, which its reader deletes.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use futures_util::future::join_all;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use tokio::sync::oneshot;
use tokio::time::timeout;
use weirgate_core::settings::suggest;
use zookeeper_client::CreateMode;

use super::transfer::Load;
use super::view::View;
use super::zookeeper::{MAIL, PIECE_MARK, Session};
use super::{Cluster, Node};
use crate::commands::{Answer, Command, WrongCall};
use crate::fleet::nonce;

/// In postcard, so new kinds go at the end.
#[derive(Serialize, Deserialize)]
pub enum Ask {
    Status,
    /// Who calls, and a command in JSON.
    Command(String, String),
    CheckFlow(String),
    TakeRecords(Load),
}

impl Ask {
    pub fn command(who: &str, command: &Command) -> Option<Self> {
        Some(Self::Command(who.into(), serde_json::to_string(command).ok()?))
    }

    /// A frozen node must not keep a look at the others waiting for long.
    fn patience(&self) -> Duration {
        Duration::from_secs(if matches!(self, Self::Status) { 3 } else { 30 })
    }
}

#[derive(Serialize, Deserialize)]
enum Letter {
    Question {
        from: String,
        ask: Ask,
    },
    /// An [`Answer`] in JSON, under the name of its question.
    Answer(String),
}

/// By the name of the question.
pub type Awaited = RefCell<HashMap<String, oneshot::Sender<String>>>;

fn mailbox_of(id: &str) -> String {
    format!("{MAIL}/{id}@")
}

impl Session {
    async fn post(&self, path: &str, letter: &Letter) -> Result<()> {
        self.put(path, weirgate_core::stored::write(Vec::new(), letter), CreateMode::Ephemeral).await
    }
}

impl View {
    pub fn no_such_node(&self, id: &str) -> WrongCall {
        WrongCall(format!(
            "the cluster has no node `{id}`; {}",
            suggest(id, self.ids().into_iter().map(String::as_str))
        ))
    }
}

impl Cluster {
    pub(super) fn mailbox(&self) -> String {
        mailbox_of(self.id())
    }

    pub(super) async fn ask<T: DeserializeOwned>(&self, view: &View, id: &str, ask: Ask) -> Result<T> {
        let (name, patience, (reply, answer)) = (nonce()?, ask.patience(), oneshot::channel());
        let (path, mut views) = (mailbox_of(id) + &name, self.view.subscribe());
        self.awaited.borrow_mut().retain(|_, reply| !reply.is_closed());
        self.awaited.borrow_mut().insert(name, reply);
        let exchange = async {
            view.session.post(&path, &Letter::Question { from: self.id().into(), ask }).await?;
            anyhow::Ok(answer.await?)
        };
        let asked = view.present.get(id).map(|(_, stat)| stat.ephemeral_owner);
        let is_gone = |view: &Option<Rc<View>>| {
            view.as_ref().is_none_or(|it| it.present.get(id).map(|it| it.1.ephemeral_owner) != asked)
        };
        let answer = tokio::select! {
            answer = timeout(patience, exchange) => answer.unwrap_or_else(|_| Err(anyhow!("it does not answer"))),
            _ = views.wait_for(is_gone) => Err(anyhow!("it is out of touch")),
        };
        if answer.is_err() {
            let session = view.session.clone();
            actix::spawn(async move { session.discard(&path).await });
        }
        serde_json::from_slice(Answer::read(answer?.as_bytes())?.get().as_bytes()).context("cannot read its answer")
    }

    /// Asks side by side each other node that is there, and for which there is a question.
    pub(super) async fn ask_others<T: DeserializeOwned>(
        &self,
        view: &View,
        question: impl Fn(&str) -> Option<Ask>,
    ) -> BTreeMap<String, Result<T>> {
        let asked = view.present.keys().filter(|id| *id != self.id()).filter_map(|id| Some((id, question(id)?)));
        join_all(asked.map(async |(id, ask)| (id.clone(), self.ask(view, id, ask).await))).await.into_iter().collect()
    }
}

impl Node {
    pub(super) async fn read_mail(self: Rc<Self>) {
        loop {
            self.has_mail.notified().await;
            if let Ok(view) = self.cluster.view()
                && let Err(error) = self.empty_mailbox(&view.session).await
            {
                tracing::debug!("cannot read the cluster's mail: {error:#}");
            }
        }
    }

    async fn empty_mailbox(self: &Rc<Self>, session: &Rc<Session>) -> Result<()> {
        let mailbox = self.cluster.mailbox();
        for path in session.client.list_children(MAIL).await?.into_iter().map(|name| format!("{MAIL}/{name}")) {
            let Some(name) = path.strip_prefix(&mailbox).filter(|name| !name.contains(PIECE_MARK)) else { continue };
            let letter = session.get(&path).await.and_then(|letter| Ok(postcard::from_bytes(&letter)?));
            session.discard(&path).await?;
            match letter {
                Ok(Letter::Answer(json)) => _ = self.cluster.awaited.borrow_mut().remove(name).map(|it| it.send(json)),
                Ok(Letter::Question { from, ask }) => {
                    let (node, session, path) = (self.clone(), session.clone(), mailbox_of(&from) + name);
                    actix::spawn(async move {
                        let answer = node.serve(&from, ask).await.map_err(|error| node.flows.for_afar(&error));
                        session.post(&path, &Letter::Answer(serde_json::to_string(&Answer::from(answer))?)).await
                    });
                }
                Err(error) => tracing::debug!("a letter from another node is left unread: {error:#}"),
            }
        }
        Ok(())
    }

    async fn serve(&self, from: &str, ask: Ask) -> Result<Box<RawValue>> {
        Ok(match ask {
            Ask::Status => to_raw_value(&self.commands.redacted_status().await?)?,
            Ask::CheckFlow(bundle) => to_raw_value(&self.check_bundle(bundle.as_bytes())?)?,
            Ask::TakeRecords(load) => to_raw_value(&self.take_load(from, load).await?)?,
            Ask::Command(who, json) => match Command::read(json.as_bytes())? {
                command if super::gather::concerns_other_nodes(&command) => {
                    self.commands.execute_here(&format!("{who}, through {from}"), command).await?
                }
                _ => bail!(WrongCall("one node may not ask that of another".into())),
            },
        })
    }
}
