//! Filters for numbers and dates.

use std::fmt::Write;

use chrono::{DateTime, Local};
use num_bigint::BigInt;
use num_integer::Integer;

use super::{Table, bare};
use crate::model::argument::given;
use crate::model::text::{MAX_INT_DIGITS, is_space, parse_float, parse_int};
use crate::model::{Arena, Value, budget};
use crate::render::jinja::python::{self, Operator, flag, float_of, int_of, integer, number, str_of, text, wrong_type};
use crate::render::jinja::run::Engine;
use crate::render::jinja::{Args, Outcome};

pub const JINJA: Table = &[
    ("abs", |engine, value, args| {
        let negative = value.as_float().is_some_and(f64::is_sign_negative);
        bare("abs", args, python::signed(engine.arena, negative, value)?)
    }),
    ("float", |_, value, args| {
        let [default] = args.bind("float", ["default"], 0)?;
        Ok(float_of(value)?.map(Value::Float).or(default).unwrap_or(Value::Float(0.0)))
    }),
    ("int", int),
    ("round", round),
    ("filesizeformat", filesizeformat),
];

pub const SALT: Table = &[
    ("to_num str_to_num", |engine, value, args| bare("to_num", args, to_num(engine.arena, value)?)),
    ("is_hex", |engine, value, args| {
        bare("is_hex", args, text(value).is_ok_and(|text| parse_int(engine.arena, text, 16).is_some()))
    }),
    ("to_bool", |_, value, args| bare("to_bool", args, to_bool(value))),
    ("avg", average),
    ("human_to_bytes", human_to_bytes),
    ("strftime date_format", strftime),
];

fn int<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let [default, base] = args.bind("int", ["default", "base"], 0)?;
    let exact = match (value.as_str(), base) {
        (Some(_), Some(base)) => {
            let digits = text(value)?;
            base.as_int().and_then(|base| parse_int(engine.arena, digits, base.try_into().ok()?))
        }
        _ => int_of(engine.arena, value)?,
    };
    let through_float = || int_of(engine.arena, Value::Float(float_of(value).ok()??)).ok()?;
    Ok(exact.or_else(through_float).or(default).unwrap_or(Value::Int(0)))
}

fn round<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let [precision, method] = args.bind("round", ["precision", "method"], 0)?;
    let arena = engine.arena;
    let precision = precision.unwrap_or(Value::Int(0));
    let whole = |value| int_of(arena, value)?.ok_or_else(|| "NaN cannot be rounded".to_owned());
    let direction = match (method.map_or(Ok("common"), text)?, value) {
        _ if !value.is_number() => return Err(wrong_type("a number", value)),
        ("common", Value::Float(number)) if precision.is_none() => {
            return whole(Value::Float(number.round_ties_even()));
        }
        ("common", Value::Float(number)) => return Ok(Value::Float(round_float(number, integer(precision)?))),
        ("common", _) => {
            let zeros = given(Some(precision)).map_or(Ok(0), integer)?.saturating_neg().max(0);
            return Ok(arena.integer(round_integer(value.as_big().unwrap_or_default(), zeros, false)));
        }
        ("ceil", _) => f64::ceil,
        ("floor", _) => f64::floor,
        _ => return Err("the method of round() must be 'common', 'ceil' or 'floor'".into()),
    };
    let scale = Operator::Power.apply(engine, Value::Int(10), precision)?;
    let scaled = match Operator::Multiply.apply(engine, value, scale)? {
        Value::Float(scaled) => whole(Value::Float(direction(scaled)))?,
        scaled => scaled,
    };
    Operator::Divide.apply(engine, scaled, scale)
}

fn round_float(number: f64, digits: i64) -> f64 {
    budget::spend(32);
    let text = match num_traits::FromPrimitive::from_f64(number.abs().trunc()) {
        Some(whole) if digits < 0 => round_integer(whole, digits.saturating_neg(), number.fract() != 0.0).to_string(),
        _ => format!("{number:.0$}", digits.clamp(0, 400) as usize),
    };
    text.parse::<f64>().unwrap_or(number).copysign(number)
}

/// To a multiple of ten to the `zeros`, ties to even. With `and_a_bit` there is no tie.
fn round_integer(number: BigInt, zeros: i64, and_a_bit: bool) -> BigInt {
    let zeros = zeros.min(MAX_INT_DIGITS as i64 + 1) as u32;
    budget::spend(zeros as usize + number.bits() as usize);
    let unit = BigInt::from(10).pow(zeros);
    let (units, rest) = number.div_mod_floor(&unit);
    let twice: BigInt = rest * 2;
    let up = twice > unit || twice == unit && (and_a_bit || units.is_odd());
    (units + u8::from(up)) * unit
}

fn filesizeformat<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let binary = flag(args.bind("filesizeformat", ["binary"], 0)?[0])?;
    let bytes = float_of(value)?.ok_or_else(|| wrong_type("a number", value))?;
    let (base, letters, unit) = if binary { (1024.0_f64, b"KMGTPEZY", "iB") } else { (1000.0, b"kMGTPEZY", "B") };
    let power = (2..=8).find(|&power| bytes < base.powi(power)).unwrap_or(9);
    Ok(engine.arena.str(match bytes {
        1.0 => "1 Byte".into(),
        _ if bytes < base => format!("{} Bytes", bytes.trunc() + 0.0),
        _ => format!("{:.1} {}{unit}", base * bytes / base.powi(power), char::from(letters[power as usize - 2])),
    }))
}

pub fn to_num<'a>(arena: &'a Arena, value: Value<'a>) -> Outcome<Value<'a>> {
    if !value.is_number() {
        python::binary(value)?;
    }
    Ok(int_of(arena, value)?.or(float_of(value)?.map(Value::Float)).unwrap_or(value))
}

fn to_bool(value: Value<'_>) -> bool {
    match value {
        Value::Str(text) | Value::Markup(text) => {
            ["yes", "1", "true"].iter().any(|word| word.eq_ignore_ascii_case(text))
        }
        Value::Bool(_) | Value::Int(_) | Value::Big(_) => value.as_float() > Some(0.0),
        _ => !super::data::is_hashable_type(value) && value.is_truthy(),
    }
}

fn average<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    args.exactly("avg", [])?;
    if super::data::is_hashable_type(value) {
        return float_of(value)?.map(Value::Float).ok_or_else(|| wrong_type("a list or a number", value));
    }
    let items = engine.collect(value)?;
    let total = items.iter().try_fold(Value::Int(0), |total, &item| Operator::Add.apply(engine, total, item))?;
    Operator::Divide.apply(engine, total, items.len().into())
}

/// Gives 0 for what it cannot read, as Salt does.
fn human_to_bytes<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let [default_unit, metric] = args.bind("human_to_bytes", ["default_unit", "handle_metric"], 0)?;
    let written = str_of(engine.arena, value)?.trim_matches(is_space);
    let (amount, unit) =
        written.split_at(written.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(written.len()));
    let unit = if unit.is_empty() { default_unit.map_or(Ok("b"), text)? } else { unit.trim_start_matches(is_space) };
    if unit.contains('\n') {
        return Err("human_to_bytes() takes a single line".into());
    }
    let unit = unit.to_lowercase();
    let (letter, suffix) = unit.split_at_checked(1).unwrap_or(("?", ""));
    let power =
        "bkmgtpezy".find(letter).filter(|&power| suffix.is_empty() || power > 0 && ["b", "ib"].contains(&suffix));
    let amount = parse_int(engine.arena, amount, 10).or_else(|| parse_float(amount).map(Value::Float));
    let (Some(amount), Some(power)) = (amount, power) else { return Ok(Value::Int(0)) };
    let base = if suffix == "b" && flag(metric)? { 1000 } else { 1024 };
    let scale = engine.arena.integer(BigInt::from(base).pow(power as u32));
    Ok(int_of(engine.arena, Operator::Multiply.apply(engine, amount, scale)?)?.into())
}

fn strftime<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let mut rest = args.bind("strftime", ["format"], 0)?[0].map_or(Ok("%Y-%m-%d"), text)?;
    let time: DateTime<Local> = if value.is_none() || value.as_str() == Some("now") {
        engine.host.now().into()
    } else {
        let seconds = value.as_str().map_or_else(|| number(value).map(Some), |text| Ok(parse_float(text)))?;
        let seconds = seconds.filter(|seconds| (-62_135_500_000.0..253_402_200_000.0).contains(seconds));
        let micros =
            |seconds: f64| seconds.trunc() as i64 * 1_000_000 + (seconds.fract() * 1e6).round_ties_even() as i64;
        seconds
            .map(micros)
            .and_then(DateTime::from_timestamp_micros)
            .ok_or("expected seconds since 1970, none or 'now'")?
            .into()
    };
    let mut out = String::new();
    while let Some((before, after)) = rest.split_once('%') {
        budget::spend(16);
        budget::allow_output(out.len());
        let directive = python::char_range(after, 0, 1 + usize::from(after.starts_with(['-', '_', '0', '^'])));
        out.push_str(before);
        rest = &after[directive.len()..];
        let pattern = match directive.trim_start_matches('^') {
            // Salt's time has no zone.
            "z" | "Z" => continue,
            "f" => "%6f".into(),
            "" => "%%".into(),
            known if known.ends_with(|c| "aAbBcCdDeFgGhHIjklmMnpPrRsStTuUVwWxXyY%".contains(c)) => format!("%{known}"),
            _ => return Err(format!("strftime() does not support '%{}'", directive.escape_debug())),
        };
        let mut part = String::new();
        write!(part, "{}", time.format(&pattern)).map_err(|_| format!("strftime() does not support '{pattern}'"))?;
        out.push_str(&if directive.starts_with('^') { part.to_uppercase() } else { part });
    }
    Ok(engine.arena.str(out + rest))
}
