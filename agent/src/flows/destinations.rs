//! Where a sink would put a record, worked out without opening the sink.

use std::collections::HashMap;
use std::sync::Arc;

use weirgate_core::record::{ERROR, FAILED_IN};
use weirgate_core::registry::Role;
use weirgate_core::settings::{Node, Scope};
use weirgate_core::{Device, Record, Template, Text};
use weirgate_engine::Plan;
use weirgate_store::DEAD_LETTERS;

type Render = fn(&Template, &Record, &mut String) -> Result<(), String>;

pub struct Destinations<'a>(HashMap<&'a str, (Template, Render)>);

impl<'a> Destinations<'a> {
    pub fn of(plan: &'a Plan, device: &Arc<Device>) -> Self {
        let mut destinations = HashMap::new();
        for sink in plan.steps.iter().filter(|step| step.role == Role::Sink) {
            let written = ["topic", "path"].iter().find_map(|key| sink.settings.get(key)).and_then(Node::as_str);
            let (template, _) = Scope::new(device).enter(|| written?.parse::<Template>().ok());
            let render: Render = if sink.kind == "mqtt_out" { weirgate_mqtt::render_topic } else { Template::render };
            destinations.extend(template.map(|template| (sink.name.as_str(), (template, render))));
        }
        Self(destinations)
    }

    /// The sink and its `topic` or `path` for this record, or the dead letters and the reason.
    pub fn place(&self, to: Text, record: &Record) -> (Text, String) {
        let attribute = |name| record.attributes.get(name).map(ToString::to_string).unwrap_or_default();
        let mut detail = String::new();
        match self.0.get(to.as_str()).map(|(template, render)| render(template, record, &mut detail)) {
            _ if to == DEAD_LETTERS => (to, format!("{}: {}", attribute(FAILED_IN), attribute(ERROR))),
            Some(Err(why)) => (DEAD_LETTERS.into(), format!("{to}: {why}")),
            _ => (to, detail),
        }
    }
}
