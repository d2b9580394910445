//! Mistakes and warnings, shown with their line, a caret and a suggestion.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use crate::ByteSize;

const MAX_FILE_BYTES: u64 = 4 << 20;
/// How many characters of a line are shown on each side of a mistake. A generated flow may be all one line.
const SHOWN_AROUND: usize = 160;
/// Errors past this many are only counted, and warnings left out.
pub(super) const MAX_KEPT: usize = 100;

#[derive(Debug, PartialEq)]
pub struct SourceFile {
    pub path: PathBuf,
    pub text: String,
}

impl SourceFile {
    pub fn new(path: impl Into<PathBuf>, text: impl Into<String>) -> Arc<Self> {
        Arc::new(Self { path: path.into(), text: text.into() })
    }

    pub fn read(path: &Path) -> Result<Arc<Self>> {
        use std::io::Read;
        let (mut bytes, name) = (Vec::new(), path.display());
        std::fs::File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read {name}"))?;
        ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "{name} is over the limit of {}", ByteSize(MAX_FILE_BYTES));
        Self::decode(path, &bytes)
    }

    pub fn decode(path: &Path, bytes: &[u8]) -> Result<Arc<Self>> {
        let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
        ensure!(!malformed, "{} is not UTF-8 text; save it as UTF-8", path.display());
        Ok(Self::new(path, text))
    }
}

#[derive(Clone, Debug)]
pub struct Span {
    pub file: Arc<SourceFile>,
    pub bytes: Range<usize>,
}

impl PartialEq for Span {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.file, &other.file) && self.bytes == other.bytes
    }
}

impl Span {
    pub fn text(&self) -> &str {
        self.file.text.get(self.bytes.clone()).unwrap_or_default()
    }

    /// Both count from 1.
    pub fn line_and_column(&self) -> (usize, usize) {
        let before = self.file.text.get(..self.bytes.start).unwrap_or(&self.file.text);
        (before.matches('\n').count() + 1, before.rsplit('\n').next().unwrap_or_default().chars().count() + 1)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Severity {
    Error,
    Warning,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    pub severity: Severity,
    pub span: Span,
    pub message: String,
    pub help: String,
    /// Any later finding in the same place would only follow from this one.
    is_final: bool,
}

impl Finding {
    pub fn error(span: &Span, message: impl Into<String>) -> Self {
        Self {
            severity: Severity::Error,
            span: span.clone(),
            message: message.into(),
            help: String::new(),
            is_final: false,
        }
    }

    pub(super) fn and_no_other(self) -> Self {
        Self { is_final: true, ..self }
    }

    pub fn warning(span: &Span, message: impl Into<String>) -> Self {
        Self { severity: Severity::Warning, ..Self::error(span, message) }
    }

    pub fn help(self, help: impl Into<String>) -> Self {
        Self { help: help.into(), ..self }
    }

    pub fn label(&self) -> &'static str {
        if self.severity == Severity::Error { "error" } else { "warning" }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (line, column) = self.span.line_and_column();
        let skipped = column.saturating_sub(SHOWN_AROUND);
        let whole = without_passwords(self.span.file.text.lines().nth(line - 1).unwrap_or_default());
        let letters = whole.chars().skip(skipped);
        let text: String = letters.take(2 * SHOWN_AROUND).map(|it| if it.is_control() { ' ' } else { it }).collect();
        let marked = self.span.text().lines().next().unwrap_or_default().trim_end();
        let width = marked.chars().count().clamp(1, SHOWN_AROUND);
        let gutter = " ".repeat(line.to_string().len());
        writeln!(out, "{}: {}", self.label(), self.message)?;
        writeln!(out, "{gutter}--> {}:{line}:{column}", self.span.file.path.display())?;
        writeln!(out, "{line} | {text}")?;
        writeln!(out, "{gutter} | {}{}", " ".repeat(column - 1 - skipped), "^".repeat(width))?;
        if !self.help.is_empty() {
            writeln!(out, "{gutter} = help: {}", self.help)?;
        }
        // It is invisible, and the parser may stumble over it only on the next line.
        let mut near = (1..).zip(self.span.file.text.lines()).take(line).skip(line.saturating_sub(2));
        if let Some((number, _)) = near.find(|(_, text)| text.contains('\u{a0}')) {
            writeln!(out, "{gutter} = help: line {number} has a no-break space (U+00A0); replace it with a plain one")?;
        }
        Ok(())
    }
}

/// Where a password is written out in `scheme://user:password@host`. One that a variable gives is not.
pub fn password_in_url(url: &str) -> Option<Range<usize>> {
    let (start, end) = (url.find("://")? + 3, url.rfind('@')?);
    let login = url.get(start..end)?;
    let colon = login.match_indices(':').find(|(at, _)| login[..*at].rfind("${") <= login[..*at].rfind('}'))?.0;
    let password = &login[colon + 1..];
    // An `@` may also stand in the path of a web address.
    let is_port =
        url[..start].contains("http") && password.split_once('/').is_some_and(|(port, _)| port.parse::<u16>().is_ok());
    (!is_port && !password.is_empty() && (!password.contains("${") || password.contains(":-")))
        .then_some(start + colon + 1..end)
}

/// Keeps every column where it is.
fn without_passwords(line: &str) -> String {
    let mut shown = String::new();
    for word in line.split_inclusive(' ') {
        let password = password_in_url(word).unwrap_or_default();
        shown.extend(word.char_indices().map(|(at, letter)| if password.contains(&at) { '*' } else { letter }));
    }
    shown
}

/// In the order of the file, each once.
#[derive(Clone, Debug, Default)]
pub struct Findings {
    kept: Vec<Finding>,
    more_errors: usize,
}

impl Findings {
    pub fn push(&mut self, finding: Finding) {
        if self.count(finding.severity) == MAX_KEPT {
            self.more_errors += usize::from(finding.severity == Severity::Error);
            return;
        }
        let place = |finding: &Finding| (finding.span.file.path.clone(), finding.span.bytes.start);
        let is_news = |known: &Finding| *known != finding && !(known.is_final && known.span == finding.span);
        if self.kept.iter().all(is_news) {
            self.kept.insert(self.kept.partition_point(|earlier| place(earlier) <= place(&finding)), finding);
        }
    }

    pub fn errors(&self) -> usize {
        self.count(Severity::Error) + self.more_errors
    }

    pub fn warnings(&self) -> usize {
        self.count(Severity::Warning)
    }

    fn count(&self, severity: Severity) -> usize {
        self.kept.iter().filter(|finding| finding.severity == severity).count()
    }

    pub fn all(&self) -> &[Finding] {
        &self.kept
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.kept.iter().try_for_each(|finding| writeln!(out, "{finding}"))
    }
}

impl std::error::Error for Findings {}

/// The known name that `wrong` most likely stands for.
pub(super) fn nearest<'a>(wrong: &str, known: &[&'a str]) -> Option<&'a str> {
    let likeness = |name: &str| strsim::jaro_winkler(&wrong.to_lowercase(), &name.to_lowercase());
    let best = known.iter().copied().max_by(|one, other| likeness(one).total_cmp(&likeness(other)))?;
    (likeness(best) >= 0.8).then_some(best)
}

/// "did you mean …?", or else the choices.
pub fn suggest<'a>(wrong: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<_> = known.into_iter().collect();
    match nearest(wrong, &known) {
        Some(name) => format!("did you mean `{name}`?"),
        None if known.is_empty() => String::new(),
        None => format!("the choices are: {}", known.join(", ")),
    }
}
