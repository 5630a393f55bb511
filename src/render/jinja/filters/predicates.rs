//! The tests that follow `is`.

use super::{Table, bare, lookup, patterns};
use crate::model::Value;
use crate::render::jinja::compile::ast::Comparison;
use crate::render::jinja::python::{Operator, hashable, str_of, strings};
use crate::render::jinja::run::{Engine, RuntimeObject};
use crate::render::jinja::{Args, Outcome};

pub const JINJA: Table = &[
    ("defined", |_, value, args| bare("defined", args, !value.is_undefined())),
    ("undefined", |_, value, args| bare("undefined", args, value.is_undefined())),
    ("none", |_, value, args| bare("none", args, value.is_none())),
    ("boolean", |_, value, args| bare("boolean", args, matches!(value, Value::Bool(_)))),
    ("true", |_, value, args| bare("true", args, matches!(value, Value::Bool(true)))),
    ("false", |_, value, args| bare("false", args, matches!(value, Value::Bool(false)))),
    ("integer", |_, value, args| bare("integer", args, matches!(value, Value::Int(_) | Value::Big(_)))),
    ("float", |_, value, args| bare("float", args, matches!(value, Value::Float(_)))),
    ("number", |_, value, args| bare("number", args, value.is_number())),
    ("string", |_, value, args| bare("string", args, value.as_str().is_some())),
    ("mapping", |_, value, args| bare("mapping", args, value.as_dict().is_some())),
    ("sequence", |_, value, args| bare("sequence", args, is_sequence(value))),
    ("iterable", |engine, value, args| bare("iterable", args, engine.is_iterable(value)?)),
    ("escaped", |_, value, args| bare("escaped", args, matches!(value, Value::Markup(_)))),
    ("callable", |engine, value, args| {
        bare(
            "callable",
            args,
            value.is_undefined() || engine.runtime_object(value).is_some_and(RuntimeObject::is_callable),
        )
    }),
    ("lower", |engine, value, args| bare("lower", args, strings::is_of_kind(str_of(engine.arena, value)?, "islower"))),
    ("upper", |engine, value, args| bare("upper", args, strings::is_of_kind(str_of(engine.arena, value)?, "isupper"))),
    ("odd", |engine, value, args| bare("odd", args, leaves(engine, value, Value::Int(2), 1)?)),
    ("even", |engine, value, args| bare("even", args, leaves(engine, value, Value::Int(2), 0)?)),
    ("divisibleby", |engine, value, args| {
        Ok(leaves(engine, value, args.exactly("divisibleby", ["num"])?[0], 0)?.into())
    }),
    ("filter", |engine, value, args| bare("filter", args, exists(engine, value, false)?)),
    ("test", |engine, value, args| bare("test", args, exists(engine, value, true)?)),
    ("sameas", |_, value, args| Ok(value.is_same(args.exactly("sameas", ["other"])?[0]).into())),
    ("in", |engine, value, args| Ok(engine.contains(args.exactly("in", ["seq"])?[0], value)?.into())),
    ("== eq equalto", |engine, value, args| compare(engine, Comparison::Equal, value, args)),
    ("!= ne", |engine, value, args| compare(engine, Comparison::NotEqual, value, args)),
    ("< lt lessthan", |engine, value, args| compare(engine, Comparison::Less, value, args)),
    ("<= le", |engine, value, args| compare(engine, Comparison::LessOrEqual, value, args)),
    ("> gt greaterthan", |engine, value, args| compare(engine, Comparison::Greater, value, args)),
    (">= ge", |engine, value, args| compare(engine, Comparison::GreaterOrEqual, value, args)),
];

pub const SALT: Table =
    &[("list", |_, value, args| bare("list", args, matches!(value, Value::List(_)))), ("match", patterns::is_match)];

/// Whether it has a length and items.
fn is_sequence(value: Value<'_>) -> bool {
    match value {
        Value::Undefined(missing) => !missing.strict,
        Value::Set(_) | Value::View(_) => false,
        _ => value.as_str().is_some() || value.length().is_some(),
    }
}

fn leaves<'a>(engine: &Engine<'a, '_>, value: Value<'a>, divisor: Value<'a>, remainder: i64) -> Outcome<bool> {
    Ok(Operator::Remainder.apply(engine, value, divisor)? == Value::Int(remainder))
}

fn exists(engine: &Engine<'_, '_>, name: Value<'_>, is_test: bool) -> Outcome<bool> {
    Ok(hashable(name)?.as_str().is_some_and(|name| lookup(name, is_test, engine.options.salt_extensions).is_some()))
}

fn compare<'a>(engine: &Engine<'a, '_>, how: Comparison, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    Ok(engine.compare(how, value, args.exactly("the comparison", ["other"])?[0])?.into())
}
