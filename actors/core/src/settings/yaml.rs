//! A YAML document as a tree that remembers where each value was written, and how it was spelt.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use granit_parser::{Event, Parser, ScalarStyle, ScanError, StrInput};

use super::{Finding, Findings, SourceFile, Span};

const MAX_DEPTH: usize = 64;
/// Counted with aliases expanded, which is how a small file can become huge.
const MAX_NODES: usize = 200_000;

#[derive(Clone, Debug)]
pub struct Node {
    pub span: Span,
    pub shape: Shape,
}

#[derive(Clone, Debug)]
pub enum Shape {
    /// The setting's type decides what the text means, so `007` and `no` stay as written where text is wanted.
    Scalar {
        text: String,
        quoted: bool,
    },
    List(Vec<Node>),
    Map(Vec<(Node, Node)>),
}

impl Node {
    pub fn parse(file: &Arc<SourceFile>) -> Result<Self, Finding> {
        let parser = Parser::new_from_str(&file.text);
        let mut reader = Reader { file, parser, anchors: HashMap::new(), nodes: 0 };
        let mut document = None;
        loop {
            match reader.next()? {
                (Event::StreamEnd { .. }, span) => {
                    return Ok(document.unwrap_or(Self { span, shape: Shape::Map(Vec::new()) }));
                }
                (event, span) if event.is_node() => match (reader.node(event, span, 0)?, &document) {
                    (empty, _) if empty.is_null() => {}
                    (node, None) => document = Some(node),
                    (node, Some(_)) => {
                        let second = Finding::error(&node.span, "the file holds a second YAML document");
                        return Err(second.help("remove the `---` line above"));
                    }
                },
                _ => {}
            }
        }
    }

    pub fn as_str(&self) -> Option<&str> {
        match &self.shape {
            Shape::Scalar { text, .. } => Some(text),
            _ => None,
        }
    }

    pub fn is_null(&self) -> bool {
        matches!(&self.shape, Shape::Scalar { text, quoted: false } if matches!(&**text, "" | "~" | "null" | "Null" | "NULL"))
    }

    /// Empty for anything but a map.
    pub fn entries(&self) -> &[(Self, Self)] {
        match &self.shape {
            Shape::Map(entries) => entries,
            _ => &[],
        }
    }

    /// A lone value stands for a list of one.
    pub fn items(&self) -> &[Self] {
        match &self.shape {
            Shape::List(items) => items,
            _ if self.is_null() => &[],
            _ => std::slice::from_ref(self),
        }
    }

    pub fn entry(&self, key: &str) -> Option<&(Self, Self)> {
        self.entries().iter().find(|(name, _)| name.as_str() == Some(key))
    }

    pub fn get(&self, key: &str) -> Option<&Self> {
        self.entry(key).map(|(_, value)| value)
    }

    pub fn entries_mut(&mut self) -> &mut [(Self, Self)] {
        match &mut self.shape {
            Shape::Map(entries) => entries,
            _ => &mut [],
        }
    }

    pub fn get_mut(&mut self, key: &str) -> Option<&mut Self> {
        self.entries_mut().iter_mut().find(|(name, _)| name.as_str() == Some(key)).map(|(_, value)| value)
    }

    /// Moves the entries whose key is `wanted` into a map of their own.
    pub fn take(&mut self, wanted: impl Fn(&str) -> bool) -> Self {
        let taken = match &mut self.shape {
            Shape::Map(entries) => entries.extract_if(.., |(key, _)| key.as_str().is_some_and(&wanted)).collect(),
            _ => Vec::new(),
        };
        Self { span: self.span.clone(), shape: Shape::Map(taken) }
    }

    pub fn insert(&mut self, key: &str, value: Self) {
        if let Shape::Map(entries) = &mut self.shape {
            let key = Self { span: value.span.clone(), shape: Shape::Scalar { text: key.into(), quoted: false } };
            entries.push((key, value));
        }
    }

    /// The place of a dotted path of keys and list indices, or of as much of it as is there.
    pub fn locate(&self, path: &str) -> &Span {
        if let Some(whole) = self.get(path) {
            return &whole.span;
        }
        let (first, rest) = path.split_once('.').unwrap_or((path, ""));
        let item = || self.items().get(first.parse::<usize>().ok()?);
        self.get(first).or_else(item).map_or(&self.span, |child| child.locate(rest))
    }

    /// Whether both say the same, wherever and however they were written.
    pub fn same_as(&self, other: &Self) -> bool {
        match (&self.shape, &other.shape) {
            (Shape::Scalar { text, quoted }, Shape::Scalar { text: theirs, quoted: also }) => {
                text == theirs && quoted == also
            }
            (Shape::List(ours), Shape::List(theirs)) => {
                ours.len() == theirs.len() && ours.iter().zip(theirs).all(|(ours, theirs)| ours.same_as(theirs))
            }
            (Shape::Map(ours), Shape::Map(theirs)) => {
                ours.len() == theirs.len()
                    && ours.iter().zip(theirs).all(|(a, b)| a.0.same_as(&b.0) && a.1.same_as(&b.1))
            }
            _ => false,
        }
    }

    /// Replaces `${NAME}` and `${NAME:-default}` in values. `$${` is a literal `${`.
    pub fn expand_variables(&mut self, lookup: &dyn Fn(&str) -> Result<String, Unset>, findings: &mut Findings) {
        match &mut self.shape {
            Shape::Scalar { text, .. } if text.contains("${") => match expand(text, lookup) {
                Ok(expanded) => *text = expanded,
                Err((message, help)) => findings.push(Finding::error(&self.span, message).help(help).and_no_other()),
            },
            Shape::Scalar { .. } => {}
            Shape::List(items) => items.iter_mut().for_each(|item| item.expand_variables(lookup, findings)),
            Shape::Map(entries) => entries.iter_mut().for_each(|(_, value)| value.expand_variables(lookup, findings)),
        }
    }

    /// Takes out the innermost entry or item at `span`, and gives the key it was under.
    pub(super) fn prune(&mut self, span: &Span) -> Option<String> {
        match &mut self.shape {
            Shape::Scalar { .. } => None,
            Shape::List(items) => items.iter_mut().find_map(|item| item.prune(span)).or_else(|| {
                items.remove(items.iter().position(|item| item.span == *span)?);
                Some(String::new())
            }),
            Shape::Map(entries) => entries.iter_mut().find_map(|(_, value)| value.prune(span)).or_else(|| {
                let at = entries.iter().position(|(key, value)| key.span == *span || value.span == *span)?;
                entries.remove(at).0.as_str().map(String::from)
            }),
        }
    }
}

/// Why a variable has no value.
pub enum Unset {
    Missing,
    /// It may not be read, for this reason.
    Refused(String),
}

fn expand(mut rest: &str, lookup: &dyn Fn(&str) -> Result<String, Unset>) -> Result<String, (String, String)> {
    let mut out = String::new();
    while let Some((before, after)) = rest.split_once("${") {
        out += before;
        if before.ends_with('$') {
            out.push('{');
            rest = after;
            continue;
        }
        let unclosed = || ("`${` is never closed".to_owned(), "write `$${` for a literal `${`".to_owned());
        let (inside, after) = after.split_once('}').ok_or_else(unclosed)?;
        let (name, default) = inside.split_once(":-").map_or((inside, None), |(name, default)| (name, Some(default)));
        match (lookup(name), default) {
            (Ok(value), Some(default)) if value.is_empty() => out += default,
            (Ok(value), _) => out += &value,
            (Err(Unset::Missing), Some(default)) => out += default,
            (Err(Unset::Missing), None) => {
                let message = format!("the environment variable {name} is not set");
                return Err((message, format!("set it, or give a default: ${{{name}:-value}}")));
            }
            (Err(Unset::Refused(reason)), _) => return Err((format!("{name} may not be read here"), reason)),
        }
        rest = after;
    }
    Ok(out + rest)
}

struct Reader<'a> {
    file: &'a Arc<SourceFile>,
    parser: Parser<'a, StrInput<'a>>,
    /// Each anchored node, and how many nodes it holds.
    anchors: HashMap<usize, (Node, usize)>,
    nodes: usize,
}

impl<'a> Reader<'a> {
    fn next(&mut self) -> Result<(Event<'a>, Span), Finding> {
        let end = self.file.text.len();
        match self.parser.next() {
            Some(Ok((event, span))) => Ok((event, self.span(span.byte_range().unwrap_or(end..end)))),
            Some(Err(error)) => Err(self.syntax_error(&error)),
            None => Err(Finding::error(&self.span(end..end), "the file ends too early")),
        }
    }

    fn span(&self, bytes: std::ops::Range<usize>) -> Span {
        Span { file: self.file.clone(), bytes }
    }

    fn syntax_error(&self, error: &ScanError) -> Finding {
        let at = error.marker().byte_offset().unwrap_or_default();
        let span = self.span(at..at);
        let line = self.file.text.lines().nth(span.line_and_column().0 - 1).unwrap_or_default();
        let help = if line.trim_start_matches(' ').starts_with('\t') {
            "indent with spaces, not tabs"
        } else if line.contains("{{") || line.contains("${") || line.contains('#') {
            "put a value that holds `{{`, `${`, `#` or `: ` in quotes"
        } else {
            "check the indentation, brackets and quotes here and just above"
        };
        Finding::error(&span, format!("this is not valid YAML: {}", error.info())).help(help)
    }

    fn node(&mut self, event: Event<'a>, mut span: Span, depth: usize) -> Result<Node, Finding> {
        let (anchor, nodes_before) = (event.anchor_id(), self.nodes);
        self.nodes += event.alias_id().and_then(|id| self.anchors.get(&id)).map_or(1, |(_, nodes)| *nodes);
        if depth > MAX_DEPTH || self.nodes > MAX_NODES {
            return Err(Finding::error(&span, format!("the file is over {MAX_DEPTH} levels or {MAX_NODES} values")));
        }
        let shape = match event {
            Event::Scalar { value, style: ScalarStyle::Plain { .. }, .. } if value.starts_with(['“', '„', '‘']) =>
            {
                return Err(Finding::error(&span, "YAML does not take these for quotes").help("write straight quotes"));
            }
            Event::Scalar { value, style, .. } => {
                Shape::Scalar { text: value.into_owned(), quoted: !matches!(style, ScalarStyle::Plain { .. }) }
            }
            Event::SequenceStart { .. } => Shape::List(self.children(&mut span, depth)?),
            Event::MappingStart { .. } => Shape::Map(pair_up(self.children(&mut span, depth)?, &span)?),
            other => {
                let anchored = other.alias_id().and_then(|id| self.anchors.get(&id));
                let unknown = || Finding::error(&span, "this alias names no finished anchor");
                return anchored.map(|(node, _)| node.clone()).ok_or_else(unknown);
            }
        };
        let node = Node { span, shape };
        if let Some(anchor) = anchor {
            self.anchors.insert(anchor, (node.clone(), self.nodes - nodes_before));
        }
        Ok(node)
    }

    fn children(&mut self, parent: &mut Span, depth: usize) -> Result<Vec<Node>, Finding> {
        let mut children = Vec::new();
        loop {
            match self.next()? {
                (Event::SequenceEnd { .. } | Event::MappingEnd { .. } | Event::StreamEnd { .. }, end) => {
                    parent.bytes.end = end.bytes.end;
                    return Ok(children);
                }
                (event, span) => children.push(self.node(event, span, depth + 1)?),
            }
        }
    }
}

fn pair_up(children: Vec<Node>, map: &Span) -> Result<Vec<(Node, Node)>, Finding> {
    let (mut entries, mut merged, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
    let mut children = children.into_iter();
    while let (Some(key), Some(value)) = (children.next(), children.next()) {
        match key.as_str() {
            None => return Err(Finding::error(map, "a key must be text").help("put a `{{ template }}` in quotes")),
            Some("<<") => merged.extend(value.items().iter().flat_map(Node::entries).cloned()),
            Some(name) if !seen.insert(name.to_owned()) => {
                let twice = Finding::error(&key.span, format!("`{name}` is given twice"));
                return Err(twice.help("remove or rename one of them"));
            }
            Some(_) => entries.push((key, value)),
        }
    }
    entries.extend(merged.into_iter().filter(|(key, _)| seen.insert(key.as_str().unwrap_or_default().to_owned())));
    Ok(entries)
}
