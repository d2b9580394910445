//! A flow's processors and connections, for drawing.

#[cfg(feature = "authoring")]
use std::fmt::Write;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weirgate_core::Text;
use weirgate_core::registry::Role;
use weirgate_engine::Plan;
use weirgate_engine::plan::{Input, Step};

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Graph {
    /// Each comes after all that feed it.
    pub processors: Vec<Vertex>,
    pub connections: Vec<Edge>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Vertex {
    pub name: Text,
    #[serde(rename = "type")]
    pub kind: Text,
    pub role: Part,
    pub ports: Vec<Text>,
}

#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    Source,
    Transform,
    /// A transform that reads a stored queue.
    Stateful,
    Sink,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Edge {
    pub from: Text,
    pub port: Text,
    pub to: Text,
}

impl Graph {
    pub fn of(plan: &Plan) -> Self {
        let ports = |step: &Step| Vec::from_iter(["failure".into()].into_iter().chain(step.description.ports.clone()));
        let vertex = |step: &Step| {
            let role = match step.role {
                Role::Source => Part::Source,
                Role::Transform => Part::Transform,
                Role::StatefulTransform => Part::Stateful,
                Role::Sink => Part::Sink,
            };
            Vertex { name: step.name.clone(), kind: step.kind.into(), role, ports: ports(step) }
        };
        let edge = |(to, Input { from, port }): (&Step, &Input)| {
            Some(Edge { from: from.clone(), port: ports(plan.step(from)?).swap_remove(port.0), to: to.name.clone() })
        };
        let inputs = plan.steps.iter().flat_map(|step| step.inputs.iter().map(move |input| (step, input)));
        Self { processors: plan.steps.iter().map(vertex).collect(), connections: inputs.filter_map(edge).collect() }
    }

    /// Nodes are numbered, since a processor may be called `end` or `graph`.
    #[cfg(feature = "authoring")]
    pub fn mermaid(&self) -> String {
        let number = |name: &Text| self.processors.iter().position(|it| it.name == *name).unwrap_or_default();
        let mut text = String::from("flowchart LR\n");
        for (at, Vertex { name, kind, role, .. }) in self.processors.iter().enumerate() {
            let (open, close) = match role {
                Part::Source => ("([", "])"),
                Part::Transform => ("[", "]"),
                Part::Stateful => ("[[", "]]"),
                Part::Sink => ("[(", ")]"),
            };
            _ = writeln!(text, "  p{at}{open}\"{}<br>{}\"{close}", entities(name), entities(kind));
        }
        for Edge { from, port, to } in &self.connections {
            let arrow = if port == "failure" { "-.->" } else { "-->" };
            let label = if port == "success" { String::new() } else { format!("|\"{}\"|", entities(port)) };
            _ = writeln!(text, "  p{} {arrow}{label} p{}", number(from), number(to));
        }
        text
    }

    #[cfg(feature = "authoring")]
    pub fn dot(&self) -> String {
        let mut text = String::from("digraph flow {\n  rankdir=LR\n");
        for Vertex { name, kind, role, .. } in &self.processors {
            let shape = match role {
                Part::Source => "oval",
                Part::Transform => "box",
                Part::Stateful => "box3d",
                Part::Sink => "cylinder",
            };
            _ = writeln!(text, "  {name:?} [shape={shape}, label={:?}]", format!("{name}\n{kind}"));
        }
        for Edge { from, port, to } in &self.connections {
            let style = if port == "failure" { ", style=dashed" } else { "" };
            let label = if port == "success" { String::new() } else { format!(" [label={port:?}{style}]") };
            _ = writeln!(text, "  {from:?} -> {to:?}{label}");
        }
        text + "}\n"
    }
}

/// Mermaid reads a label as Markdown and HTML.
#[cfg(feature = "authoring")]
fn entities(text: &str) -> String {
    let is_plain =
        |letter: char| letter.is_alphanumeric() || letter == '-' || (letter == '_' && !text.starts_with('_'));
    text.chars().map(|it| if is_plain(it) { it.into() } else { format!("#{};", u32::from(it)) }).collect()
}
