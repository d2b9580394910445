#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};
use weirgate_core::expr::Formula;
use weirgate_core::settings::{Description, Emits, IndexMap, Objections, parse_text};
use weirgate_core::{Content, Map, Port, Record, Session, Settings, Template, Transform, Value};

use super::field_path::{FieldPath, Selection};

/// Changes a record's fields, attributes or content. The steps run in the order listed here, and each sees the
/// results of those before it. `outer.inner` names a nested field.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SetSettings {
    /// Fields to set to exactly what is written, such as `unit: celsius`.
    #[serde(default)]
    values: IndexMap<FieldPath, Value>,
    /// Fields to work out, such as `temp_f: temp * 1.8 + 32`. Each sees the ones above it.
    #[serde(default)]
    fields: IndexMap<FieldPath, Formula>,
    /// Attributes to set, each to an expression or to a `{{ template }}`.
    #[serde(default)]
    attributes: IndexMap<String, Attribute>,
    /// Removes all fields but these and the ones just set.
    keep: Option<Vec<FieldPath>>,
    /// Fields to remove, where the record has them.
    #[serde(default)]
    remove: Vec<FieldPath>,
    /// Replaces the content with this text. The record then has no fields.
    content: Option<Template>,
}

#[derive(JsonSchema)]
#[schemars(inline, with = "Formula")]
enum Attribute {
    Formula(Formula),
    Template(Template),
}

impl FromStr for Attribute {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_template = text.contains("{{") || text.contains("{%");
        if is_template { text.parse().map(Self::Template) } else { text.parse().map(Self::Formula) }
    }
}

impl<'de> Deserialize<'de> for Attribute {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parse_text(deserializer)
    }
}

impl SetSettings {
    fn changes_fields(&self) -> bool {
        !self.values.is_empty() || !self.fields.is_empty() || self.keep.is_some() || !self.remove.is_empty()
    }
}

impl Settings for SetSettings {
    fn check(&self, objections: &mut Objections) {
        if !self.changes_fields() && self.attributes.is_empty() && self.content.is_none() {
            let help = "add `fields`, `values`, `attributes`, `keep`, `remove` or `content`";
            objections.error("", "this `set` changes nothing", help);
        }
        for name in self.attributes.keys().filter(|name| *name == "id" || *name == "time") {
            let message = format!("`attr.{name}` belongs to the agent and cannot be set");
            objections.error(&format!("attributes.{name}"), message, "choose another name");
        }
    }

    fn describe(&self) -> Description {
        let emits = match self.content {
            Some(_) => Emits::Unparsed,
            None if self.changes_fields() => Emits::Parsed,
            None => Emits::AsReceived,
        };
        Description { emits, ..Description::default() }
    }
}

pub struct Set {
    settings: Arc<SetSettings>,
    kept: Option<Selection>,
    /// Content with no fields gives way to the new ones only if they take it in, or the user says to drop it.
    may_replace_content: bool,
    text: String,
}

impl Transform for Set {
    type Settings = SetSettings;

    fn open(settings: Arc<SetSettings>, _: &Session) -> Result<Self> {
        let just_set = || settings.values.keys().chain(settings.fields.keys());
        let kept = settings.keep.as_ref().map(|keep| Selection::of(keep.iter().chain(just_set())));
        let may_replace_content = settings.keep.as_ref().is_some_and(Vec::is_empty)
            || settings.fields.values().any(|formula| formula.0.reads_content());
        Ok(Self { settings, kept, may_replace_content, text: String::new() })
    }

    fn process(&mut self, session: &mut Session) -> Result<()> {
        while let Some(mut record) = session.get() {
            match self.change(session.modify(&mut record)) {
                Ok(()) => session.emit(record, Port::SUCCESS),
                Err(reason) => session.fail(record, reason),
            }
        }
        Ok(())
    }
}

impl Set {
    fn change(&mut self, record: &mut Record) -> Result<(), String> {
        let settings = &*self.settings;
        if settings.changes_fields() {
            self.set_fields(record)?;
        }
        for (name, attribute) in &settings.attributes {
            let value = match attribute {
                Attribute::Formula(formula) => formula.0.eval(record)?.into_owned(),
                Attribute::Template(template) => render(template, record, &mut self.text)?.into(),
            };
            record.attributes.insert(name, value);
        }
        if let Some(fields) = fields_of(record) {
            self.kept.iter().for_each(|kept| *fields = kept.apply(fields));
            settings.remove.iter().for_each(|path| path.remove(fields));
        }
        if let Some(template) = &settings.content {
            record.content = render(template, record, &mut self.text)?.into();
        }
        Ok(())
    }

    fn set_fields(&self, record: &mut Record) -> Result<(), String> {
        let mut fresh = Map::default();
        let had_fields = fields_of(record).is_some();
        if !had_fields && !self.may_replace_content && record.content.size() > 0 {
            return Err(match &record.content {
                Content::Value(value) => {
                    format!(
                        "the record is {}, with no fields; make it one with `fields: {{ value: this }}`",
                        value.kind()
                    )
                }
                _ => "the record is not parsed; add a `parse`, or make it a field with `fields: { text: this }`".into(),
            });
        }
        for (path, value) in &self.settings.values {
            path.insert(fields_of(record).unwrap_or(&mut fresh), value.clone())?;
        }
        for (path, formula) in &self.settings.fields {
            let value = formula.0.eval(record).map(Cow::into_owned)?;
            path.insert(fields_of(record).unwrap_or(&mut fresh), value)?;
        }
        if !had_fields {
            record.content = Value::Map(fresh).into();
        }
        Ok(())
    }
}

fn fields_of(record: &mut Record) -> Option<&mut Map> {
    if let Content::Value(Value::Map(fields)) = &mut record.content { Some(fields) } else { None }
}

fn render<'t>(template: &Template, record: &Record, text: &'t mut String) -> Result<&'t str, String> {
    text.clear();
    template.render(record, text).map(|()| text.as_str())
}
