//! Evaluates expressions.

use super::{Engine, Frame};
use crate::model::text::shorten;
use crate::model::{Missing, Value, budget};
use crate::render::jinja::compile::ast::{Arguments, Comparison, Expr, Kind, Literal, Passing, Step};
use crate::render::jinja::python::{self, truth, wrong_type};
use crate::render::jinja::{Args, Outcome, filters};

impl<'a> Engine<'a, '_> {
    #[inline]
    pub(super) fn eval(&self, expr: &'a Expr, frame: &'a Frame<'a>) -> Outcome<Value<'a>> {
        self.line.set(expr.line);
        match &expr.kind {
            Kind::Literal(Literal::Str(text)) => Ok(Value::Str(text)),
            Kind::Variable(variable) => Ok(self.read(variable, frame)),
            _ => self.eval_compound(expr, frame),
        }
    }

    fn eval_compound(&self, expr: &'a Expr, frame: &'a Frame<'a>) -> Outcome<Value<'a>> {
        let _level = budget::descend();
        let eval = |operand| {
            let value = self.eval(operand, frame)?;
            self.line.set(expr.line);
            Ok::<_, String>(value)
        };
        let eval_all = |items: &'a [Expr]| {
            budget::spend(items.len());
            items.iter().map(eval).collect::<Outcome<Vec<_>>>()
        };
        let value = match &expr.kind {
            Kind::Literal(literal) => constant(literal),
            Kind::Variable(variable) => self.read(variable, frame),
            Kind::List(items) => self.arena.list(eval_all(items)?),
            Kind::Tuple(items) => self.arena.tuple(&eval_all(items)?),
            Kind::Dict(entries) => {
                let dict = self.arena.empty_dict();
                dict.reserve(entries.len());
                for (key, value) in entries {
                    dict.insert(python::hashable(eval(key)?)?, eval(value)?);
                }
                Value::Dict(dict)
            }
            Kind::Attribute(owner, name) => self.attribute(eval(owner)?, name)?,
            Kind::Item(pair) => self.item(eval(&pair[0])?, eval(&pair[1])?)?,
            Kind::Slice(owner, bounds) => {
                let bound = |index: usize| bounds[index].as_ref().map_or(Ok(Value::None), eval);
                python::slice(self.arena, eval(owner)?, [bound(0)?, bound(1)?, bound(2)?])?
            }
            Kind::Call(callee, arguments) => self.eval_call(expr.line, callee, arguments, frame)?,
            Kind::Apply(input, step) => self.apply(step, eval(input)?, frame)?,
            Kind::Not(operand) => (!truth(eval(operand)?)?).into(),
            Kind::Sign { negative, operand } => python::signed(self.arena, *negative, eval(operand)?)?,
            Kind::Arithmetic(operator, pair) => operator.apply(self, eval(&pair[0])?, eval(&pair[1])?)?,
            Kind::And(pair) | Kind::Or(pair) => {
                let left = eval(&pair[0])?;
                if truth(left)? == matches!(expr.kind, Kind::Or(_)) { left } else { eval(&pair[1])? }
            }
            Kind::Concat(parts) => self.join_values(Value::Str(""), &eval_all(parts)?)?,
            Kind::Compare(first, rest) => {
                let mut left = eval(first)?;
                for (comparison, right) in rest {
                    let right = eval(right)?;
                    if !self.compare(*comparison, left, right)? {
                        return Ok(false.into());
                    }
                    left = right;
                }
                true.into()
            }
            Kind::Conditional { then, condition, otherwise } => match (truth(eval(condition)?)?, otherwise) {
                (true, _) => eval(then)?,
                (false, Some(otherwise)) => eval(otherwise)?,
                (false, None) => {
                    let hint = Some("an inline 'if' was false and has no 'else'");
                    Value::Undefined(self.arena.alloc(Missing {
                        owner: None,
                        name: Value::None,
                        hint,
                        strict: false,
                        is_fault: false,
                    }))
                }
            },
        };
        match value {
            Value::Undefined(missing) if missing.is_fault => Err(missing.message()),
            _ => Ok(value),
        }
    }

    fn eval_call(
        &self,
        line: u32,
        callee: &'a Expr,
        arguments: &'a Arguments,
        frame: &'a Frame<'a>,
    ) -> Outcome<Value<'a>> {
        let args = || self.arguments(arguments, frame).inspect(|_| self.line.set(line));
        let Kind::Attribute(owner, name) = &callee.kind else {
            return self.call(self.eval(callee, frame)?, args()?, frame);
        };
        let owner = self.eval(owner, frame)?;
        self.line.set(callee.line);
        match self.has_method(owner, name) {
            true => self.call_method(owner, name, &args()?),
            false => self.call(self.attribute(owner, name)?, args()?, frame),
        }
    }

    pub(super) fn apply(&self, step: &'a Step, value: Value<'a>, frame: &'a Frame<'a>) -> Outcome<Value<'a>> {
        let args = self.arguments(&step.arguments, frame)?;
        self.line.set(step.line);
        self.filter.set(&step.name);
        let find = || filters::find(&step.name, step.is_test, self.options.salt_extensions);
        step.function.map_or_else(find, Ok)?(self, value, &args).map_err(|cause| python::naming(&step.name, cause))
    }

    pub(super) fn arguments(&self, arguments: &'a Arguments, frame: &'a Frame<'a>) -> Outcome<Args<'a>> {
        let mut args = Args::default();
        budget::spend(arguments.len());
        for (passing, expr) in arguments {
            let value = self.eval(expr, frame)?;
            match passing {
                Passing::Positional => args.positional.push(value),
                Passing::Named(name) => args.named.push((name, value)),
                Passing::Spread => args.positional.extend(self.collect(value)?),
                Passing::SpreadNamed => {
                    let entries = value.as_dict().ok_or_else(|| wrong_type("a mapping after '**'", value))?;
                    if let Some((name, _)) = args.named.iter().find(|(name, _)| entries.field(name).is_some()) {
                        return Err(format!("the argument '{}' is given twice", shorten(name)));
                    }
                    budget::spend(entries.len());
                    for (name, value) in entries.iter() {
                        args.named.push((python::text(name)?, value));
                    }
                }
            }
        }
        Ok(args)
    }

    pub fn compare(&self, comparison: Comparison, left: Value<'a>, right: Value<'a>) -> Outcome<bool> {
        use std::cmp::Ordering;
        let order = |holds: fn(Ordering) -> bool| Ok(left.compare(right)?.is_some_and(holds));
        match comparison {
            Comparison::Equal => Ok(left == right),
            Comparison::NotEqual => Ok(left != right),
            Comparison::Less => order(Ordering::is_lt),
            Comparison::LessOrEqual => order(Ordering::is_le),
            Comparison::Greater => order(Ordering::is_gt),
            Comparison::GreaterOrEqual => order(Ordering::is_ge),
            Comparison::In => self.contains(right, left),
            Comparison::NotIn => Ok(!self.contains(right, left)?),
        }
    }

    /// What `~` and the `join` filter give.
    pub fn join_values(&self, separator: Value<'a>, parts: &[Value<'a>]) -> Outcome<Value<'a>> {
        let is_markup = |part: &Value<'a>| matches!(part, Value::Markup(_));
        let escapes = self.autoescape.get() && (is_markup(&separator) || parts.iter().any(is_markup));
        let convert = if escapes { python::escape } else { python::str_of };
        let texts = parts.iter().map(|&part| convert(self.arena, part));
        let joined = python::join(self.arena, convert(self.arena, separator)?, texts)?;
        Ok(if escapes { Value::Markup(joined) } else { Value::Str(joined) })
    }
}

fn constant(literal: &Literal) -> Value<'_> {
    match literal {
        Literal::None => Value::None,
        Literal::Bool(flag) => Value::Bool(*flag),
        Literal::Int(number) => Value::Int(*number),
        Literal::Big(digits) => Value::Big(digits),
        Literal::Float(number) => Value::Float(*number),
        Literal::Str(text) => Value::Str(text),
    }
}
