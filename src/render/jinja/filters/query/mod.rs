//! `json_query`: JMESPath over template values, which keeps the order and the types of their keys.

mod parse;

use std::cmp::Ordering;

use parse::{Node, Selection};

use super::{Table, numbers, sequences};
use crate::model::text::shorten;
use crate::model::{Value, budget, json};
use crate::render::jinja::Outcome;
use crate::render::jinja::compile::ast::Comparison;
use crate::render::jinja::python::{self, Operator, text};
use crate::render::jinja::run::Engine;

pub const SALT: Table = &[("json_query", |engine, value, args| {
    let query = parse::parse(engine.arena, text(args.exactly("json_query", ["expr"])?[0])?)?;
    Query(engine).eval(query, python::usable(value)?)
})];

struct Query<'q, 'a, 'e>(&'q Engine<'a, 'e>);

impl<'a> Query<'_, 'a, '_> {
    fn eval(&self, node: Node<'a>, current: Value<'a>) -> Outcome<Value<'a>> {
        let _level = budget::descend();
        let arena = self.0.arena;
        Ok(match node {
            Node::Current => current,
            Node::Literal(value) => value,
            Node::Field(name) => current.field(name).into(),
            Node::Index(index) if matches!(current, Value::List(_)) => python::item(current, index)?.into(),
            Node::Index(_) => Value::None,
            Node::Then(&[first, second]) => self.eval(second, self.eval(first, current)?)?,
            Node::Project(selection, &[source, each]) => match self.select(selection, self.eval(source, current)?)? {
                Some(items) => arena.list(self.map(each, &items)?.into_iter().filter(|item| !item.is_none())),
                None => Value::None,
            },
            Node::Binary(operator @ ("||" | "&&"), &[left, right]) => match self.eval(left, current)? {
                left if is_true(left) == (operator == "||") => left,
                _ => self.eval(right, current)?,
            },
            Node::Binary(operator, &[left, right]) => {
                self.compare(operator, self.eval(left, current)?, self.eval(right, current)?)?
            }
            Node::Not(operand) => (!is_true(self.eval(*operand, current)?)).into(),
            Node::List(_) | Node::Mapping(_) if current.is_none() => Value::None,
            Node::List(items) => arena.list(self.eval_all(items, current)?),
            Node::Mapping(entries) => {
                let entries = entries.iter().map(|&(name, value)| Ok((name, self.eval(value, current)?)));
                arena.dict(entries.collect::<Outcome<Vec<_>>>()?).into()
            }
            Node::Call(name, arguments) => {
                let result = match *arguments {
                    [list, Node::Reference(key)] | [Node::Reference(key), list] => {
                        self.call_with_key(name, self.eval(list, current)?, *key)?
                    }
                    _ => self.call(name, &self.eval_all(arguments, current)?)?,
                };
                result.ok_or_else(|| format!("JMESPath has no function {}() for such arguments", shorten(name)))?
            }
            Node::Reference(_) => return Err("the query has an '&' where no function takes one".into()),
        })
    }

    fn eval_all(&self, nodes: &[Node<'a>], current: Value<'a>) -> Outcome<Vec<Value<'a>>> {
        nodes.iter().map(|&node| self.eval(node, current)).collect()
    }

    fn map(&self, node: Node<'a>, items: &[Value<'a>]) -> Outcome<Vec<Value<'a>>> {
        items.iter().map(|&item| self.eval(node, item)).collect()
    }

    fn select(&self, selection: &Selection<'a>, source: Value<'a>) -> Outcome<Option<Vec<Value<'a>>>> {
        Ok(match (selection, source) {
            (Selection::Values, _) => source.as_dict().map(|dict| dict.values().collect()),
            (Selection::Items, Value::List(list)) => Some(list.to_vec()),
            (Selection::Slice(bounds), Value::List(_)) => python::slice(self.0.arena, source, *bounds)?.as_items(),
            (Selection::Flattened, Value::List(list)) => {
                let parts = list
                    .iter()
                    .flat_map(|item| if let Value::List(inner) = item { inner.to_vec() } else { vec![item] });
                self.0.arena.list(parts).as_items()
            }
            (Selection::Where(condition), Value::List(list)) => {
                let verdicts = self.map(*condition, &list.to_vec())?;
                Some(list.iter().zip(verdicts).filter(|(_, verdict)| is_true(*verdict)).map(|(item, _)| item).collect())
            }
            _ => None,
        })
    }

    fn compare(&self, operator: &str, left: Value<'a>, right: Value<'a>) -> Outcome<Value<'a>> {
        let comparison = match operator {
            "==" | "!=" => return Ok(((kind(left) == kind(right) && left == right) == (operator == "==")).into()),
            _ if ![left, right].iter().all(|&side| matches!(kind(side), "number" | "string")) => {
                return Ok(Value::None);
            }
            "<" => Comparison::Less,
            "<=" => Comparison::LessOrEqual,
            ">" => Comparison::Greater,
            _ => Comparison::GreaterOrEqual,
        };
        self.0.compare(comparison, left, right).map(Value::Bool)
    }

    /// `None` if the name or the types are wrong.
    fn call(&self, name: &str, values: &[Value<'a>]) -> Outcome<Option<Value<'a>>> {
        let engine = self.0;
        let arena = self.0.arena;
        let kinds: Vec<_> = values.iter().map(|&value| kind(value)).collect();
        let first = values[0];
        let last = values[values.len() - 1];
        let items = last.as_items().unwrap_or_default();
        let all = |wanted: &str| items.iter().all(|&item| kind(item) == wanted);
        let sum = || items.iter().try_fold(Value::Int(0), |total, &item| Operator::Add.apply(engine, total, item));
        Ok(Some(match (name, &kinds[..], first) {
            ("not_null", ..) => values.iter().copied().find(|value| !value.is_none()).into(),
            ("merge", ..) if kinds.iter().all(|&kind| kind == "object") => {
                arena.dict(values.iter().filter_map(|value| value.as_dict()).flat_map(|dict| dict.iter())).into()
            }
            ("type", &[kind], _) => kind.into(),
            ("to_array", ["array"], _) | ("to_string", ["string"], _) | ("to_number", ["number"], _) => first,
            ("to_array", [_], _) => arena.list([first]),
            ("to_string", [_], _) => arena.str(json::dump(
                first,
                json::Style { ascii: true, separators: Some((",", ":")), ..Default::default() },
            )?),
            ("to_number", ["string"], _) => {
                Some(numbers::to_num(arena, first)?).filter(|found| found.is_number()).into()
            }
            ("to_number", [_], _) => Value::None,
            ("abs", ["number"], _) => python::signed(arena, first.as_float() < Some(0.0), first)?,
            ("ceil", [_], Value::Float(number)) => python::int_of(arena, Value::Float(number.ceil()))?.into(),
            ("floor", [_], Value::Float(number)) => python::int_of(arena, Value::Float(number.floor()))?.into(),
            ("ceil" | "floor", ["number"], _) => first,
            ("length", ["string" | "array" | "object"], _) => first.length().into(),
            ("keys", [_], Value::Dict(dict)) => arena.list(dict.keys()),
            ("values", [_], Value::Dict(dict)) => arena.list(dict.values()),
            ("reverse", ["string" | "array"], _) => {
                python::slice(arena, first, [Value::None, Value::None, Value::Int(-1)])?
            }
            ("contains", ["string" | "array", _], _) => engine.contains(first, last)?.into(),
            ("starts_with", ["string", "string"], _) => text(first)?.starts_with(text(last)?).into(),
            ("ends_with", ["string", "string"], _) => text(first)?.ends_with(text(last)?).into(),
            ("join", ["string", "array"], _) if all("string") => engine.join_values(first, &items)?,
            ("sum", ["array"], _) if all("number") => sum()?,
            ("avg", ["array"], _) if items.is_empty() => Value::None,
            ("avg", ["array"], _) if all("number") => Operator::Divide.apply(engine, sum()?, items.len().into())?,
            ("sort" | "min" | "max", [_], _) => return self.call_with_key(&format!("{name}_by"), first, Node::Current),
            _ => return Ok(None),
        }))
    }

    fn call_with_key(&self, name: &str, list: Value<'a>, key: Node<'a>) -> Outcome<Option<Value<'a>>> {
        let Value::List(list) = list else { return Ok(None) };
        let ordered_key = |item| match self.eval(key, item)? {
            key if matches!(kind(key), "number" | "string") => Ok(key),
            other => Err(python::wrong_type("numbers or text to order by", other)),
        };
        Ok(Some(match name {
            "map" => self.0.arena.list(self.map(key, &list.to_vec())?),
            "sort_by" => {
                self.0.arena.list(sequences::sorted(list.to_vec(), false, ordered_key)?.into_iter().map(|pair| pair.1))
            }
            "min_by" => sequences::best(list.to_vec(), Ordering::Less, ordered_key)?.into(),
            "max_by" => sequences::best(list.to_vec(), Ordering::Greater, ordered_key)?.into(),
            _ => return Ok(None),
        }))
    }
}

/// Unlike Python, JMESPath takes zero for true.
fn is_true(value: Value<'_>) -> bool {
    value.is_truthy() || kind(value) == "number"
}

fn kind(value: Value<'_>) -> &'static str {
    match value {
        Value::None => "null",
        Value::Bool(_) => "boolean",
        Value::Int(_) | Value::Big(_) | Value::Float(_) => "number",
        Value::Str(_) | Value::Markup(_) => "string",
        Value::List(_) => "array",
        Value::Dict(_) => "object",
        other => other.type_name(),
    }
}
