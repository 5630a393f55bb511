//! Arithmetic, and what its operators mean for text, lists and sets.

use num_bigint::{BigInt, Sign};
use num_integer::Integer;
use num_traits::{Signed, ToPrimitive, Zero};

use super::{allow_items, count, escape, like, number, percent, repeat, set_operation, wrong_type};
use crate::model::text::MAX_INT_DIGITS;
use crate::model::{Arena, Value, ViewKind, budget};
use crate::render::jinja::Outcome;
use crate::render::jinja::run::Engine;

/// The most bits that always fit in [`MAX_INT_DIGITS`] digits.
const MAX_INT_BITS: u64 = MAX_INT_DIGITS as u64 * 3322 / 1000;
const BY_ZERO: &str = "division by zero";

/// An arithmetic operator with two operands.
#[derive(Clone, Copy, PartialEq)]
pub enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
    FloorDivide,
    Remainder,
    Power,
}

use Operator::*;

const SYMBOLS: [(Operator, &str); 7] =
    [(Add, "+"), (Subtract, "-"), (Multiply, "*"), (Divide, "/"), (FloorDivide, "//"), (Remainder, "%"), (Power, "**")];

impl Operator {
    pub fn written(symbol: &str) -> Option<Self> {
        SYMBOLS.iter().find(|(_, other)| *other == symbol).map(|(operator, _)| *operator)
    }

    pub fn apply<'a>(self, engine: &Engine<'a, '_>, left: Value<'a>, right: Value<'a>) -> Outcome<Value<'a>> {
        let arena = engine.arena;
        if let (Some(a), Some(b)) = (left.as_int(), right.as_int())
            && let Some(result) = self.on_small(a, b)
        {
            return Ok(Value::Int(result));
        }
        if left.is_number() && right.is_number() {
            return match (left.as_big(), right.as_big()) {
                (Some(a), Some(b)) if self != Power || !b.is_negative() => self.on_integers(arena, a, b),
                _ => self.on_floats(number(left)?, number(right)?).map(Value::Float),
            };
        }
        let is_set_like = |value| matches!(value, Value::View(view) if view.kind != ViewKind::Values);
        Ok(match (self, left, right) {
            (Remainder, Value::Str(_) | Value::Markup(_), _) => percent(arena, left, right)?,
            (_, Value::Undefined(missing), _) | (_, _, Value::Undefined(missing)) => return Err(missing.message()),
            (Add, Value::Str(a), Value::Str(b)) => arena.str([a, b].concat()),
            (Add, Value::Str(_) | Value::Markup(_), Value::Str(_) | Value::Markup(_)) => {
                Value::Markup(arena.text(&[escape(arena, left)?, escape(arena, right)?].concat()))
            }
            (Add, Value::Bytes(a), Value::Bytes(b)) => Value::Bytes(arena.slice(&[a, b].concat())),
            (Add, Value::List(a), Value::List(b)) => arena.list([a.to_vec(), b.to_vec()].concat()),
            (Add, Value::Tuple(a), Value::Tuple(b)) => arena.tuple(&[a, b].concat()),
            (Subtract, Value::Set(_), Value::Set(_)) => set_operation(engine, "difference", left, right)?,
            (Subtract, ..) if is_set_like(left) || is_set_like(right) => {
                set_operation(engine, "difference", left, right)?
            }
            (Multiply, ..) if right.is_integer() => repeated(arena, left, count(right)?)?,
            (Multiply, ..) if left.is_integer() => repeated(arena, right, count(left)?)?,
            _ => {
                let symbol = SYMBOLS[self as usize].1;
                let left = left.type_name();
                let right = right.type_name();
                let advice = if self == Add && [left, right].contains(&"str") { "; '~' joins as text" } else { "" };
                return Err(format!("'{symbol}' does not work between '{left}' and '{right}'{advice}"));
            }
        })
    }

    fn on_small(self, a: i64, b: i64) -> Option<i64> {
        match self {
            Add => a.checked_add(b),
            Subtract => a.checked_sub(b),
            Multiply => a.checked_mul(b),
            FloorDivide if b > 0 => Some(a.div_euclid(b)),
            Remainder if b > 0 => Some(a.rem_euclid(b)),
            Power => a.checked_pow(b.try_into().ok()?),
            _ => None,
        }
    }

    fn on_integers<'a>(self, arena: &'a Arena, a: BigInt, b: BigInt) -> Outcome<Value<'a>> {
        let too_large = || format!("the integer would be longer than the limit of {MAX_INT_DIGITS} digits");
        let words = (a.bits() + b.bits()) as usize / 64;
        budget::spend(4 + words * words / 8);
        let result = match self {
            Divide | FloorDivide | Remainder if b.is_zero() => return Err(BY_ZERO.into()),
            Divide => return quotient(&a, &b).map(Value::Float),
            Add => a + b,
            Subtract => a - b,
            Multiply => a * b,
            FloorDivide => a.div_floor(&b),
            Remainder => a.mod_floor(&b),
            Power if a.bits() <= 1 => a.pow(if b.is_zero() { 0 } else { 1 + u32::from(b.is_even()) }),
            Power => {
                let fits = |exponent: &u32| (a.bits() - 1) * u64::from(*exponent) <= MAX_INT_BITS;
                a.pow(b.to_u32().filter(fits).ok_or_else(too_large)?)
            }
        };
        budget::spend((result.bits() / 64).pow(2) as usize / 8);
        if result.bits() > MAX_INT_BITS { Err(too_large()) } else { Ok(arena.integer(result)) }
    }

    fn on_floats(self, a: f64, b: f64) -> Outcome<f64> {
        // Python's remainder has the sign of the divisor.
        let wraps = a % b != 0.0 && (a % b < 0.0) != (b < 0.0);
        Ok(match self {
            Divide | FloorDivide | Remainder if b == 0.0 => return Err(BY_ZERO.into()),
            Add => a + b,
            Subtract => a - b,
            Multiply => a * b,
            Divide => a / b,
            Remainder if wraps => a % b + b,
            Remainder => (a % b).copysign(b),
            FloorDivide => match (a - a % b) / b - f64::from(u8::from(wraps)) {
                0.0 => 0.0_f64.copysign(a / b),
                near if near - near.floor() > 0.5 => near.floor() + 1.0,
                near => near.floor(),
            },
            Power if a == 0.0 && b < 0.0 => return Err(BY_ZERO.into()),
            Power => match a.powf(b) {
                result if !result.is_finite() && a.is_finite() && b.is_finite() => {
                    return Err("the power is too large, or is not a real number".into());
                }
                result => result,
            },
        })
    }
}

/// Rounded once, as Python does, however long the integers are.
fn quotient(a: &BigInt, b: &BigInt) -> Outcome<f64> {
    let shift = 66 + b.bits() as i32 - a.bits() as i32;
    let (whole, rest) = (a.magnitude() << shift.max(0)).div_rem(&(b.magnitude() << (-shift).max(0)));
    let odd_if_inexact = whole.to_u128().unwrap_or(0) | u128::from(!rest.is_zero());
    let size = odd_if_inexact as f64 * 2.0_f64.powi(-shift / 2) * 2.0_f64.powi(-shift - -shift / 2);
    let sign = if (a.sign() == Sign::Minus) == (b.sign() == Sign::Minus) { 1.0 } else { -1.0 };
    if size.is_finite() { Ok(sign * size) } else { Err("the quotient is too large for a float".into()) }
}

fn repeated<'a>(arena: &'a Arena, value: Value<'a>, times: usize) -> Outcome<Value<'a>> {
    let copies = |items: &[Value<'a>]| {
        allow_items(items.len().saturating_mul(times));
        items.repeat(times)
    };
    Ok(match value {
        Value::Str(text) | Value::Markup(text) => like(value, arena.text(&repeat(text, times))),
        Value::Bytes(bytes) => {
            budget::allow_output(bytes.len().saturating_mul(times));
            Value::Bytes(arena.slice(&bytes.repeat(times)))
        }
        Value::List(list) => arena.list(copies(&list.to_vec())),
        Value::Tuple(items) => arena.tuple(&copies(items)),
        _ => return Err(wrong_type("a number, text or list to multiply", value)),
    })
}

/// Unary `-` and `+`.
pub fn signed<'a>(arena: &'a Arena, negative: bool, value: Value<'a>) -> Outcome<Value<'a>> {
    Ok(match (value, value.as_int().filter(|&number| number != i64::MIN)) {
        (_, Some(number)) => Value::Int(if negative { -number } else { number }),
        (Value::Float(number), _) => Value::Float(if negative { -number } else { number }),
        _ => {
            let number = value.as_big().ok_or_else(|| wrong_type("a number after the sign", value))?;
            budget::spend(number.bits() as usize / 4);
            arena.integer(if negative { -number } else { number })
        }
    })
}
