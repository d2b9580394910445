//! Checks a flow that came over HTTP. What it changes is held to `allow`, as a pushed flow is. What it leaves as the
//! device's owner wrote it may go on reaching what it reaches, or no flow that reads a file could be edited.

use anyhow::Result;
use weirgate_core::settings::{Finding, Findings, Node, Shape, SourceFile, Unset};

use super::secrets::HIDDEN;
use super::{Flow, Flows, Origin, restore_secrets};
use crate::fleet::device::confine::Confinement;

const ADDRESS_KEYS: [&str; 4] = ["type", "url", "connection", "listen"];

impl Flows {
    /// Mistakes come back as [`Findings`].
    pub fn check_confined(&self, edited: &str) -> Result<Flow> {
        let running = self.running();
        let file = restore_secrets(edited, &SourceFile::new(&self.path, &running.file.text))?;
        let (mut findings, as_sent) = (Findings::default(), SourceFile::new(&self.path, edited));
        if let (Ok(new), Ok(sent), Ok(old)) = (Node::parse(&file), Node::parse(&as_sent), Node::parse(&running.file)) {
            #[cfg(feature = "workflows")]
            let new = self.check_workflows(&sent, new, &old, &mut findings)?;
            self.check_secrets(&sent, &new, &old, &mut findings);
        } else {
            Node::parse(&file).into_iter().for_each(|new| self.check_variables(new, &mut findings));
        }
        if findings.errors() > 0 {
            return Err(findings.into());
        }
        let (plan, mut warnings) = self.config.plan(&file, &self.registry)?;
        let mut changed = plan.clone();
        changed.steps.retain(|step| !running.plan.step(&step.name).is_some_and(|before| before.same_as(step)));
        Confinement { file: &file, carried: &[], config: &self.config, own_flow: &self.path }
            .check_plan(&changed, &mut warnings);
        Flow { file, plan, warnings, origin: Origin::Local, pushed_as: 0, carried: Vec::new() }
            .with_files_tried(&self.config)
    }

    /// Workflows that are changed, or whose connections are, are held to `allow` as a whole. Gives the flow without
    /// those that need no more checks.
    #[cfg(feature = "workflows")]
    fn check_workflows(&self, sent: &Node, mut new: Node, old: &Node, findings: &mut Findings) -> Result<Node> {
        use crate::workflows::{Definition, SECTION};
        let is_kept = |key| are_same(new.get(key), old.get(key));
        let Some(workflows) = new.get(SECTION).filter(|_| !(is_kept(SECTION) && is_kept("connections"))) else {
            new.take(|key| key == SECTION);
            return Ok(new);
        };
        if let Some(hidden) = sent.get(SECTION).and_then(|sent| stray_secret(sent, workflows, None)) {
            let mistake = Finding::error(&hidden.span, "a hidden secret does not go along into changed workflows");
            findings.push(mistake.help("write its value"));
        }
        let definition = Definition::submitted(self.path.clone(), workflows.span.file.text.clone(), true);
        // Once it is the device's own file, nothing would hold what a run fills in to `allow`.
        for span in definition.load(&self.config, &self.registry, &self.path)?.open_settings() {
            let mistake = Finding::error(&span, "over HTTP, a flow that takes values from its run cannot be saved");
            findings.push(mistake.help("change the file on the device, push it, or submit it as a job"));
        }
        Ok(new)
    }

    /// A processor or connection that is changed reads only the variables under `allow.env`, and takes no hidden
    /// secret to another address.
    fn check_secrets(&self, sent: &Node, new: &Node, old: &Node, findings: &mut Findings) {
        let mut unchecked = new.clone();
        for section in ["connections", "processors"] {
            for (name, settings) in unchecked.get_mut(section).map(Node::entries_mut).unwrap_or_default() {
                let name = name.as_str().unwrap_or_default();
                let [as_sent, before] = [sent, old].map(|flow| flow.get(section)?.get(name));
                let link = settings.get("connection").and_then(Node::as_str);
                let [link, old_link] = [new, old].map(|flow| flow.get("connections")?.get(link?));
                let keeps = |key: &str| are_same(settings.get(key), before.and_then(|before| before.get(key)));
                let keeps_address = ADDRESS_KEYS.into_iter().all(keeps) && are_same(link, old_link);
                if let Some(hidden) =
                    as_sent.and_then(|it| stray_secret(it, settings, before.filter(|_| keeps_address)))
                {
                    let mistake =
                        Finding::error(&hidden.span, "a hidden secret does not go along to another address or key");
                    findings.push(mistake.help("write its value"));
                }
                let keys = settings.entries().iter().chain(before.map_or(&[][..], Node::entries));
                if keeps_address && keys.filter_map(|(key, _)| key.as_str()).all(|key| key == "from" || keeps(key)) {
                    settings.take(|key| key != "from");
                }
            }
        }
        // These only hold anchors, whose values are checked where they are used.
        unchecked.take(|key| key.starts_with("x-"));
        self.check_variables(unchecked, findings);
    }

    /// Only whether they may be read, so no value is looked up.
    fn check_variables(&self, mut changed: Node, findings: &mut Findings) {
        let help = "over HTTP, what is changed reads only the variables under `allow.env` in agent.yaml";
        let may_read = |name: &str| match self.config.settings.allow.env.iter().any(|allowed| allowed == name) {
            true => Ok(String::new()),
            false => Err(Unset::Refused(help.into())),
        };
        changed.expand_variables(&may_read, findings);
    }
}

fn are_same(one: Option<&Node>, other: Option<&Node>) -> bool {
    one.zip(other).map_or(one.is_none() && other.is_none(), |(one, other)| one.same_as(other))
}

/// A hidden value that stands where the running flow did not have it, as an alias can put it.
fn stray_secret<'a>(sent: &'a Node, restored: &Node, before: Option<&Node>) -> Option<&'a Node> {
    match &sent.shape {
        Shape::Scalar { text, .. } => (text == HIDDEN && !are_same(Some(restored), before)).then_some(sent),
        Shape::List(items) => items.iter().zip(restored.items()).enumerate().find_map(|(at, (item, restored))| {
            stray_secret(item, restored, before.and_then(|before| before.items().get(at)))
        }),
        Shape::Map(entries) => entries.iter().zip(restored.entries()).find_map(|((key, value), (_, restored))| {
            stray_secret(key, key, None)
                .or_else(|| stray_secret(value, restored, before.and_then(|before| before.get(key.as_str()?))))
        }),
    }
}
