//! Text with `{{ expressions }}`, `{% if %}`, `{% for %}` and `{% set %}`.

use std::str::FromStr;

use minijinja::machinery::ast::{Expr, Stmt};
use minijinja::syntax::SyntaxConfig;

use super::compile::Compiler;
use super::eval::{Frame, Problem, Term, write_part};
use super::{check_length, syntax_error};
use crate::settings::text_schema;
use crate::{Map, Record, Text, Value};

/// Bound what loops may do for one record.
const MAX_TURNS: usize = 1_000_000;
const MAX_BYTES: usize = 16 << 20;

#[derive(Debug)]
pub struct Template {
    source: Text,
    parts: Vec<Part>,
    reads_content: bool,
}

text_schema!(Template, "template", ["string", "number", "boolean"]);

#[derive(Debug)]
enum Part {
    Literal(String),
    Insert {
        term: Term,
        from_content: bool,
    },
    If(Term, Vec<Part>, Vec<Part>),
    /// Binds `loop`, then each item, or with several names the item's parts.
    For {
        items: Term,
        names: usize,
        body: Vec<Part>,
        otherwise: Vec<Part>,
    },
    /// Binds the local at this slot, which may be a new one.
    Set(usize, Term),
}

/// What one `{{ }}` put into the text.
pub struct Insertion<'a> {
    pub text: &'a str,
    /// It is a field, or an attribute that is no address, and not marked `| safe`: it must not change the structure.
    pub from_content: bool,
}

type Vet<'a> = &'a dyn Fn(Insertion) -> Result<(), String>;
/// Gets the text so far, where its last insertion starts, and [`Insertion::from_content`].
type Inserted<'a> = &'a dyn Fn(&mut String, usize, bool) -> Result<(), String>;

impl FromStr for Template {
    type Err = String;

    fn from_str(source: &str) -> Result<Self, String> {
        let help = "each `{{` needs its `}}`, and text inside them needs quotes";
        check_length(source, false)?;
        let syntax = SyntaxConfig::builder().keep_trailing_newline(true).build().map_err(|error| error.to_string())?;
        let tree = minijinja::machinery::parse(source, "", syntax).map_err(|error| syntax_error(&error, help))?;
        let mut compiler = Compiler::default();
        let parts = compiler.block(&[tree])?;
        Ok(Self { source: source.into(), parts, reads_content: compiler.names_content })
    }
}

impl Template {
    pub fn source(&self) -> &str {
        &self.source
    }

    /// Whether it names `this` or a field.
    pub fn reads_content(&self) -> bool {
        self.reads_content
    }

    /// The text, if it is the same for every record.
    pub fn as_constant(&self) -> Option<&str> {
        (self.parts.len() <= 1 && self.parts.iter().all(|part| matches!(part, Part::Literal(_)))).then(|| self.prefix())
    }

    /// The text that every rendering starts with.
    pub fn prefix(&self) -> &str {
        self.literals().next().filter(|_| matches!(self.parts[0], Part::Literal(_))).unwrap_or_default()
    }

    /// The fixed text outside any statement.
    pub fn literals(&self) -> impl Iterator<Item = &str> {
        self.parts.iter().filter_map(|part| if let Part::Literal(text) = part { Some(text.as_str()) } else { None })
    }

    /// Appends to `out`. The error is a reason fit for a dead letter.
    pub fn render(&self, record: &Record, out: &mut String) -> Result<(), String> {
        self.render_vetted(record, out, &|_| Ok(()))
    }

    /// Like [`Self::render`], with each insertion shown to `vet`, which may refuse it.
    pub fn render_vetted(&self, record: &Record, out: &mut String, vet: Vet) -> Result<(), String> {
        self.render_with(record, out, &|out, start, from_content| vet(Insertion { text: &out[start..], from_content }))
    }

    /// Like [`Self::render`], with each insertion written by `escape`.
    pub fn render_escaped(
        &self,
        record: &Record,
        out: &mut String,
        escape: fn(Insertion, &mut String),
    ) -> Result<(), String> {
        self.render_with(record, out, &|out, start, from_content| {
            escape(Insertion { text: &out.split_off(start), from_content }, out);
            Ok(())
        })
    }

    fn render_with(&self, record: &Record, out: &mut String, inserted: Inserted) -> Result<(), String> {
        let mut renderer = Renderer { frame: Frame::of(record), out, inserted, turns: 0 };
        renderer.block(&self.parts).map_err(|problem| format!("in `{}`: {problem}", self.source))
    }
}

impl Compiler {
    fn block(&mut self, statements: &[Stmt]) -> Result<Vec<Part>, String> {
        let (mut parts, outer_locals) = (Vec::new(), self.locals.len());
        for statement in statements {
            let part = match statement {
                Stmt::Template(template) => return self.block(&template.children),
                Stmt::EmitRaw(raw) => Part::Literal(raw.raw.into()),
                Stmt::EmitExpr(emit) => {
                    (self.reads_content, self.reads_label) = (false, false);
                    match self.term(&emit.expr)? {
                        Term::Constant(value) if value != Value::Null => Part::Literal(value.to_string()),
                        term => Part::Insert { term, from_content: self.reads_content || self.reads_label },
                    }
                }
                Stmt::IfCond(it) => {
                    Part::If(self.term(&it.expr)?, self.branch(&it.true_body)?, self.branch(&it.false_body)?)
                }
                Stmt::Set(set) => {
                    let term = self.term(&set.expr)?;
                    Part::Set(self.slot_to_set(&set.target)?, term)
                }
                Stmt::ForLoop(each) if each.filter_expr.is_none() && !each.recursive => {
                    let (items, otherwise) = (self.term(&each.iter)?, self.block(&each.else_body)?);
                    let before = self.locals.len();
                    let outer_loop = std::mem::replace(&mut self.loop_start, before);
                    self.locals.push("loop".into());
                    match &each.target {
                        Expr::List(list) => list.items.iter().try_for_each(|name| self.bind(name))?,
                        Expr::Tuple(tuple) => tuple.items.iter().try_for_each(|name| self.bind(name))?,
                        name => self.bind(name)?,
                    }
                    let (names, body) = (self.locals.len() - before - 1, self.block(&each.body)?);
                    self.locals.truncate(before);
                    self.loop_start = outer_loop;
                    Part::For { items, names, body, otherwise }
                }
                _ => return Err("this statement is not supported\ntemplates have `if`, `set` and a plain `for`".into()),
            };
            match (parts.last_mut(), part) {
                (Some(Part::Literal(text)), Part::Literal(more)) => *text += &more,
                (_, part) => parts.push(part),
            }
        }
        self.locals.truncate(outer_locals);
        Ok(parts)
    }

    fn branch(&mut self, statements: &[Stmt]) -> Result<Vec<Part>, String> {
        let parts = self.block(statements)?;
        for statement in statements {
            if let Stmt::Set(set) = statement
                && let Expr::Var(name) = &set.target
            {
                self.ended.push(name.id.into());
            }
        }
        Ok(parts)
    }

    fn slot_to_set(&mut self, target: &Expr) -> Result<usize, String> {
        self.bind(target)?;
        let (name, earlier) = self.locals.split_last().expect("it was just bound");
        let known = earlier.iter().rposition(|local| local == name).filter(|slot| *slot >= self.loop_start);
        known.inspect(|_| drop(self.locals.pop()));
        Ok(known.unwrap_or(self.locals.len() - 1))
    }

    fn bind(&mut self, target: &Expr) -> Result<(), String> {
        let Expr::Var(name) = target else { return Err("only a plain name can be set".into()) };
        self.locals.push(name.id.into());
        Ok(())
    }
}

struct Renderer<'a, 'o> {
    frame: Frame<'a>,
    out: &'o mut String,
    inserted: Inserted<'o>,
    turns: usize,
}

impl<'a> Renderer<'a, '_> {
    fn block(&mut self, parts: &'a [Part]) -> Result<(), Problem<'a>> {
        let outer_locals = self.frame.locals.len();
        for part in parts {
            match part {
                Part::Literal(text) => self.out.push_str(text),
                Part::Insert { term, from_content } => {
                    let (value, start) = (term.eval(&self.frame)?, self.out.len());
                    write_part(&value, self.out)?;
                    (self.inserted)(self.out, start, *from_content)?;
                }
                Part::If(test, yes, no) => self.block(if test.eval(&self.frame)?.is_true() { yes } else { no })?,
                Part::Set(slot, term) => {
                    let value = term.eval(&self.frame)?.into_owned();
                    match self.frame.locals.get_mut(*slot) {
                        Some(local) => *local = value,
                        None => self.frame.locals.push(value),
                    }
                }
                Part::For { items, names, body, otherwise } => {
                    let items = match &*items.eval(&self.frame)? {
                        Value::List(items) => items.to_vec(),
                        Value::Map(map) => map.entries().iter().map(|(key, _)| key.clone().into()).collect(),
                        other => return Err(format!("cannot loop over {}", other.kind()).into()),
                    };
                    if items.is_empty() {
                        self.block(otherwise)?;
                    }
                    self.repeat(&items, *names, body)?;
                }
            }
        }
        self.frame.locals.truncate(outer_locals);
        Ok(())
    }

    fn repeat(&mut self, items: &[Value], names: usize, body: &'a [Part]) -> Result<(), Problem<'a>> {
        let outer_locals = self.frame.locals.len();
        for (at, item) in items.iter().enumerate() {
            self.turns += 1;
            if self.turns > MAX_TURNS || self.out.len() > MAX_BYTES {
                return Err(format!("its loops go past {MAX_TURNS} turns or {} MiB", MAX_BYTES >> 20).into());
            }
            let counts = [("index", at + 1), ("index0", at), ("length", items.len())];
            let counts = counts.map(|(name, count)| (name, Value::from(count as u64)));
            let ends = [("first", (at == 0).into()), ("last", (at + 1 == items.len()).into())];
            self.frame.locals.push(Map::from_iter(counts.into_iter().chain(ends)).into());
            match item {
                _ if names == 1 => self.frame.locals.push(item.clone()),
                Value::List(parts) if parts.len() == names => self.frame.locals.extend(parts.iter().cloned()),
                _ => return Err(format!("an item does not have {names} parts; use `| items` on a map").into()),
            }
            self.block(body)?;
            self.frame.locals.truncate(outer_locals);
        }
        Ok(())
    }
}
