//! Runs commands on devices. Each is sent once: if its answer is lost, nobody but the caller may decide to repeat it.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use serde_json::value::{RawValue, to_raw_value};
use tokio::time::{Instant, timeout_at};
use weirgate_core::ByteSize;

use super::Publisher;
use crate::commands::{Answer, Command, WrongCall};
use crate::fleet::keys::nonce;
use crate::fleet::post::{Heard, Listener};
use crate::fleet::protocol::{AnswerPart, Ask, BundleId, MAX_ANSWER, MAX_PAYLOAD, Request};

const HELLO_PATIENCE: Duration = Duration::from_secs(10);
const DEVICES_AT_ONCE: usize = 100;

type Answers = BTreeMap<String, Result<Box<RawValue>>>;

pub struct Remote {
    publisher: Publisher,
    listener: Listener,
    /// How long a device may be silent while its answer is awaited.
    patience: Duration,
    sessions: HashMap<String, String>,
}

/// An answer that is coming in.
struct Awaited {
    request: String,
    parts: BTreeMap<usize, String>,
    bytes: usize,
}

impl Remote {
    /// `device` is an id, or `+` for any.
    pub async fn open(publisher: Publisher, device: &str, patience: Duration) -> Result<Self> {
        let listener = publisher.operator.listen(&[publisher.operator.topics.device(device, "answer")], drop).await?;
        Ok(Self { publisher, listener, patience, sessions: HashMap::new() })
    }

    pub async fn call(&mut self, device: &str, command: &Command) -> Result<Box<RawValue>> {
        let answers = self.ask(&[device.into()], &Ask::Command(to_raw_value(command)?)).await?;
        answers.into_values().next().expect("each device has an outcome")
    }

    /// Has each device try a bundle on its recent input. The broker keeps it only as long as that takes.
    pub async fn dry_run(&mut self, devices: &[String], bundle: &[u8]) -> Result<Answers> {
        let operator = self.publisher.operator.clone();
        // Then a push has left it, whether or not the history still says so.
        let was_there = operator.download(&BundleId::of(bundle)).await.is_ok();
        let (bundle, mut answers) = (operator.upload(bundle).await?, Answers::new());
        for some in devices.chunks(DEVICES_AT_ONCE) {
            answers.extend(self.ask(some, &Ask::DryRun(bundle.clone())).await?);
        }
        if !was_there && !operator.history().await?.holds(&bundle) {
            operator.discard(&bundle).await?;
        }
        Ok(answers)
    }

    async fn ask(&mut self, devices: &[String], ask: &Ask) -> Result<Answers> {
        let strangers: Vec<_> = devices.iter().filter(|id| !self.sessions.contains_key(*id)).collect();
        let silent = |id: &str| anyhow!("{id} does not answer; `weirgate fleet list` shows which devices are online");
        let mut answers = self.exchange(strangers, &Ask::Hello, HELLO_PATIENCE.min(self.patience), &silent).await?;
        answers.retain(|_, answer| answer.is_err());
        let greeted = devices.iter().filter(|id| !answers.contains_key(*id)).collect();
        let unsure =
            |id: &str| anyhow!("{id} has not answered in time; it may or may not have carried out the command");
        answers.extend(self.exchange(greeted, ask, self.patience, &unsure).await?);
        Ok(answers)
    }

    async fn exchange(
        &mut self,
        devices: Vec<&String>,
        ask: &Ask,
        patience: Duration,
        late: &dyn Fn(&str) -> anyhow::Error,
    ) -> Result<Answers> {
        let (operator, mut awaited, mut sent) = (self.publisher.operator.clone(), HashMap::new(), Vec::new());
        for device in devices {
            let (id, session) = (nonce()?, self.sessions.get(device).cloned());
            let line = self
                .publisher
                .sign(Request { device: device.clone(), session, id: id.clone(), ask: ask.clone() })?
                .line();
            let too_large = || WrongCall(format!("the command is over the limit of {}", ByteSize(MAX_PAYLOAD as u64)));
            ensure!(line.len() <= MAX_PAYLOAD, too_large());
            sent.push(operator.post.publish(operator.topics.device(device, "command"), line.into(), false));
            awaited.insert(device.clone(), Awaited { request: id, parts: BTreeMap::new(), bytes: 0 });
        }
        for publication in sent {
            operator.patiently(publication).await?;
        }
        let (mut answers, mut deadline) = (Answers::new(), Instant::now() + patience);
        while !awaited.is_empty()
            && let Ok(heard) = timeout_at(deadline, self.listener.next()).await
        {
            let Heard::Message(message) = heard? else { continue };
            let Some((device, _)) = operator.topics.split(&message.topic) else { continue };
            let Ok(part) = serde_json::from_slice::<AnswerPart>(&message.payload) else { continue };
            let Some(answer) = awaited.get_mut(device).filter(|it| it.request == part.id) else { continue };
            // Empty parts count too, so that no device can keep the operator waiting for ever.
            answer.bytes += part.text.len().max(1 << 10);
            answer.parts.insert(part.part, part.text);
            self.sessions.insert(device.into(), part.session);
            deadline = Instant::now() + patience;
            let outcome = match answer.parts.len() >= part.parts {
                _ if answer.bytes > 2 * MAX_ANSWER => Err(anyhow!("the answer of {device} is too large")),
                true => Answer::read(answer.parts.values().map(String::as_str).collect::<String>().as_bytes()),
                false => continue,
            };
            answers.insert(device.into(), outcome);
            awaited.remove(device);
        }
        answers.extend(awaited.into_keys().map(|device| (late(&device), device)).map(|(error, id)| (id, Err(error))));
        Ok(answers)
    }
}
