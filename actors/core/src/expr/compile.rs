//! From minijinja's syntax tree to terms. What the device knows is folded in here, so a wrong name fails `check`.

use std::sync::Arc;

use minijinja::machinery::ast::{BinOpKind, CallArg, CompareOpKind, Expr, UnaryOpKind};

use super::FieldUse;
use super::eval::{Arithmetic, Comparison, Term};
use super::helpers::{self, Helper};
use super::library::{self, Call};
use crate::settings::{Scope, suggest};
use crate::{Map, Text, Value};

/// Working out a term recurses, so its depth is bounded.
const MAX_DEPTH: usize = 100;
/// The attributes that are meant to span several levels of a topic or path.
const ADDRESSES: [&str; 3] = ["topic", "response_topic", "path"];

#[derive(Default)]
pub struct Compiler {
    /// The names bound by enclosing `for` and `set` statements.
    pub locals: Vec<Text>,
    /// Set when a term reads the record's content, which comes from outside.
    pub reads_content: bool,
    /// Set when a term reads an attribute that may hold outside text, as one that `set` copied from a field does.
    pub reads_label: bool,
    /// Like `reads_content`, but never cleared, and not set by a local.
    pub names_content: bool,
    /// Where the locals of the innermost `for` begin. A `set` changes one of those, and hides an outer one.
    pub loop_start: usize,
    /// Names that were first set inside an `if` which has ended.
    pub ended: Vec<Text>,
    depth: usize,
}

type Compiled<T = Term> = Result<T, String>;

impl Compiler {
    pub fn term(&mut self, tree: &Expr) -> Compiled {
        self.deeper(|compiler| compiler.convert(tree))
    }

    fn deeper<T>(&mut self, compile: impl FnOnce(&mut Self) -> Compiled<T>) -> Compiled<T> {
        if self.depth == MAX_DEPTH {
            return Err(format!("this nests deeper than {MAX_DEPTH} levels\nfor many choices, write `x in [a, b]`"));
        }
        self.depth += 1;
        let compiled = compile(self);
        self.depth -= 1;
        compiled
    }

    fn convert(&mut self, tree: &Expr) -> Compiled {
        Ok(match tree {
            Expr::Const(constant) => Term::Constant(library::from_jinja(&constant.value)?),
            Expr::Var(_) | Expr::GetAttr(_) | Expr::GetItem(_) => self.named(tree)?,
            Expr::UnaryOp(unary) => match unary.op {
                UnaryOpKind::Not => match &unary.expr {
                    // `a not in b` is parsed as `not (a in b)` in one span, and a missing field would make that true.
                    Expr::BinOp(inner) if matches!(inner.op, BinOpKind::In) && inner.span() == unary.span() => {
                        Term::Compare(self.boxed(&inner.left)?, vec![(Comparison::NotIn, self.term(&inner.right)?)])
                    }
                    other => Term::Not(self.boxed(other)?),
                },
                UnaryOpKind::Neg => {
                    let minus_one = Box::new(Term::Constant(Value::Int(-1)));
                    Term::Arithmetic(Arithmetic::Multiply, minus_one, self.boxed(&unary.expr)?)
                }
            },
            Expr::BinOp(binary) => self.binary(binary.op, &binary.left, &binary.right)?,
            Expr::Compare(chain) => {
                let rest = chain.ops.iter().map(|next| Ok((comparison(next.op), self.term(&next.expr)?)));
                let rest = rest.collect::<Compiled<_>>()?;
                Term::Compare(self.boxed(&chain.expr)?, rest)
            }
            Expr::IfExpr(choice) => {
                let Some(otherwise) = &choice.false_expr else {
                    return Err("this `if` has no `else`\nadd one, such as `else none`".into());
                };
                Term::Choose(self.boxed(&choice.test_expr)?, self.boxed(&choice.true_expr)?, self.boxed(otherwise)?)
            }
            Expr::List(list) => Term::List(self.terms(&list.items)?),
            Expr::Tuple(tuple) => Term::List(self.terms(&tuple.items)?),
            Expr::Map(map) => Term::Map(self.terms(&map.keys)?.into_iter().zip(self.terms(&map.values)?).collect()),
            Expr::Filter(filter) => {
                let subject = filter.expr.as_ref().ok_or("this filter has no value to work on")?;
                match (filter.name, filter.args.as_slice()) {
                    ("default" | "d", [CallArg::Pos(fallback)]) => {
                        Term::Default(Box::new(self.optional(subject)?), self.boxed(fallback)?)
                    }
                    ("default" | "d", [CallArg::Pos(fallback), CallArg::Pos(Expr::Const(lax))])
                        if lax.value.is_true() =>
                    {
                        let null = Box::new(Term::Constant(Value::Null));
                        Term::Or(
                            Box::new(Term::Default(Box::new(self.optional(subject)?), null)),
                            self.boxed(fallback)?,
                        )
                    }
                    ("default" | "d", _) => {
                        return Err(
                            "`default` takes a value\nwrite `default(0)`, or `default(0, true)` to replace null too"
                                .into(),
                        );
                    }
                    ("safe", []) => {
                        let before = (self.reads_content, self.reads_label);
                        let term = self.term(subject)?;
                        (self.reads_content, self.reads_label) = before;
                        term
                    }
                    (name, arguments) => {
                        if let Some(helper) = helpers::find(name) {
                            return self.helper(helper, subject, arguments);
                        }
                        library::check_filter(name)?;
                        // Left to minijinja, null would become 0 or "none".
                        let takes_null = matches!(name, "tojson" | "bool");
                        let guard = if takes_null { "" } else { "none if a0 is none else " };
                        self.call(&format!("{guard}a0 | {name}"), Some(subject), arguments)?
                    }
                }
            }
            Expr::Test(test) => match test.name {
                "defined" => Term::Defined(Box::new(self.optional(&test.expr)?)),
                "undefined" => Term::Not(Box::new(Term::Defined(Box::new(self.optional(&test.expr)?)))),
                name => {
                    library::check_test(name)?;
                    self.call(&format!("a0 is {name}"), Some(&test.expr), &test.args)?
                }
            },
            Expr::Call(call) => match &call.expr {
                Expr::Var(function) => {
                    library::check_function(function.id)?;
                    self.call(function.id, None, &call.args)?
                }
                Expr::GetAttr(method) => {
                    return Err(format!("values have no methods\nuse a filter, as in `value | {}`", method.name));
                }
                _ => return Err("only a function can be called".into()),
            },
            Expr::Slice(slice) => {
                let mut arguments = vec![self.term(&slice.expr)?];
                for bound in [&slice.start, &slice.stop, &slice.step] {
                    arguments.push(bound.as_ref().map_or(Ok(Term::Constant(Value::Null)), |bound| self.term(bound))?);
                }
                Term::Library(Call::new("a0[a1:a2:a3]")?, arguments)
            }
        })
    }

    fn boxed(&mut self, tree: &Expr) -> Compiled<Box<Term>> {
        self.term(tree).map(Box::new)
    }

    fn terms(&mut self, trees: &[Expr]) -> Compiled<Vec<Term>> {
        trees.iter().map(|tree| self.term(tree)).collect()
    }

    fn binary(&mut self, operator: BinOpKind, left: &Expr, right: &Expr) -> Compiled {
        let (left, right) = (self.boxed(left)?, self.boxed(right)?);
        let compare = |how, left, right: Box<Term>| Term::Compare(left, vec![(how, *right)]);
        let library = |symbol: &str, left: Box<Term>, right: Box<Term>| {
            Call::new(&format!("a0 {symbol} a1")).map(|call| Term::Library(call, vec![*left, *right]))
        };
        Ok(match operator {
            BinOpKind::Eq => compare(Comparison::Equal, left, right),
            BinOpKind::Ne => compare(Comparison::Unequal, left, right),
            BinOpKind::Lt => compare(Comparison::Less, left, right),
            BinOpKind::Lte => compare(Comparison::AtMost, left, right),
            BinOpKind::Gt => compare(Comparison::Greater, left, right),
            BinOpKind::Gte => compare(Comparison::AtLeast, left, right),
            BinOpKind::In => compare(Comparison::In, left, right),
            BinOpKind::ScAnd => Term::And(left, right),
            BinOpKind::ScOr => Term::Or(left, right),
            BinOpKind::Concat => Term::Concat(left, right),
            BinOpKind::Add => Term::Arithmetic(Arithmetic::Add, left, right),
            BinOpKind::Sub => Term::Arithmetic(Arithmetic::Subtract, left, right),
            BinOpKind::Mul => Term::Arithmetic(Arithmetic::Multiply, left, right),
            BinOpKind::Div => Term::Arithmetic(Arithmetic::Divide, left, right),
            BinOpKind::FloorDiv => library("//", left, right)?,
            BinOpKind::Rem => library("%", left, right)?,
            BinOpKind::Pow => library("**", left, right)?,
        })
    }

    fn helper(&mut self, helper: &'static Helper, subject: &Expr, arguments: &[CallArg]) -> Compiled {
        let misuse = || format!("these are not the arguments of `{}`\nwrite `{}`", helper.name(), helper.usage);
        if !helper.arguments.contains(&arguments.len()) {
            return Err(misuse());
        }
        let (subject, mut terms) = (self.boxed(subject)?, Vec::new());
        for argument in arguments {
            let CallArg::Pos(tree) = argument else { return Err(misuse()) };
            terms.push(self.term(tree)?);
        }
        Ok(Term::Helper(helper, subject, terms))
    }

    /// Hands a filter, test or function to minijinja, with its evaluated arguments named `a0`, `a1` and so on.
    fn call(&mut self, head: &str, subject: Option<&Expr>, arguments: &[CallArg]) -> Compiled {
        let mut terms = subject.map(|subject| self.term(subject)).into_iter().collect::<Compiled<Vec<_>>>()?;
        let mut written = Vec::new();
        for argument in arguments {
            let (prefix, tree) = match argument {
                CallArg::Pos(tree) => (String::new(), tree),
                CallArg::Kwarg(name, tree) => (format!("{name}="), tree),
                CallArg::PosSplat(tree) => ("*".into(), tree),
                CallArg::KwargSplat(tree) => ("**".into(), tree),
            };
            written.push(format!("{prefix}a{}", terms.len()));
            terms.push(self.term(tree)?);
        }
        Ok(Term::Library(Call::new(&format!("{head}({})", written.join(", ")))?, terms))
    }

    /// A name or path that must be there.
    fn named(&mut self, tree: &Expr) -> Compiled {
        let (term, name) = self.path(tree)?;
        let is_content = starts_at_field(&term);
        match term {
            Term::Absent(mistake) => Err(mistake),
            Term::Constant(_) => Ok(term),
            _ => {
                let usage = Arc::new(FieldUse { name: name.into(), ..FieldUse::default() });
                Scope::with(|scope| {
                    scope.reach.fields.push(usage.clone());
                    let span = scope.current.as_ref().filter(|_| is_content).map(|node| node.span.clone());
                    scope.reach.content_fields.extend(span.map(|span| (usage.clone(), span)));
                });
                Ok(Term::Named(Box::new(term), usage))
            }
        }
    }

    /// The subject of `default` or `is defined`, which may be absent without it counting as a miss.
    fn optional(&mut self, tree: &Expr) -> Compiled {
        self.path(tree).map(|(term, _)| term)
    }

    fn path(&mut self, tree: &Expr) -> Compiled<(Term, String)> {
        let (parent, key) = match tree {
            Expr::Var(variable) => return Ok((self.variable(variable.id), variable.id.into())),
            Expr::GetAttr(get) => (&get.expr, Term::Constant(get.name.into())),
            Expr::GetItem(get) => (&get.expr, self.term(&get.subscript_expr)?),
            other => return Ok((self.term(other)?, "(…)".into())),
        };
        let (parent, parent_name) = self.deeper(|compiler| compiler.path(parent))?;
        let name = match &key {
            Term::Constant(Value::Text(key)) => format!("{parent_name}.{key}"),
            Term::Constant(index) => format!("{parent_name}[{index}]"),
            _ => format!("{parent_name}[…]"),
        };
        let term = match (parent, key) {
            (Term::Absent(mistake), _) => Term::Absent(mistake),
            (Term::Attributes, Term::Constant(Value::Text(key))) => match key.as_str() {
                "id" => Term::Id,
                "time" => Term::Time,
                name => {
                    self.reads_label |= !ADDRESSES.contains(&name);
                    Term::Attribute(key)
                }
            },
            (Term::This, Term::Constant(Value::Text(key))) => Term::Field(key),
            (Term::Constant(Value::Map(map)), Term::Constant(Value::Text(key))) => match map.get(&key) {
                Some(value) => Term::Constant(value.clone()),
                None if map.is_empty() => Term::Absent(format!("`{name}` is not set\nadd it to agent.yaml")),
                None => {
                    let help = suggest(&key, map.entries().iter().map(|(key, _)| key.as_str()));
                    Term::Absent(format!("`{name}` is not set in agent.yaml\n{help}"))
                }
            },
            (parent, key) => Term::Get(Box::new(parent), Box::new(key)),
        };
        Ok((term, name))
    }

    fn variable(&mut self, name: &str) -> Term {
        let device = Scope::device();
        let term = match (self.locals.iter().rposition(|local| local == name), name) {
            (Some(slot), _) => Term::Local(slot),
            _ if self.ended.iter().any(|ended| ended == name) => {
                return Term::Absent(format!("`{name}` is set only inside an `if`\nset it once above the `if` too"));
            }
            (_, "attr") => return Term::Attributes,
            (_, "null") => return Term::Constant(Value::Null),
            (_, "vars") => return Term::Constant(device.vars.clone().into()),
            (_, "agent") => {
                let agent = [("id", Value::from(device.id.clone())), ("labels", device.labels.clone().into())];
                return Term::Constant(Map::from_iter(agent).into());
            }
            (_, "this") => Term::This,
            (_, field) => Term::Field(field.into()),
        };
        self.reads_content = true;
        self.names_content |= !matches!(term, Term::Local(_));
        term
    }
}

/// Unlike `(this | split)[2]`, such a path needs a parsed record.
fn starts_at_field(path: &Term) -> bool {
    match path {
        Term::Get(parent, _) => starts_at_field(parent),
        other => matches!(other, Term::Field(_)),
    }
}

fn comparison(operator: CompareOpKind) -> Comparison {
    match operator {
        CompareOpKind::Eq => Comparison::Equal,
        CompareOpKind::Ne => Comparison::Unequal,
        CompareOpKind::Lt => Comparison::Less,
        CompareOpKind::Lte => Comparison::AtMost,
        CompareOpKind::Gt => Comparison::Greater,
        CompareOpKind::Gte => Comparison::AtLeast,
        CompareOpKind::In => Comparison::In,
        CompareOpKind::NotIn => Comparison::NotIn,
    }
}
