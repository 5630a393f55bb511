//! Indexing and slicing.

use super::{allow_items, like, usable, wrong_type};
use crate::model::{Arena, Range, Value, budget};
use crate::render::jinja::Outcome;

/// `owner[key]`, or `None` if there is no such item.
pub fn item<'a>(owner: Value<'a>, key: Value<'a>) -> Outcome<Option<Value<'a>>> {
    match (owner, key) {
        (Value::Undefined(missing), _) => Err(missing.message()),
        (Value::Dict(dict), Value::Str(name)) => {
            budget::scan(name.len());
            Ok(dict.field(name))
        }
        (Value::Dict(dict), _) => Ok(usable(key)?.is_hashable().then(|| dict.get(key)).flatten()),
        _ => Ok(key.as_int().and_then(|index| {
            budget::scan(owner.as_str().map_or(0, str::len));
            let index = if index < 0 { index + owner.length()? as i64 } else { index };
            item_at(owner, index.try_into().ok()?)
        })),
    }
}

pub fn item_at(sequence: Value<'_>, index: usize) -> Option<Value<'_>> {
    match sequence {
        Value::List(list) => list.get(index),
        Value::Tuple(items) => items.get(index).copied(),
        Value::Bytes(bytes) => bytes.get(index).map(|&byte| Value::Int(byte.into())),
        Value::Range(range) if index < range.len() => {
            Some(Value::Int(range.start.wrapping_add((index as i64).wrapping_mul(range.step))))
        }
        Value::Str(text) | Value::Markup(text) => {
            text.char_indices().nth(index).map(|(at, c)| like(sequence, &text[at..at + c.len_utf8()]))
        }
        _ => None,
    }
}

/// `owner[start:stop:step]`, with `None` for a bound that is left out.
pub fn slice<'a>(arena: &'a Arena, owner: Value<'a>, bounds: [Value<'a>; 3]) -> Outcome<Value<'a>> {
    let not_a_sequence = || wrong_type("text or a list to slice", owner);
    let picked = positions(owner.length().ok_or_else(not_a_sequence)?, bounds)?;
    let indices = || picked.iter().map(|index| index as usize);
    Ok(match owner {
        Value::Str(text) | Value::Markup(text) if picked.step == 1 => {
            budget::scan(text.len());
            like(owner, char_range(text, picked.start as usize, picked.len()))
        }
        Value::Str(text) | Value::Markup(text) => {
            budget::spend(text.len() / 4);
            let chars: Vec<char> = text.chars().collect();
            like(owner, arena.text(&indices().map(|index| chars[index]).collect::<String>()))
        }
        Value::Bytes(bytes) => Value::Bytes(arena.slice(&indices().map(|index| bytes[index]).collect::<Vec<_>>())),
        Value::List(list) => arena.list(indices().map(|index| list.get(index))),
        Value::Tuple(items) => {
            allow_items(picked.len());
            arena.tuple(&indices().map(|index| items[index]).collect::<Vec<_>>())
        }
        Value::Range(range) => {
            let at = |index: i64| range.start.saturating_add(index.saturating_mul(range.step));
            let step = range.step.saturating_mul(picked.step);
            Value::Range(arena.alloc(Range { start: at(picked.start), stop: at(picked.stop), step }))
        }
        _ => return Err(not_a_sequence()),
    })
}

/// Up to `count` characters from character `start` on.
pub fn char_range(text: &str, start: usize, count: usize) -> &str {
    let offset = |text: &str, chars| text.char_indices().nth(chars).map_or(text.len(), |(at, _)| at);
    let rest = &text[offset(text, start)..];
    &rest[..offset(rest, count)]
}

pub fn bound(value: Value<'_>) -> Outcome<Option<i64>> {
    match value {
        Value::None => Ok(None),
        Value::Big(digits) => Ok(Some(if digits.starts_with('-') { -i64::MAX } else { i64::MAX })),
        _ => value.as_int().map(Some).ok_or_else(|| wrong_type("an integer or none as a bound", value)),
    }
}

pub fn positions(length: usize, [start, stop, step]: [Value<'_>; 3]) -> Outcome<Range> {
    let length = length as i64;
    let step = bound(step)?.unwrap_or(1);
    if step == 0 {
        return Err("the step of a slice must not be zero".into());
    }
    let (low, high) = if step > 0 { (0, length) } else { (-1, length - 1) };
    let clamp = |index: i64| (if index < 0 { index + length } else { index }).clamp(low, high);
    let (first, last) = if step > 0 { (low, high) } else { (high, low) };
    Ok(Range { start: bound(start)?.map_or(first, clamp), stop: bound(stop)?.map_or(last, clamp), step })
}
