use std::sync::Arc;

use anyhow::Result;
use schemars::JsonSchema;
use serde::Deserialize;
use weirgate_core::settings::{Description, IndexMap, Objections, UNMATCHED};
use weirgate_core::{Expression, Port, Record, Session, Settings, Text, Transform};

/// Sends each record to the port of the first route whose condition it meets. The rest leave by `unmatched`,
/// and are dead letters if nothing reads that port.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RouteSettings {
    /// A condition for each port, tried in order, such as `hot: temp > 80`. Read a port with `from: name.hot`.
    routes: IndexMap<String, Expression>,
    /// Sends a copy to every route that matches, not only the first.
    #[serde(default)]
    every_match: bool,
    /// Drops the records that match no route.
    #[serde(default)]
    drop_unmatched: bool,
}

impl Settings for RouteSettings {
    fn check(&self, objections: &mut Objections) {
        if self.routes.is_empty() {
            objections.error("routes", "there is no route", "add one, such as `hot: temp > 80`");
        }
        for name in self.routes.keys() {
            let key = format!("routes.{name}");
            if name == "failure" || name == UNMATCHED {
                objections.error(&key, format!("every router has a port `{name}` already"), "choose another name");
            } else if name.is_empty() || !name.chars().all(|it| it.is_alphanumeric() || "_-".contains(it)) {
                objections.error(&key, format!("`{name}` cannot name a port"), "use letters, digits, `_` and `-`");
            }
        }
    }

    fn describe(&self) -> Description {
        let unmatched = (!self.drop_unmatched).then(|| UNMATCHED.into());
        Description { ports: self.routes.keys().map(Text::from).chain(unmatched).collect(), ..Description::default() }
    }
}

pub struct Route {
    settings: Arc<RouteSettings>,
    matches: Vec<Port>,
}

impl Route {
    fn find_matches(&mut self, record: &Record) -> Result<(), String> {
        self.matches.clear();
        for (index, condition) in self.settings.routes.values().enumerate() {
            if condition.is_true(record)? {
                self.matches.push(Port::own(index));
                if !self.settings.every_match {
                    break;
                }
            }
        }
        Ok(())
    }
}

impl Transform for Route {
    type Settings = RouteSettings;

    fn open(settings: Arc<RouteSettings>, _: &Session) -> Result<Self> {
        Ok(Self { settings, matches: Vec::new() })
    }

    fn process(&mut self, session: &mut Session) -> Result<()> {
        while let Some(record) = session.get() {
            match self.find_matches(&record).map(|()| self.matches.split_first()) {
                Ok(Some((first, others))) => {
                    for port in others {
                        let copy = session.clone_record(&record);
                        session.emit(copy, *port);
                    }
                    session.emit(record, *first);
                }
                Ok(None) if self.settings.drop_unmatched => session.remove(record, "drop_unmatched"),
                Ok(None) => session.emit(record, Port::own(self.settings.routes.len())),
                Err(reason) => session.fail(record, reason),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use weirgate_core::testing::{Bench, Emitted, check, parsed};

    use super::*;

    fn route(more: &str) -> Emitted {
        let mut bench = Bench::new(&format!("routes: {{ hot: this > 80, warm: this > 20 }}\n{more}"));
        bench.process::<Route>(["90", "30", "5", "[]"].map(parsed)).unwrap()
    }

    #[test]
    fn a_record_takes_the_first_route_that_matches() {
        let emitted = route("");
        let ports = ["hot", "warm", "unmatched", "failure"].map(|port| emitted.texts(port));
        assert_eq!(ports, [["90"], ["30"], ["5"], ["[]"]]);
    }

    #[test]
    fn every_match_gets_a_copy_with_its_own_id() {
        let emitted = route("every_match: true\ndrop_unmatched: true");
        assert_eq!(emitted.texts("warm"), ["90", "30"]);
        assert_ne!(emitted.on("hot")[0].id, emitted.on("warm")[0].id);
        assert_eq!(emitted.records.len(), 4);
    }

    #[test]
    fn a_route_needs_a_name_that_from_can_use() {
        let (_, findings) = check::<RouteSettings>("routes: { failure: true, unmatched: true, a.b: true, fine: true }");
        assert_eq!(findings.errors(), 3, "{findings}");
    }
}
