//! `weirgate fleet`.

mod broker;
mod list;
mod push;

use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use clap::{Args, Subcommand};
use weirgate_core::Period;

use self::broker::Broker;
use self::push::{Change, Push, Rollback};
use super::door::Door;
use super::operate::{self, FlowAction};
use super::{print_json, wrong_call};
use crate::commands::WrongCall;
use crate::fleet::operator::{Census, Remote, some_of};
use crate::fleet::{PublicKey, Selector, SigningKey};

#[derive(Args)]
pub struct Fleet {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    broker: Broker,
}

#[derive(Subcommand)]
enum Action {
    /// Make a signing key: NAME.key stays with you, and NAME.pub goes to the devices
    Keygen { name: PathBuf },
    /// Show each device's version, health and queues
    List {
        /// Ids like gw-1,gw-2, or labels like region=north
        #[arg(default_value = "all")]
        selector: Selector,
        /// Go on, and show each change
        #[arg(long)]
        watch: bool,
    },
    /// Show the fleet, and how a rollout is going, in a browser
    #[cfg(feature = "web")]
    Console {
        /// A loopback address and port
        #[arg(long, default_value = "127.0.0.1:8687", value_name = "ADDRESS")]
        listen: weirgate_net::Listen,
    },
    /// Sign a flow and send it to devices, which run it on trial
    Push(Push),
    /// Show what has been pushed
    History,
    /// Take back the last push, or push the flow of an earlier version again; either is a new version
    Rollback(Rollback),
    /// Run a command on one device, such as `status`, `queue peek` or `tap`
    On {
        #[arg(value_parser = one_id)]
        device: String,
        /// How long the device may take to answer
        #[arg(long, default_value = "2m", value_name = "PERIOD")]
        timeout: Period,
        #[command(subcommand)]
        action: operate::Action,
    },
    /// Replace your key with another on every device
    Rotate {
        /// The new private key
        #[arg(value_name = "NEW_KEY")]
        successor: PathBuf,
        #[command(flatten)]
        change: Change,
    },
    /// Make every device trust another key as well
    Trust {
        #[arg(value_name = "PUB")]
        other: PathBuf,
        #[command(flatten)]
        change: Change,
    },
    /// Make every device refuse another's key from now on
    Revoke {
        #[arg(value_name = "PUB")]
        other: PathBuf,
        #[command(flatten)]
        change: Change,
    },
    /// Remove devices that are gone for good from the list
    Forget {
        #[arg(value_name = "DEVICE", required = true, value_parser = one_id)]
        devices: Vec<String>,
    },
}

fn one_id(text: &str) -> Result<String, &'static str> {
    crate::identity::is_valid(text).then(|| text.into()).ok_or("an id has up to 64 letters, digits, `.`, `_` and `-`")
}

impl Fleet {
    pub async fn run(self, json: bool, out: &mut impl Write) -> Result<()> {
        let done = self.action.run(&self.broker, json, out).await;
        weirgate_mqtt::close_links().await;
        out.flush()?;
        done
    }
}

impl Action {
    async fn run(self, broker: &Broker, json: bool, out: &mut impl Write) -> Result<()> {
        let public_keys = |path: &Path| PublicKey::read(path).map_err(wrong_call);
        match self {
            Self::Keygen { name } => keygen(&name, json, out),
            Self::List { selector, watch } => {
                list::devices(&broker.operator().await?, &selector, watch, json, out).await
            }
            #[cfg(feature = "web")]
            Self::Console { listen } => crate::web::serve_fleet(&broker.operator().await?, listen, out).await,
            Self::History => list::history(&broker.operator().await?, json, out).await,
            Self::Push(push) => push.run(broker, json, out).await,
            Self::Rollback(rollback) => rollback.run(broker, json, out).await,
            // A flow from afar is always a push, with its trial and within what the device allows.
            Self::On { device, action: operate::Action::Flow(FlowAction::Apply { flow }), .. } => {
                Push::to_one(flow, &device, false).run(broker, json, out).await
            }
            Self::On { device, action: operate::Action::Flow(FlowAction::Try { flow }), .. } => {
                Push::to_one(flow, &device, true).run(broker, json, out).await
            }
            Self::On { device, timeout, action } => {
                let remote = Remote::open(broker.publisher().await?, &device, timeout.0).await?;
                action.run(&mut Door::Remote(Box::new(remote), device), json, out).await
            }
            Self::Rotate { successor, change } => {
                let successor = SigningKey::read(&successor).map_err(wrong_call)?;
                let publisher = broker.publisher().await?;
                let (old, new) = (publisher.key.public(), successor.public());
                ensure!(old != new, WrongCall("that is the key in use; `weirgate fleet keygen` makes another".into()));
                let (_, offline) = Census::take(&publisher.operator, &Selector::All).await?.divide(&Selector::All);
                let changed = change.change_keys(&publisher, vec![new], vec![old], json, out).await;
                publisher.hand_over_to(&successor, &offline).await.and(changed)
            }
            Self::Trust { other, change } => {
                let trust = public_keys(&other)?;
                change.change_keys(&broker.publisher().await?, trust, Vec::new(), json, out).await
            }
            Self::Revoke { other, change } => {
                let (revoke, publisher) = (public_keys(&other)?, broker.publisher().await?);
                let own = "that is your own key; `weirgate fleet rotate` replaces it";
                ensure!(!revoke.contains(&publisher.key.public()), WrongCall(own.into()));
                change.change_keys(&publisher, Vec::new(), revoke, json, out).await
            }
            Self::Forget { devices } => {
                let (operator, ids) = (broker.operator().await?, BTreeSet::from_iter(devices));
                let selector = Selector::Ids(ids.clone());
                match Census::take(&operator, &selector).await?.divide(&selector) {
                    (online, _) if online.is_empty() => operator.forget(&ids).await,
                    (online, _) => bail!(WrongCall(format!("these are still online: {}", some_of(&online)))),
                }
            }
        }
    }
}

fn keygen(name: &Path, json: bool, out: &mut impl Write) -> Result<()> {
    let [private, public] = SigningKey::generate(name).map_err(wrong_call)?;
    if json {
        return print_json(out, &serde_json::json!({ "private": private, "public": public }));
    }
    writeln!(out, "{} signs pushes and commands; keep it secret", private.display())?;
    Ok(writeln!(out, "{} goes to each device, under `fleet.trusted_keys` in agent.yaml", public.display())?)
}
