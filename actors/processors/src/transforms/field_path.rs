//! The name of a field, which may lie inside others: `gps.lat`.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};
use weirgate_core::settings::parse_text;
use weirgate_core::{Content, Map, Text, Value};

/// A field whose own name is the whole path, dots and all, is meant where a record has one.
#[derive(Clone, Debug, PartialEq, Eq, Hash, JsonSchema)]
#[schemars(inline, with = "String", description = "")]
pub struct FieldPath {
    written: Text,
    steps: Vec<Text>,
}

impl FromStr for FieldPath {
    type Err = String;

    fn from_str(written: &str) -> Result<Self, String> {
        let steps = written.replace("\\.", "\0");
        let steps: Vec<Text> = steps.split('.').map(|step| step.replace('\0', ".").into()).collect();
        if steps.iter().any(Text::is_empty) {
            return Err(format!(
                "`{written}` is not a field\nwrite `name` or `outer.inner`, and `\\.` for a dot in a name"
            ));
        }
        Ok(Self { written: written.into(), steps })
    }
}

impl<'de> Deserialize<'de> for FieldPath {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parse_text(deserializer)
    }
}

impl fmt::Display for FieldPath {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.written)
    }
}

impl FieldPath {
    /// A record's fields, and this one among them. The error is a reason fit for a dead letter.
    pub fn find<'a>(&self, content: &'a Content) -> Result<(&'a Map, &'a Value), String> {
        let Content::Value(value) = content else {
            return Err(format!("the record is not parsed, so it has no `{self}`; add a `parse`"));
        };
        let step = |value: &'a Value, name: &Text| if let Value::Map(map) = value { map.get(name) } else { None };
        let found = match value {
            Value::Map(fields) => Some(fields).zip(self.steps_in(fields).iter().try_fold(value, step)),
            _ => None,
        };
        found.ok_or_else(|| format!("the record has no `{self}`"))
    }

    /// Makes the maps on the way that are missing.
    pub fn insert(&self, fields: &mut Map, value: Value) -> Result<(), String> {
        let (last, outer) = self.steps_in(fields).split_last().expect("a path has a step");
        let mut fields = fields;
        for name in outer {
            if fields.get(name).is_none_or(|it| *it == Value::Null) {
                fields.insert(name, Map::default());
            }
            fields = match fields.get_mut(name).expect("it was just made") {
                Value::Map(inner) => inner,
                other => return Err(format!("cannot set `{self}`: `{name}` is {}, not a map", other.kind())),
            };
        }
        fields.insert(last, value);
        Ok(())
    }

    /// Where the way leads through a list, the field goes from each item.
    pub fn remove(&self, fields: &mut Map) {
        fn remove_inside(value: &mut Value, steps: &[Text]) {
            match value {
                Value::Map(fields) => remove_from(fields, steps),
                Value::List(items) => {
                    std::sync::Arc::make_mut(items).iter_mut().for_each(|item| remove_inside(item, steps));
                }
                _ => {}
            }
        }
        fn remove_from(fields: &mut Map, steps: &[Text]) {
            match steps {
                [last] => drop(fields.remove(last)),
                _ => fields.get_mut(&steps[0]).into_iter().for_each(|inner| remove_inside(inner, &steps[1..])),
            }
        }
        if self.steps.len() > 1 {
            fields.remove(&self.written);
        }
        remove_from(fields, &self.steps);
    }

    fn steps_in(&self, fields: &Map) -> &[Text] {
        let is_own_name = self.steps.len() > 1 && fields.get(&self.written).is_some();
        if is_own_name { std::slice::from_ref(&self.written) } else { &self.steps }
    }
}

/// The fields to keep, as a tree. `None` keeps all that is inside.
#[derive(Default)]
pub struct Selection(Vec<(Text, Option<Selection>)>);

impl Selection {
    pub fn of<'a>(paths: impl Iterator<Item = &'a FieldPath>) -> Self {
        let mut selection = Self::default();
        for path in paths {
            selection.add(&path.steps);
            selection.add(std::slice::from_ref(&path.written));
        }
        selection
    }

    fn add(&mut self, steps: &[Text]) {
        let at = self.0.iter().position(|(name, _)| *name == steps[0]).unwrap_or_else(|| {
            self.0.push((steps[0].clone(), Some(Self::default())));
            self.0.len() - 1
        });
        match (&mut self.0[at].1, &steps[1..]) {
            (inside, []) => *inside = None,
            (Some(inside), rest) => inside.add(rest),
            (None, _) => {}
        }
    }

    pub fn apply(&self, fields: &Map) -> Map {
        let kept = fields.entries().iter().filter_map(|(name, value)| {
            let (_, inside) = self.0.iter().find(|(kept, _)| kept == name)?;
            Some((name.clone(), inside.as_ref().map_or_else(|| Some(value.clone()), |it| it.apply_inside(value))?))
        });
        Map::from_distinct(kept.collect())
    }

    fn apply_inside(&self, value: &Value) -> Option<Value> {
        match value {
            Value::Map(fields) => Some(self.apply(fields).into()),
            Value::List(items) => Some(items.iter().filter_map(|it| self.apply_inside(it)).collect::<Vec<_>>().into()),
            _ => None,
        }
    }
}
