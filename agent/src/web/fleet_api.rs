//! The routes of `weirgate fleet console`, which only looks: it needs no key.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::Write;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::Value;
use tokio::time::Instant;
use weirgate_net::Listen;

use super::route::{Nothing, Route, Session, to_json};
use super::server::{Entrance, Pulse, Server};
use super::settings::Role;
use super::tokens::{Tokens, User, new_token};
use crate::commands::WrongCall;
use crate::fleet::Selector;
use crate::fleet::operator::{Census, Deed, Device, Entry, Operator, State, verdict_on_push};

const PACE: Duration = Duration::from_secs(1);

#[derive(Serialize)]
struct Overview<'a> {
    devices: &'a BTreeMap<String, Device>,
    /// Newest first.
    history: &'a [Entry],
    rollout: Option<Progress<'a>>,
    /// Why this may be out of date.
    problem: Option<String>,
}

/// The last push, and how far each device that it is meant for has got.
#[derive(Serialize)]
struct Progress<'a> {
    push: &'a Entry,
    devices: BTreeMap<&'a str, State>,
}

impl<'a> Progress<'a> {
    fn of(history: &'a [Entry], census: &'a Census) -> Option<Self> {
        let push = history.iter().find(|entry| matches!(entry.deed, Deed::Push { .. }))?;
        let is_undone = history.iter().any(|it| matches!(it.deed, Deed::Undo { undone } if undone == push.version));
        let state = |device: &Device| match verdict_on_push(push.version, &device.report) {
            State::Waiting(_) if !device.online => State::Offline,
            State::Waiting(_) if is_undone => State::Reverted,
            state => state,
        };
        Some(Self {
            push,
            devices: census.selected(&push.to).map(|(id, device)| (id.as_str(), state(device))).collect(),
        })
    }
}

/// Runs until the process is stopped.
pub async fn serve_fleet(operator: &Operator, listen: Listen, out: &mut impl Write) -> Result<()> {
    let refusal = "the fleet's console listens on loopback only; reach it from elsewhere with `ssh -L`";
    ensure!(listen.0.ip().to_canonical().is_loopback(), WrongCall(refusal.into()));
    let (token, pulse, overview) = (new_token()?, Pulse::default(), Rc::new(RefCell::new(String::new())));
    let (mut census, mut history, mut server) = (Census::take(operator, &Selector::All).await?, Vec::new(), None);
    loop {
        let mut problem = operator.problem();
        if problem.is_none() {
            match operator.history().await {
                Ok(read) => history = read.0.into_iter().rev().map(|entry| entry.body).collect(),
                Err(error) => problem = Some(format!("{error:#}")),
            }
        }
        pulse.beat(problem.is_none());
        let rollout = Progress::of(&history, &census);
        overview.replace(to_json(&Overview { devices: &census.devices, history: &history, rollout, problem })?);
        if server.is_none() {
            let tokens = Tokens::only(&token, User { name: "operator".into(), role: Role::ReadOnly });
            let entrance = Entrance { title: "Weirgate fleet", listen, tls: None, tokens, pulse: pulse.clone() };
            let started = server.insert(Server::start(entrance, overview.clone(), routes())?);
            writeln!(out, "The fleet's console is at {}#token={token}\nCtrl-C closes it.", started.url)?;
            out.flush()?;
        }
        let until = Instant::now() + PACE;
        while census.follow(until).await? {}
    }
}

fn routes() -> Vec<Route<RefCell<String>>> {
    vec![
        Session::route("fleet"),
        Route::new::<Value, _>(
            "GET /api/v1/fleet",
            "Each device, what has been pushed, and the last rollout's progress",
            async |overview: &RefCell<String>, _, Nothing {}| Ok(overview.borrow().clone()),
        ),
    ]
}
