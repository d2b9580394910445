//! A flow and the files that travel with it. The same bytes are sent, and kept on the device.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use weirgate_core::ByteSize;
use weirgate_core::settings::{Findings, Node, Shape, SourceFile};

use super::keys::sha256;
use super::protocol::{BundleId, MAX_BUNDLE};
use crate::flows::first_written_secret;

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Bundle {
    format: u32,
    /// The flow file's name, for messages.
    pub name: String,
    pub flow: String,
    /// In base64, by the path as the flow writes it.
    files: BTreeMap<String, String>,
}

impl Bundle {
    /// Refuses a secret, since every device can read a bundle and the broker keeps it.
    pub fn pack(file: &Arc<SourceFile>) -> Result<Self> {
        let mut flow = Node::parse(file).map_err(|mistake| {
            let mut findings = Findings::default();
            findings.push(mistake);
            findings
        })?;
        let (path, mut named) = (&file.path, BTreeSet::new());
        let is_flow = flow.get("processors").or(flow.get("workflows")).is_some();
        ensure!(is_flow, "{} is no flow: it has no `processors`", path.display());
        if let Some(key) = first_written_secret(file) {
            bail!("`{key}` is written out in the flow; write \"${{NAME}}\", and set NAME on each device");
        }
        visit_carried_paths(&mut flow, &mut |written| _ = named.insert(written.clone()));
        let (mut files, mut total) = (BTreeMap::new(), 0u64);
        for written in named.into_iter().filter(|written| is_below(written)) {
            let beside = path.with_file_name(&written);
            let Some(size) = beside.metadata().ok().filter(|it| it.is_file()).map(|it| it.len()) else { continue };
            total = total.saturating_add(size);
            check_size(total).with_context(|| format!("cannot send {written}"))?;
            let content = std::fs::read(&beside).with_context(|| format!("cannot read {}", beside.display()))?;
            let is_key = String::from_utf8_lossy(&content).contains("PRIVATE KEY-----");
            ensure!(!is_key, "{written} holds a private key, which belongs on the device and not in a push");
            files.insert(written, STANDARD.encode(content));
        }
        let name = path.file_name().unwrap_or_default().to_string_lossy().into();
        let bundle = Self { format: FORMAT, name, flow: file.text.replace("\r\n", "\n"), files };
        check_size(bundle.to_bytes().len() as u64)?;
        Ok(bundle)
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Head {
            format: u32,
        }
        let Head { format } = serde_json::from_slice(bytes).context("the bundle is not valid")?;
        ensure!(format == FORMAT, "the bundle has format {format}, which needs a newer agent");
        serde_json::from_slice(bytes).context("the bundle is not valid")
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("it holds only text and a number")
    }

    #[cfg(feature = "cluster")]
    pub fn has_same_content(&self, other: &Self) -> bool {
        self.flow == other.flow && self.files == other.files
    }

    pub fn file_names(&self) -> impl Iterator<Item = &String> {
        self.files.keys()
    }

    pub fn file(&self, written: &str) -> Result<Vec<u8>> {
        STANDARD.decode(&self.files[written]).with_context(|| format!("{written} is not in base64"))
    }
}

impl BundleId {
    pub fn of(bytes: &[u8]) -> Self {
        Self { sha256: sha256(bytes), size: bytes.len() as u64 }
    }

    /// The digest becomes part of a topic and of a file's name.
    pub fn check(&self) -> Result<()> {
        let is_digest = self.sha256.len() == 64 && self.sha256.bytes().all(|byte| byte.is_ascii_hexdigit());
        ensure!(is_digest, "the bundle's `sha256` is not 64 hexadecimal digits");
        check_size(self.size)
    }
}

fn check_size(size: u64) -> Result<()> {
    let limit = ByteSize(MAX_BUNDLE as u64);
    ensure!(size <= limit.0, "the bundle has {size} bytes, over the limit of {limit}");
    Ok(())
}

fn is_below(path: &str) -> bool {
    Path::new(path).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

/// Makes a flow name its carried files where they are kept.
pub fn place_carried_files(flow: &mut Node, carried: &[(String, PathBuf)]) {
    visit_carried_paths(flow, &mut |path| {
        if let Some((_, place)) = carried.iter().find(|(written, _)| written == path) {
            *path = place.to_string_lossy().into();
        }
    });
}

/// Visits the paths whose files can travel: authorities, tables, modules, and input that is read once. The rest is the
/// device's own, such as its certificate, its logs and its output.
fn visit_carried_paths(flow: &mut Node, visit: &mut dyn FnMut(&mut String)) {
    fn texts(node: Option<&mut Node>, visit: &mut dyn FnMut(&mut String)) {
        match node.map(|node| &mut node.shape) {
            Some(Shape::Scalar { text, .. }) => visit(text),
            Some(Shape::List(items)) => items.iter_mut().for_each(|item| texts(Some(item), visit)),
            _ => {}
        }
    }
    let is = |key, word: &str| flow.get(key).and_then(Node::as_str).is_some_and(|it| it.eq_ignore_ascii_case(word));
    if is("follow", "false") && !is("delete", "true") && flow.get("move_to").is_none() {
        texts(flow.get_mut("paths"), visit);
    }
    match flow.get("type").and_then(Node::as_str) {
        Some("lookup") => texts(flow.get_mut("table"), visit),
        Some("wasm") => texts(flow.get_mut("module"), visit),
        _ => {}
    }
    texts(flow.get_mut("tls").and_then(|tls| tls.get_mut("ca")), visit);
    flow.entries_mut().iter_mut().for_each(|(_, value)| visit_carried_paths(value, visit));
}
