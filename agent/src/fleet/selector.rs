//! Which devices something is meant for.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::identity;

/// More would not fit in a message.
const MAX_IDS: usize = 1000;
const IDS_SHOWN: usize = 3;

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Selector {
    All,
    Ids(BTreeSet<String>),
    /// A device must have every one of them.
    Labels(Labels),
}

impl Selector {
    pub fn one(id: &str) -> Self {
        Self::Ids([id.into()].into())
    }

    pub fn matches(&self, id: &str, labels: &Labels) -> bool {
        match self {
            Self::All => true,
            Self::Ids(ids) => ids.contains(id),
            Self::Labels(wanted) => wanted.iter().all(|(name, value)| labels.get(name) == Some(value)),
        }
    }

    /// Whether it is sure to select every device that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Ids(ours), Self::Ids(theirs)) => ours.is_superset(theirs),
            (Self::Labels(_), Self::Labels(theirs)) => self.matches("", theirs),
            _ => *self == Self::All,
        }
    }

    pub fn ids(&self) -> impl Iterator<Item = &String> {
        if let Self::Ids(ids) = self { Some(ids) } else { None }.into_iter().flatten()
    }
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts: Vec<_> = text.split(',').map(str::trim).filter(|part| !part.is_empty()).collect();
        let labels: Vec<_> = parts.iter().filter_map(|part| part.split_once('=')).collect();
        if parts == ["all"] {
            return Ok(Self::All);
        }
        if parts.is_empty() || parts.contains(&"all") || (1..parts.len()).contains(&labels.len()) {
            return Err("write `all`, ids like gw-1,gw-2, or labels like region=north,model=x".into());
        }
        if !labels.is_empty() {
            let wanted: Labels = labels.iter().map(|(name, value)| (name.trim().into(), value.trim().into())).collect();
            let twice = "a device must have every label given, so each can have only one value";
            return if wanted.len() == labels.len() { Ok(Self::Labels(wanted)) } else { Err(twice.into()) };
        }
        match parts.iter().find(|id| !identity::is_valid(id)) {
            Some(wrong) => {
                Err(format!("{wrong:?} is no device id, which has up to 64 letters, digits, `.`, `_` and `-`"))
            }
            None if parts.len() > MAX_IDS => Err(format!("the limit is {MAX_IDS} ids; select by labels")),
            None => Ok(Self::Ids(parts.into_iter().map(String::from).collect())),
        }
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let parts: Vec<_> = match self {
            Self::All => vec!["all".into()],
            Self::Ids(ids) if ids.len() > IDS_SHOWN => vec![format!("{} devices by id", ids.len())],
            Self::Ids(ids) => ids.iter().cloned().collect(),
            Self::Labels(labels) => labels.iter().map(|(name, value)| format!("{name}={value}")).collect(),
        };
        out.write_str(&parts.join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn selector(text: &str) -> Selector {
        text.parse().unwrap()
    }

    #[test]
    fn a_device_must_have_every_label() {
        let labels = [("region".into(), "north".into()), ("model".into(), "x".into())].into();
        let matches = |text| selector(text).matches("gw-1", &labels);
        assert!(["all", "gw-2, gw-1", "region=north", "model = x,region=north,"].into_iter().all(matches));
        assert!(!["gw-10", "region=north,model=y", "floor=2"].into_iter().any(matches));
    }

    #[test]
    fn what_could_be_misread_or_leave_its_topic_level_is_refused() {
        for text in ["", "all,gw-1", "gw-1,region=north", "region=north,region=south", "gw/1", "+", "#"] {
            assert!(text.parse::<Selector>().is_err(), "{text}");
        }
    }

    #[test]
    fn fewer_labels_cover_more() {
        assert!(selector("a=1").covers(&selector("a=1,b=2")) && selector("all").covers(&selector("x")));
        assert!(!selector("a=1,b=2").covers(&selector("a=1")) && !selector("a=1").covers(&Selector::All));
    }
}
