//! Keeps a pushed flow to the files and programs that agent.yaml allows, and away from the management link.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use weirgate_core::FilePath;
use weirgate_core::settings::{Finding, Findings, Node, Reach, Resource, Scope, SourceFile, Span};
use weirgate_engine::Plan;
use weirgate_engine::plan::Step;
use weirgate_mqtt::topic::Filter;

use crate::config::Config;

/// What `file` writes is held to `allow`. What agent.yaml writes, such as the certificate of one of its connections, is
/// the device's own choice.
pub struct Confinement<'a> {
    pub file: &'a Arc<SourceFile>,
    /// The files that came with it: each as it is written, and where it is kept.
    pub carried: &'a [(String, PathBuf)],
    pub config: &'a Config,
    pub own_flow: &'a Path,
}

/// A processor, or a step of a workflow.
pub struct Part<'a> {
    pub settings: &'a Node,
    pub reach: &'a Reach,
    pub resources: &'a [Resource],
    pub name_span: &'a Span,
}

impl<'a> From<&'a Step> for Part<'a> {
    fn from(Step { settings, reach, description, name_span, .. }: &'a Step) -> Self {
        Self { settings, reach, resources: &description.resources, name_span }
    }
}

impl Confinement<'_> {
    pub fn check_plan(&self, plan: &Plan, findings: &mut Findings) {
        self.check(plan.steps.iter().map(Part::from), findings);
    }

    pub fn check<'p>(&self, parts: impl IntoIterator<Item = Part<'p>>, findings: &mut Findings) {
        let Self { file: pushed, carried, config, own_flow } = *self;
        let is_carried = |path: &Path| carried.iter().any(|(_, place)| place == path);
        let (allow, guarded) = (&config.settings.allow, guarded_paths(config, own_flow));
        let resolved = |paths: &[FilePath]| paths.iter().filter_map(|path| resolve(path)).collect::<Vec<_>>();
        let (folders, programs) = (resolved(&allow.files), resolved(&allow.programs));
        let is_pushed = |(_, span): &&(PathBuf, Span)| Arc::ptr_eq(&span.file, pushed);
        for step in parts {
            for (path, span) in step.reach.files.iter().filter(is_pushed).filter(|(path, _)| !is_carried(path)) {
                let written = text_at(step.settings, span).unwrap_or(span.text());
                let place = Place::of(path, pushed.path.parent().unwrap_or(Path::new("")), written);
                let help = match place {
                    None => "it has a broken link, or `..` after a wildcard, a template or a missing folder",
                    Some(place) if guarded.iter().any(|path| place.may_touch(path)) => {
                        "it takes in the agent's own settings, keys or data"
                    }
                    Some(place) if folders.iter().any(|folder| place.fixed.starts_with(folder)) => continue,
                    Some(_) => "it is not under `allow.files` in agent.yaml",
                };
                findings.push(Finding::error(span, format!("a flow from afar may not use `{written}`")).help(help));
            }
            for (path, span) in step.reach.programs.iter().filter(is_pushed) {
                if !resolve(path).is_some_and(|path| programs.contains(&path)) {
                    let mistake = Finding::error(span, format!("a flow from afar may not run {}", path.display()));
                    findings.push(mistake.help("it is not under `allow.programs` in agent.yaml"));
                }
            }
            check_topics(&step, config, findings);
        }
    }
}

/// No `allow` opens these, since a flow that wrote them could strand the device or widen its own rights.
fn guarded_paths(config: &Config, own_flow: &Path) -> Vec<PathBuf> {
    let Config { settings, data_dir, path, .. } = config;
    let mut named: Vec<&FilePath> = settings.storage.volumes.iter().collect();
    if let Some(fleet) = &settings.fleet {
        let tls = fleet.connection.tls.iter().flat_map(|tls| [&tls.ca, &tls.cert, &tls.key]);
        named.extend(tls.chain([&fleet.connection.password_file]).flatten().chain(&fleet.trusted_keys));
    }
    #[cfg(feature = "web")]
    named.extend(settings.web.secret_files());
    #[cfg(feature = "cluster")]
    named.extend(settings.cluster.iter().flat_map(|cluster| &cluster.password_file));
    // The packages keep the agent's environment in device.env, and the kernel shows it under /proc.
    let environment = path.iter().map(|path| path.with_file_name("device.env")).chain(["/proc/self".into()]);
    let own = [data_dir, own_flow].into_iter().chain(path.as_deref()).map(PathBuf::from).chain(environment);
    named.into_iter().map(|path| path.to_path_buf()).chain(own).flat_map(|path| spellings(&path)).collect()
}

/// Where a path leads, and where it passes each link on the way, since a wildcard may find it there.
fn spellings(path: &Path) -> Vec<PathBuf> {
    let path = std::path::absolute(path).unwrap_or_default();
    let from = |start: &Path| Some(resolve(start)?.iter().chain(path.strip_prefix(start).ok()?).collect());
    path.ancestors().filter_map(from).filter(|it: &PathBuf| it.iter().all(|part| part != "..")).collect()
}

/// The setting at `span`, with its variables filled in.
fn text_at<'a>(node: &'a Node, span: &Span) -> Option<&'a str> {
    if let Some(text) = node.as_str() {
        return (node.span == *span).then_some(text);
    }
    let values = node.entries().iter().map(|(_, value)| value);
    let items = node.items().iter().filter(|item| !std::ptr::eq(*item, node));
    values.chain(items).find_map(|child| text_at(child, span))
}

/// Follows links as far as the path exists. `None` if a `..` comes after that.
fn resolve(path: &Path) -> Option<PathBuf> {
    let path = std::path::absolute(path).ok()?;
    let present = path.ancestors().find(|part| part.symlink_metadata().is_ok())?;
    let (real, rest) = (present.canonicalize().ok()?, path.strip_prefix(present).ok()?);
    rest.components().try_fold(real, |real, part| matches!(part, Component::Normal(_)).then(|| real.join(part)))
}

/// All the paths that a setting may stand for.
struct Place<'a> {
    /// The whole path, or the folder above the first wildcard or template.
    fixed: PathBuf,
    /// What comes before the first of those, and after the last, and whether they can stand for folders.
    open: Option<(&'a str, &'a str, bool)>,
}

impl<'a> Place<'a> {
    /// `named` is what the processor has made of `written`: a file, a glob, or the folder that it writes into.
    fn of(named: &Path, folder: &Path, written: &'a str) -> Option<Self> {
        if !std::path::absolute(folder.join(written)).is_ok_and(|whole| whole.starts_with(named)) {
            // The text is no plain guide, as with `{{ vars.folder }}/out`, so anything below may be meant.
            return Some(Self { fixed: resolve(named)?, open: Some(("", "", true)) });
        }
        let Some(first) = written.find(['*', '?', '[', '{']) else {
            return Some(Self { fixed: resolve(&folder.join(written))?, open: None });
        };
        let (above, below) = written.split_at(written[..first].rfind('/').map_or(0, |slash| slash + 1));
        let (start, end) = (&written[above.len()..first], below.rsplit(['*', '?', ']', '}']).next()?);
        let can_descend = below.contains(['/', '{']) || below.contains("**");
        let fixed = resolve(&folder.join(above).join(".")).filter(|_| below.split('/').all(|part| part != ".."))?;
        Some(Self { fixed, open: Some((start, end, can_descend)) })
    }

    fn may_touch(&self, guarded: &Path) -> bool {
        let Ok(below) = guarded.strip_prefix(&self.fixed) else { return self.fixed.starts_with(guarded) };
        let (name, depth) = (below.to_string_lossy(), below.iter().count());
        match self.open {
            // A folder that files are moved into.
            None => depth <= 1,
            Some(_) if depth == 0 => true,
            Some((start, _, can_descend)) if guarded.is_dir() => can_descend && name.starts_with(start),
            Some((start, end, can_descend)) => {
                (can_descend || depth == 1) && name.starts_with(start) && name.ends_with(end)
            }
        }
    }
}

/// A topic that only a record spells out is refused by the link itself.
fn check_topics(step: &Part, config: &Config, findings: &mut Findings) {
    let (Some(fleet), Some(connection)) = (&config.settings.fleet, step.settings.get("connection")) else { return };
    let (device, reserved) = (config.device(), format!("{}/", fleet.topics().prefix()));
    let help = format!("the topics under `{reserved}` and the fleet's client id belong to fleet control");
    let mut refuse = |node: &Node, what: &str| findings.push(Finding::error(&node.span, what).help(&help));
    let published = [Some(step.settings), connection.get("will").filter(|will| will.span.file == step.name_span.file)];
    for topic in published.into_iter().flatten().filter_map(|settings| settings.get("topic")) {
        if topic.as_str().is_some_and(|topic| topic.starts_with(&reserved)) {
            refuse(topic, "a pushed flow may not publish here");
        }
    }
    Scope::new(&device).enter(|| {
        let own = fleet.connection.resources();
        let is_shared = step.resources.iter().any(|it| own.iter().any(|own| own.terms == it.terms));
        let everything: Option<Filter> = format!("{reserved}#").parse().ok();
        let overlaps = |topic: &&Node| {
            let filter = topic.as_str().and_then(|text| text.parse::<Filter>().ok());
            filter.zip(everything.as_ref()).is_some_and(|(filter, everything)| filter.overlaps(everything))
        };
        for topic in step.settings.get("topics").iter().flat_map(|it| it.items()).filter(|_| is_shared).filter(overlaps)
        {
            refuse(topic, "on the fleet's connection, this filter would take in its messages");
        }
        // Whatever its address, since two names may stand for one broker.
        let client_id = connection.get("client_id").filter(|id| !is_shared && id.span.file == step.name_span.file);
        if let Some(id) = client_id.filter(|id| id.as_str() == Some(&fleet.connection.client_id(&device))) {
            refuse(id, "this client would evict the management link");
        }
    });
}

#[cfg(test)]
#[path = "confine_tests.rs"]
mod tests;
