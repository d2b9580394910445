//! Typed settings read from YAML, with every mistake tied to its place in the file.

mod de;
mod finding;
mod scope;
mod types;
mod yaml;

pub use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;

pub use self::finding::{Finding, Findings, Severity, SourceFile, Span, password_in_url, suggest};
pub use self::scope::{Reach, Scope};
pub use self::types::{ByteSize, FilePath, Period, Program, Secret, parse_text};
pub use self::yaml::{Node, Shape, Unset};
use crate::Text;
pub(crate) use crate::text_schema;

/// The one port of a router that need not be connected. What leaves by it unconnected is a dead letter.
pub const UNMATCHED: &str = "unmatched";

/// A processor's settings. Their doc comments become the reference and the JSON Schema.
///
/// Use `#[serde(deny_unknown_fields)]`, and neither `flatten` nor `untagged`, which lose a mistake's place.
/// In a custom error, a second line is shown as the suggestion.
///
/// A field named `connection` is special: the flow may give the name of a shared connection for it, or write
/// that type's keys (`url` and the rest) straight on the processor.
pub trait Settings: DeserializeOwned + JsonSchema + Send + Sync + 'static {
    /// Finds what no single key shows.
    fn check(&self, _objections: &mut Objections) {}

    fn describe(&self) -> Description {
        Description::default()
    }
}

/// What the engine needs to know of a processor to check and wire a flow.
#[derive(Clone, Debug)]
pub struct Description {
    /// Its ports other than `failure`.
    pub ports: Vec<Text>,
    pub emits: Emits,
    /// A source that ends by itself.
    pub finite: bool,
    /// A source whose state is forgotten when the whole job has finished, so that the next run starts over.
    pub starts_over: bool,
    /// A source that every node of a cluster would get the same records from, so by default the primary alone runs it.
    pub runs_once: bool,
    /// Its state tells what the other end holds, so an older copy must never be put back.
    pub mirrors_peer: bool,
    /// Its state holds records that it has taken and not passed on. So an older copy is never put back, and it is
    /// flushed when it leaves the flow.
    pub holds_records: bool,
    /// A transform that may compute for long, and so runs on a thread apart from the sources and sinks.
    pub is_heavy: bool,
    /// A transform that does something outside the agent, and so is not run in a rehearsal unless that is asked for.
    pub has_side_effects: bool,
    /// A sink that must see a record only once it is stored, and so keeps its id and offset through a crash.
    pub needs_stored_records: bool,
    /// A sink that can tell when its last parcel comes again. It gets the next only once no crash can repeat the others.
    pub knows_last_parcel: bool,
    pub resources: Vec<Resource>,
}

impl Default for Description {
    fn default() -> Self {
        let ports = vec!["success".into()];
        Self {
            ports,
            emits: Emits::AsReceived,
            finite: false,
            starts_over: false,
            runs_once: false,
            mirrors_peer: false,
            knows_last_parcel: false,
            holds_records: false,
            needs_stored_records: false,
            is_heavy: false,
            has_side_effects: false,
            resources: Vec::new(),
        }
    }
}

/// The nodes of a cluster on which a source runs.
#[derive(Clone, Copy, Debug, PartialEq, serde::Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RunOn {
    All,
    Primary,
}

/// Whether the records it emits have fields.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Emits {
    AsReceived,
    Unparsed,
    Parsed,
}

/// Something outside that two processors may share only if they agree on how.
#[derive(Clone, Debug)]
pub struct Resource {
    /// As a message would name it, such as "client id `gw` on mqtt://hq:1883".
    pub name: String,
    /// A hash of the settings that must agree, or `None` if it cannot be shared at all.
    pub terms: Option<u64>,
}

/// What [`Settings::check`] found. A key is a dotted path such as `tls.cert`; an absent one points at its parent.
pub struct Objections<'a> {
    node: &'a Node,
    findings: &'a mut Findings,
}

impl Objections<'_> {
    pub fn error(&mut self, key: &str, message: impl Into<String>, help: impl Into<String>) {
        self.findings.push(Finding::error(self.node.locate(key), message).help(help));
    }

    pub fn warning(&mut self, key: &str, message: impl Into<String>, help: impl Into<String>) {
        self.findings.push(Finding::warning(self.node.locate(key), message).help(help));
    }
}

/// Reads a `T`, going on past each mistake to find the next. Gives nothing if there was one.
pub fn read<T: DeserializeOwned>(node: &Node, findings: &mut Findings) -> Option<T> {
    let mut node = node.clone();
    // A key that was taken out, or misspelt, is not also missing.
    let mut excused: Vec<String> = Vec::new();
    loop {
        let error = match T::deserialize(&node) {
            Ok(settings) => return excused.is_empty().then_some(settings),
            Err(error) => error,
        };
        let span = error.span.unwrap_or_else(|| node.span.clone());
        if error.missing.is_some_and(|key| excused.iter().any(|excused| excused == key)) {
            return None;
        }
        findings.push(Finding::error(&span, error.message).help(error.help));
        if error.missing.is_some() || findings.errors() > finding::MAX_KEPT {
            return None;
        }
        excused.push(node.prune(&span)?);
        excused.extend(error.meant);
    }
}

pub fn read_checked<S: Settings>(node: &Node, findings: &mut Findings) -> Option<S> {
    let settings: S = read(node, findings)?;
    let errors = findings.errors();
    settings.check(&mut Objections { node, findings });
    (findings.errors() == errors).then_some(settings)
}
