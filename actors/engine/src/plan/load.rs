//! Reads a flow file, and each processor's settings, finding as many mistakes as it can in one go.

use std::collections::HashMap;
use std::sync::Arc;

use schemars::JsonSchema;
use weirgate_core::registry::{Kind, Role};
use weirgate_core::settings::{self, Finding, Findings, Node, RunOn, Scope, Shape, SourceFile, Unset, suggest};
use weirgate_core::{Device, Registry, Text};
use weirgate_store::{DEAD_LETTERS, Quota};

use super::{Limits, Plan, SinkOptions, SourceOptions, Step, TransformOptions, graph, schema_of};

const SECTIONS: [&str; 3] = ["connections", "limits", "processors"];
const MAX_PROCESSORS: usize = 1000;
const MAX_NAME: usize = 64;

/// What a flow is checked against.
pub struct Surroundings<'a> {
    pub registry: &'a Registry,
    pub device: Arc<Device>,
    /// The named connections of agent.yaml.
    pub connections: Option<&'a Node>,
    pub quota: Quota,
    pub variable: &'a dyn Fn(&str) -> Result<String, Unset>,
}

/// A processor as far as it could be read. Its links are checked even if its settings are wrong.
pub(super) struct Draft {
    pub name: Node,
    pub from: Option<(Node, Node)>,
    pub role: Option<Role>,
    pub step: Option<Step>,
}

/// Gives a plan only if no finding is an error.
pub fn load(file: &Arc<SourceFile>, surroundings: &Surroundings) -> (Option<Plan>, Findings) {
    load_parsed(Node::parse(file), surroundings)
}

/// Like [`load`], for a caller that has changed the document first.
pub fn load_parsed(parsed: Result<Node, Finding>, surroundings: &Surroundings) -> (Option<Plan>, Findings) {
    let mut loader = Loader { surroundings, findings: Findings::default(), keys: HashMap::new(), used: Vec::new() };
    let plan = match parsed {
        Ok(flow) => loader.flow(flow),
        Err(mistake) => loader.refuse(mistake),
    };
    (plan.filter(|_| loader.findings.errors() == 0), loader.findings)
}

/// The keys that a type takes beside those of its own settings.
#[derive(Clone, Default)]
struct ExtraKeys {
    role: Vec<String>,
    /// Its own keys. One that is also its role's is read by both.
    own: Vec<String>,
    /// Empty for a type that has no connection.
    connection: Vec<String>,
}

struct Loader<'a> {
    surroundings: &'a Surroundings<'a>,
    findings: Findings,
    keys: HashMap<&'static str, ExtraKeys>,
    /// The names of the connections in use.
    used: Vec<String>,
}

impl Loader<'_> {
    fn refuse<T>(&mut self, mistake: Finding) -> Option<T> {
        self.findings.push(mistake);
        None
    }

    fn flow(&mut self, mut flow: Node) -> Option<Plan> {
        flow.expand_variables(self.surroundings.variable, &mut self.findings);
        for (key, _) in flow.entries() {
            let name = key.as_str().unwrap_or_default();
            // `x-` keys are a place for YAML anchors.
            if !SECTIONS.contains(&name) && !name.starts_with("x-") {
                self.findings
                    .push(Finding::error(&key.span, format!("unknown key `{name}`")).help(suggest(name, SECTIONS)));
            }
        }
        let processors = flow.get("processors").map_or(&[][..], Node::entries);
        if processors.is_empty() || processors.len() > MAX_PROCESSORS {
            let mistake =
                Finding::error(flow.locate("processors"), format!("a flow needs 1 to {MAX_PROCESSORS} processors"));
            return self.refuse(mistake.help("under `processors:`, write each as `name: { type: …, from: … }`"));
        }
        let connections = flow.get("connections");
        let drafts =
            processors.iter().map(|(name, settings)| self.draft(name, settings.clone(), connections)).collect();
        self.check_connections(connections.map_or(&[], Node::entries));
        let limits = flow.get("limits").and_then(|limits| settings::read_checked::<Limits>(limits, &mut self.findings));
        let steps = graph::link(drafts, &mut self.findings)?;
        let endless = steps.iter().find(|step| step.role == Role::Source && !step.description.finite);
        if let Some(((key, _), source)) = flow.entry("limits").zip(endless) {
            let mistake =
                Finding::error(&key.span, format!("`limits` are for a job, and `{}` never ends", source.name));
            self.findings.push(mistake.help("to slow a stream down, use a `throttle`"));
        }
        let mut plan = Plan { steps, limits: limits.unwrap_or_default(), ..Plan::empty() };
        graph::check(&mut plan, &self.surroundings.quota, &mut self.findings);
        Some(plan)
    }

    fn check_connections(&mut self, connections: &[(Node, Node)]) {
        for (key, _) in connections {
            let name = key.as_str().unwrap_or_default();
            if self.surroundings.connections.is_some_and(|of_agent| of_agent.get(name).is_some()) {
                let twice = Finding::error(&key.span, format!("agent.yaml has a connection named `{name}` too"));
                self.findings.push(twice.help("remove or rename this one"));
            } else if !self.used.iter().any(|used| used == name) && self.findings.errors() == 0 {
                let unused = Finding::warning(&key.span, format!("no processor uses the connection `{name}`"));
                self.findings.push(unused.help(format!("give one `connection: {name}`")));
            }
        }
    }

    fn draft(&mut self, name: &Node, mut settings: Node, connections: Option<&Node>) -> Draft {
        let text = name.as_str().unwrap_or_default();
        let is_plain = text.chars().all(|letter| letter.is_alphanumeric() || "_-".contains(letter));
        if !is_plain || text.is_empty() || text.len() > MAX_NAME || text == DEAD_LETTERS {
            let help = format!("a name has up to {MAX_NAME} letters, digits, `_` and `-`, and is not `{DEAD_LETTERS}`");
            self.findings.push(Finding::error(&name.span, format!("`{text}` cannot name a processor")).help(help));
        }
        let wiring = settings.take(|key| matches!(key, "type" | "from"));
        // A missing key is best shown at the processor's name.
        settings.span = name.span.clone();
        let kind = self.kind(name, wiring.get("type"));
        let step = kind.and_then(|kind| self.step(text.into(), kind, settings, connections));
        Draft { name: name.clone(), from: wiring.entry("from").cloned(), role: kind.map(|kind| kind.role), step }
    }

    fn step(&mut self, name: Text, kind: &Kind, mut settings: Node, connections: Option<&Node>) -> Option<Step> {
        let extra = self.keys.entry(kind.name).or_insert_with(|| extra_keys(kind)).clone();
        let has_connection = extra.connection.is_empty() || self.connect(&mut settings, &extra, connections).is_some();
        let mut own = settings.clone();
        let options = own.clone().take(|key| extra.role.iter().any(|known| known == key));
        own.take(|key| extra.role.iter().any(|known| known == key && !extra.own.contains(known)));
        let mut scope = Scope::new(&self.surroundings.device);
        scope.engine_keys = [extra.role, extra.connection, vec!["type".into(), "from".into()]].concat();
        let mut findings = Findings::default();
        let (parts, reach) = scope.enter(|| {
            let configured = (kind.configure)(&own, &mut findings);
            let (mut source, mut transform, mut sink) = Default::default();
            match kind.role {
                Role::Source => source = settings::read_checked::<SourceOptions>(&options, &mut findings)?,
                Role::Sink => sink = settings::read_checked(&options, &mut findings)?,
                _ => transform = settings::read_checked(&options, &mut findings)?,
            }
            Some((configured?, source, transform, sink))
        });
        let is_news = |finding: &&Finding| has_connection || !finding.message.contains("`connection` is missing");
        findings.all().iter().filter(is_news).chain(&reach.warnings).for_each(|it| self.findings.push(it.clone()));
        let (configured, source, transform, sink) = parts?;
        Some(Step {
            name,
            kind: kind.name,
            role: kind.role,
            runs_on_primary: source.run_on.map_or(configured.description.runs_once, |it| it == RunOn::Primary),
            opener: configured.opener,
            description: configured.description,
            inputs: Vec::new(),
            transform: Arc::new(transform),
            sink: Arc::new(sink),
            reach,
            name_span: settings.span.clone(),
            settings,
        })
    }

    fn connect(&mut self, settings: &mut Node, extra: &ExtraKeys, of_flow: Option<&Node>) -> Option<()> {
        match connect(settings, &extra.connection, [of_flow, self.surroundings.connections]) {
            Ok(name) => self.used.extend(name),
            Err(mistake) => return self.refuse(mistake),
        }
        Some(())
    }
}

/// Leaves the whole connection under the key `connection`, whether it was named or its `keys` were written inline.
/// Gives its name among the `shared` ones, if it has one.
pub fn connect(settings: &mut Node, keys: &[String], shared: [Option<&Node>; 2]) -> Result<Option<String>, Finding> {
    let inline = settings.take(|key| keys.iter().any(|known| known == key));
    let (connection, name) = match (settings.take(|key| key == "connection").get("connection"), inline.entries()) {
        (None, _) => (inline, None),
        (Some(_), [(key, _), ..]) => {
            let message = format!("`{}` belongs to the connection", key.as_str().unwrap_or_default());
            return Err(Finding::error(&key.span, message).help("move it there, or remove `connection`"));
        }
        (Some(Node { shape: Shape::Scalar { text: name, .. }, span }), _) => {
            let all = shared.into_iter().flatten().flat_map(Node::entries);
            let Some((key, named)) = all.clone().find(|(key, _)| key.as_str() == Some(name)) else {
                let help = Some(suggest(name, all.filter_map(|(key, _)| key.as_str()))).filter(|it| !it.is_empty());
                let mistake = Finding::error(span, format!("there is no connection named `{name}`"));
                return Err(mistake.help(help.unwrap_or("add it under `connections:`".into())));
            };
            (Node { span: key.span.clone(), ..named.clone() }, Some(name.clone()))
        }
        (Some(written_out), _) => (written_out.clone(), None),
    };
    settings.insert("connection", connection);
    Ok(name)
}

/// The keys that a schema of settings takes.
pub fn keys_of(schema: &serde_json::Value) -> Vec<String> {
    schema["properties"].as_object().into_iter().flat_map(|keys| keys.keys().cloned()).collect()
}

impl<'a> Loader<'a> {
    fn kind(&mut self, name: &Node, kind: Option<&Node>) -> Option<&'a Kind> {
        let registry = self.surroundings.registry;
        let known = registry.kinds().iter().map(|kind| kind.name);
        let Some(kind) = kind else {
            let mistake = Finding::error(&name.span, "this processor has no `type`");
            return self.refuse(mistake.help(suggest("", known)));
        };
        let wanted = kind.as_str().unwrap_or_default();
        registry.get(wanted).or_else(|| {
            self.refuse(Finding::error(&kind.span, format!("unknown type `{wanted}`")).help(suggest(wanted, known)))
        })
    }
}

fn extra_keys(kind: &Kind) -> ExtraKeys {
    let keys = |schema: &serde_json::Value| Some(keys_of(schema));
    let role = match kind.role {
        Role::Transform => keys(&schema_of(TransformOptions::json_schema)),
        Role::Sink => keys(&schema_of(SinkOptions::json_schema)),
        Role::Source => keys(&schema_of(SourceOptions::json_schema)),
        Role::StatefulTransform => None,
    };
    let schema = schema_of(kind.schema);
    let [role, own, connection] =
        [role, keys(&schema), keys(&schema["properties"]["connection"])].map(Option::unwrap_or_default);
    ExtraKeys { role, own, connection }
}
