//! Reads each workflow and each step's settings, finding as many mistakes as it can in one go.

use schemars::JsonSchema;
use weirgate_core::Text;
use weirgate_core::settings::{self, Finding, Findings, IndexMap, Node, Reach, Scope, Shape, Unset, suggest};
use weirgate_engine::plan::{connect, keys_of, schema_of};

use super::names::{Names, uses_of};
use super::{Step, Surroundings, Workflow, WorkflowSettings, links};
use crate::fleet::device::confine::Part;
use crate::workflows::run::{FAILURE, Rules};
use crate::workflows::steps::{FlowStep, KINDS, Kind, Reader, StepOptions, Work};
use crate::workflows::{SECTION, triggers};

const MAX_WORKFLOWS: usize = 100;
const MAX_STEPS: usize = 100;
/// It becomes part of the names of its triggers' processors.
const MAX_NAME: usize = 48;

/// A step as far as it could be read. Its links are checked even if its settings are wrong.
pub(super) struct Draft {
    pub name: Node,
    pub kind: Option<&'static Kind>,
    /// All of it, as it is written.
    pub written: Node,
    pub step: Option<Step>,
    pub uses: Vec<super::names::Use>,
}

impl Draft {
    pub fn name(&self) -> &str {
        self.name.as_str().unwrap_or_default()
    }

    pub fn links(&self) -> &[Node] {
        self.written.get("after").map_or(&[], Node::items)
    }
}

/// The workflows are whole only if no finding is an error.
pub fn load(flow: &Node, surroundings: &Surroundings, findings: &mut Findings) -> IndexMap<Text, Workflow> {
    let Some((key, section)) = flow.entry(SECTION) else { return IndexMap::new() };
    if section.entries().is_empty() || section.entries().len() > MAX_WORKFLOWS {
        let mistake = Finding::error(&key.span, format!("`{SECTION}` needs 1 to {MAX_WORKFLOWS} workflows"));
        findings.push(mistake.help("write each as `name: { steps: … }`"));
        return IndexMap::new();
    }
    let mut loader = Loader { flow, section, surroundings, findings };
    let read = section.entries().iter().filter_map(|(name, settings)| loader.workflow(name, settings.clone()));
    let workflows = read.map(|workflow| (workflow.name.clone(), workflow)).collect();
    links::check_calls(section, findings);
    workflows
}

struct Loader<'a> {
    flow: &'a Node,
    section: &'a Node,
    surroundings: &'a Surroundings<'a>,
    findings: &'a mut Findings,
}

impl Loader<'_> {
    fn refuse<T>(&mut self, mistake: Finding) -> Option<T> {
        self.findings.push(mistake);
        None
    }

    fn check_name(&mut self, name: &Node, what: &str, signs: &str) {
        let text = name.as_str().unwrap_or_default();
        let is_plain = text.chars().all(|letter| letter.is_alphanumeric() || signs.contains(letter));
        if !is_plain || !text.starts_with(char::is_alphabetic) || text.len() > MAX_NAME || text == FAILURE {
            let signs: Vec<_> = signs.chars().map(|sign| format!("`{sign}`")).collect();
            let help = format!(
                "start with a letter, use up to {MAX_NAME} letters, digits and {}, and avoid `{FAILURE}`",
                signs.join(", ")
            );
            self.findings.push(Finding::error(&name.span, format!("`{text}` cannot name {what}")).help(help));
        }
    }

    fn expand(&mut self, settings: &mut Node) {
        let variable = |name: &str| match name.contains('.') {
            true => Err(Unset::Refused(format!("outside a flow's processors, write {{{{ {name} }}}}"))),
            false => self.surroundings.variable(name),
        };
        settings.expand_variables(&variable, self.findings);
    }

    /// `other_keys` count as suggestions.
    fn read<T>(&mut self, other_keys: Vec<String>, read: impl FnOnce(&mut Findings) -> T) -> (T, Reach) {
        let mut scope = Scope::new(&self.surroundings.config.device());
        scope.engine_keys = other_keys;
        let (settings, reach) = scope.enter(|| read(self.findings));
        reach.warnings.iter().for_each(|warning| self.findings.push(warning.clone()));
        (settings, reach)
    }

    fn workflow(&mut self, name: &Node, mut own: Node) -> Option<Workflow> {
        self.check_name(name, "a workflow", "_-");
        let other_keys = [&triggers::KEYS[..], &["steps"]].concat();
        let others = own.take(|key| other_keys.contains(&key));
        own.span = name.span.clone();
        self.expand(&mut own);
        let suggestions = other_keys.into_iter().map(String::from).collect();
        let (settings, reach) = self.read(suggestions, |findings| settings::read::<WorkflowSettings>(&own, findings));
        for (param, _) in own.get("params").map_or(&[][..], Node::entries) {
            self.check_name(param, "a parameter", "_");
        }
        let steps = others.get("steps").map_or(&[][..], Node::entries);
        if steps.is_empty() || steps.len() > MAX_STEPS {
            let mistake = Finding::error(&name.span, format!("a workflow needs 1 to {MAX_STEPS} steps"));
            return self.refuse(mistake.help("under `steps:`, write each as `name: { type: …, after: … }`"));
        }
        let mut drafts: Vec<_> = steps.iter().map(|(name, settings)| self.draft(name, settings)).collect();
        let earlier = links::link(&mut drafts, self.findings)?;
        let names = Names { workflow: &own, section: self.section, drafts: &drafts };
        names.check_workflow(&uses_of(&reach), self.findings);
        drafts.iter().zip(&earlier).for_each(|(draft, earlier)| names.check(&draft.uses, earlier, self.findings));
        Some(Workflow {
            name: name.as_str()?.into(),
            settings: settings?,
            steps: drafts.into_iter().map(|draft| draft.step).collect::<Option<_>>()?,
        })
    }

    fn draft(&mut self, name: &Node, written: &Node) -> Draft {
        self.check_name(name, "a step", "_");
        let mut draft =
            Draft { name: name.clone(), kind: None, written: written.clone(), step: None, uses: Vec::new() };
        draft.kind = self.kind(name, written.get("type"));
        draft.step = draft.kind.and_then(|kind| self.step(kind, &mut draft));
        draft
    }

    fn kind(&mut self, name: &Node, kind: Option<&Node>) -> Option<&'static Kind> {
        let wanted = kind.and_then(Node::as_str).unwrap_or_default();
        let mistake = match kind {
            Some(kind) => Finding::error(&kind.span, format!("unknown type of step `{wanted}`")),
            None => Finding::error(&name.span, "this step has no `type`"),
        };
        let found = KINDS.iter().find(|kind| kind.name == wanted);
        found.or_else(|| self.refuse(mistake.help(suggest(wanted, KINDS.iter().map(|kind| kind.name)))))
    }

    fn step(&mut self, kind: &'static Kind, draft: &mut Draft) -> Option<Step> {
        let (mut own, option_keys) = (draft.written.clone(), keys_of(&schema_of(StepOptions::json_schema)));
        // A missing key is best shown at the step's name.
        own.span = draft.name.span.clone();
        own.take(|key| key == "type");
        let mut written_options = own.take(|key| option_keys.iter().any(|known| known == key));
        self.expand(&mut written_options);
        let (options, reach) = self.read(Vec::new(), |it| settings::read_checked::<StepOptions>(&written_options, it));
        draft.uses = uses_of(&reach);
        let work = match kind.read {
            Some(read) => self.work(kind, read, own, written_options.get("timeout"), draft),
            None => {
                let flow = FlowStep::new(own, self.flow.get("connections"), self.findings);
                draft.uses.extend(flow.check(self.surroundings, self.findings));
                Some(Work::Flow(flow))
            }
        };
        let StepOptions { after, when, retries, retry_delay, timeout, may_fail } = options?;
        let (name, resumes) = (draft.name().into(), kind.resumes);
        let rules = Rules {
            name,
            kind: kind.name.into(),
            after,
            retries,
            retry_delay,
            may_fail,
            resumes,
            follows_failure: false,
        };
        Some(Step { rules, when, timeout: timeout.or(kind.timeout), work: work? })
    }

    fn work(
        &mut self,
        kind: &Kind,
        read: Reader,
        mut own: Node,
        timeout: Option<&Node>,
        draft: &mut Draft,
    ) -> Option<Work> {
        let mut keys = keys_of(&schema_of(kind.schema)["properties"]["connection"]);
        self.expand(&mut own);
        if !keys.is_empty() {
            let named = own.get("connection").and_then(Node::as_str);
            let mut of_flow = self.flow.get("connections").cloned().map(|mut all| all.take(|name| Some(name) == named));
            of_flow.iter_mut().for_each(|connection| self.expand(connection));
            // A connection of its own is as patient as its step.
            if let Some(timeout) =
                timeout.filter(|_| own.get("connection").is_none() && keys.contains(&"timeout".into()))
            {
                own.insert("timeout", timeout.clone());
            }
            let shared = [of_flow.as_ref(), self.surroundings.config.connections.as_ref()];
            connect(&mut own, &keys, shared).map_err(|mistake| self.findings.push(mistake)).ok()?;
        }
        keys.extend(keys_of(&schema_of(StepOptions::json_schema)));
        let ((work, resources), reach) = self.read(keys, |findings| {
            let work = read(&own, findings);
            let resources = work.as_ref().map(Work::resources).unwrap_or_default();
            (work, resources)
        });
        draft.uses.extend(uses_of(&reach));
        let part = Part { settings: &own, reach: &reach, resources: &resources, name_span: &draft.name.span };
        self.surroundings.config.check_client_id(&part, self.findings);
        if let Some(confinement) = &self.surroundings.confinement {
            confinement.check([part], self.findings);
            if let Some((key, Node { shape: Shape::Map(_), .. })) = own.entry("env") {
                let mistake = Finding::error(&key.span, "a workflow from afar may not set a program's environment");
                self.findings.push(mistake.help("it could make the program run another; use `args` or `stdin`"));
            }
        }
        work
    }
}

impl Surroundings<'_> {
    pub fn variable(&self, name: &str) -> Result<String, Unset> {
        (self.may_read)(name).and_then(|()| self.config.variable(name))
    }
}
