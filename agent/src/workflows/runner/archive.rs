//! Runs in the store. Each change of a run is one commit, which rewrites only the entries that differ.
//!
//! The index has a small entry for each run. A run's values, each of its steps and each step's log are entries of an
//! owner of its own, and the runs of one definition share its text. Each entry is a version byte and JSON.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use weirgate_store::{Commit, Key, Store};

use super::log::Log;
use crate::workflows::definition::Definition;
use crate::workflows::run::{Run, Summary};

const VERSION: u8 = 1;
/// The queues of a step's flow have a dot in their flow's name, so these cannot be taken for them.
const RUNS: &str = "runs";
const DEFINITIONS: &str = "definitions";
const NEXT_ID: &str = "next";
const HEAD: &str = "head";

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = vec![VERSION];
    serde_json::to_writer(&mut bytes, value).expect("it has only text keys");
    bytes
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let [VERSION, json @ ..] = bytes else { bail!("it was stored by a newer Weirgate") };
    Ok(serde_json::from_slice(json)?)
}

/// What is known of a run without reading it.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub summary: Summary,
    /// The run that it is a part of, through any number of parents, or else its own id.
    pub root: u64,
    /// The digest of its definition.
    pub definition: String,
    pub definition_bytes: u64,
    /// Another request with this key is a repeat.
    pub once: Option<String>,
    /// The fingerprint of what was asked for.
    pub request: u64,
    pub steps: usize,
    /// What it took in the store at the last change of its summary.
    pub bytes: u64,
}

#[derive(Default)]
pub struct Index {
    pub entries: BTreeMap<u64, Entry>,
    pub next_id: u64,
}

fn index_key() -> Key {
    Key::new(RUNS, "index")
}

fn run_key(id: u64) -> Key {
    Key::new(RUNS, &id.to_string())
}

pub async fn load_index(store: &Store) -> Result<Index> {
    let mut index = Index { next_id: 1, ..Index::default() };
    for (key, bytes) in store.state(&index_key()).await?.iter() {
        let read = match key.parse::<u64>() {
            Ok(id) => decode(bytes).map(|entry| drop(index.entries.insert(id, entry))).map(|()| id + 1),
            Err(_) => decode(bytes),
        };
        match read {
            Ok(next_id) => index.next_id = index.next_id.max(next_id),
            Err(error) => tracing::warn!("cannot read run {key}: {error:#}"),
        }
    }
    Ok(index)
}

pub async fn load_run(store: &Store, entry: &Entry) -> Result<(Run, Log)> {
    let (id, state) = (entry.summary.id, store.state(&run_key(entry.summary.id)).await?);
    let part = |key: &str| state.get(key).with_context(|| format!("a part of run {id} was lost to damage"));
    let steps = (0..entry.steps).map(|at| decode(part(&format!("step {at}"))?)).collect::<Result<_>>()?;
    let lines =
        (0..entry.steps).map(|at| state.get(&format!("log {at}")).and_then(|it| decode(it).ok()).unwrap_or_default());
    Ok((Run { summary: entry.summary.clone(), steps, ..decode(part(HEAD)?)? }, Log::of(lines)))
}

pub async fn load_definition(store: &Store, digest: &str) -> Result<Definition> {
    decode(store.state(&Key::new(DEFINITIONS, digest)).await?.get(HEAD).context("its definition was lost to damage")?)
}

#[derive(Default)]
pub struct Changes(pub Commit);

impl Changes {
    fn set(&mut self, owner: Key, key: &str, value: Option<Vec<u8>>) {
        self.0.state.push((owner, (key.into(), value.map(Into::into))));
    }

    pub fn next_id(&mut self, id: u64) {
        self.set(index_key(), NEXT_ID, Some(encode(&id)));
    }

    pub fn entry(&mut self, entry: &Entry) {
        self.set(index_key(), &entry.summary.id.to_string(), Some(encode(entry)));
    }

    pub fn definition(&mut self, digest: &str, definition: Option<&Definition>) {
        self.set(Key::new(DEFINITIONS, digest), HEAD, definition.map(encode));
    }

    pub fn run(&mut self, run: &Run, before: Option<&Run>) {
        let owner = run_key(run.summary.id);
        if before.is_none_or(|before| before.outputs != run.outputs) {
            let (params, outputs) = (run.params.clone(), run.outputs.clone());
            self.set(owner.clone(), HEAD, Some(encode(&Run { time: run.time, params, outputs, ..Run::default() })));
        }
        for (at, step) in run.steps.iter().enumerate() {
            if before.is_none_or(|before| before.steps[at] != *step) {
                self.set(owner.clone(), &format!("step {at}"), Some(encode(step)));
            }
        }
    }

    pub fn log(&mut self, id: u64, log: &mut Log) {
        log.take_unsaved(|at, lines| self.set(run_key(id), &format!("log {at}"), Some(encode(lines))));
    }

    pub fn delete(&mut self, entry: &Entry) {
        let id = entry.summary.id;
        self.set(index_key(), &id.to_string(), None);
        let of_steps = (0..entry.steps).flat_map(|at| [format!("step {at}"), format!("log {at}")]);
        of_steps.chain([HEAD.into()]).for_each(|key| self.set(run_key(id), &key, None));
    }
}
