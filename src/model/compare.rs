//! Python's equality, ordering and hashing.

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};

use num_bigint::BigInt;
use num_traits::FromPrimitive;

use super::budget::{self, Abort};
use super::{Dict, Flavor, Value, ViewKind};

impl PartialEq for Value<'_> {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        match (*self, *other) {
            (Value::Str(a), Value::Str(b)) if a.len() < 256 => a == b,
            (Value::Int(a), Value::Int(b)) => a == b,
            (a, b) => equal(a, b),
        }
    }
}

fn equal<'a>(a: Value<'a>, b: Value<'a>) -> bool {
    let _level = budget::descend();
    match (a, b) {
        (Value::Undefined(missing), _) | (_, Value::Undefined(missing)) if missing.strict => {
            budget::abort(Abort::Unusable(missing.message()))
        }
        (Value::None, Value::None) | (Value::Undefined(_), Value::Undefined(_)) => true,
        (Value::Str(a) | Value::Markup(a), Value::Str(b) | Value::Markup(b)) => {
            budget::scan(a.len().min(b.len()));
            a == b
        }
        (Value::Bytes(a), Value::Bytes(b)) => {
            budget::scan(a.len().min(b.len()));
            a == b
        }
        (Value::List(a), Value::List(b)) => std::ptr::eq(a, b) || a.len() == b.len() && a.iter().eq(b.iter()),
        (Value::Tuple(a), Value::Tuple(b)) => a == b,
        (Value::Dict(a), Value::Dict(b)) if [a, b].iter().all(|dict| dict.flavor.get() != Flavor::Plain) => {
            a.iter().eq(b.iter())
        }
        (Value::Dict(a), Value::Dict(b)) | (Value::Set(a), Value::Set(b)) => same_entries(a, b),
        (Value::Range(a), Value::Range(b)) => a.iter().eq(b.iter()),
        (Value::View(a), Value::View(b)) => match (a.kind, b.kind) {
            (ViewKind::Keys, ViewKind::Keys) => a.dict.len() == b.dict.len() && is_subset(a.dict, b.dict),
            (ViewKind::Items, ViewKind::Items) => same_entries(a.dict, b.dict),
            _ => std::ptr::eq(a, b),
        },
        (Value::View(view), Value::Set(set)) | (Value::Set(set), Value::View(view)) => {
            view.kind == ViewKind::Keys && view.dict.len() == set.len() && is_subset(view.dict, set)
        }
        (Value::Object(a), Value::Object(b)) => std::ptr::eq(a, b),
        _ => a.is_number() && b.is_number() && compare_numbers(a, b) == Some(Ordering::Equal),
    }
}

fn same_entries<'a>(a: &Dict<'a>, b: &Dict<'a>) -> bool {
    std::ptr::eq(a, b) || a.len() == b.len() && a.iter().all(|(key, value)| b.get(key) == Some(value))
}

fn is_subset<'a>(a: &Dict<'a>, b: &Dict<'a>) -> bool {
    a.keys().all(|key| b.contains(key))
}

fn compare_numbers<'a>(a: Value<'a>, b: Value<'a>) -> Option<Ordering> {
    match (a, b) {
        (Value::Float(a), Value::Float(b)) => a.partial_cmp(&b),
        (Value::Float(_), _) => compare_numbers(b, a).map(Ordering::reverse),
        (_, Value::Float(b)) => match BigInt::from_f64(b.floor()) {
            Some(floor) => Some(a.as_big()?.cmp(&floor).then(0.0_f64.partial_cmp(&(b - b.floor()))?)),
            None => 0.0_f64.partial_cmp(&b),
        },
        _ => match (a.as_int(), b.as_int()) {
            (Some(a), Some(b)) => Some(a.cmp(&b)),
            _ => Some(a.as_big()?.cmp(&b.as_big()?)),
        },
    }
}

impl<'a> Value<'a> {
    /// `Ok(None)` for values with no order between them, such as NaN; `Err` where Python refuses.
    pub fn compare(self, other: Value<'a>) -> Result<Option<Ordering>, String> {
        let _level = budget::descend();
        budget::scan(self.as_bytes().map_or(0, <[u8]>::len));
        match (self, other) {
            (Value::Undefined(missing), _) | (_, Value::Undefined(missing)) => Err(missing.message()),
            (Value::Str(a) | Value::Markup(a), Value::Str(b) | Value::Markup(b)) => Ok(Some(a.cmp(b))),
            (Value::Bytes(a), Value::Bytes(b)) => Ok(Some(a.cmp(b))),
            (Value::List(a), Value::List(b)) => compare_items(&a.to_vec(), &b.to_vec()),
            (Value::Tuple(a), Value::Tuple(b)) => compare_items(a, b),
            (Value::Set(a), Value::Set(b)) => Ok((is_subset(a, b) || is_subset(b, a)).then(|| a.len().cmp(&b.len()))),
            (a, b) if a.is_number() && b.is_number() => Ok(compare_numbers(a, b)),
            (a, b) => Err(format!("cannot compare '{}' with '{}'", a.type_name(), b.type_name())),
        }
    }

    /// Whether Python would take it as a dict key.
    pub fn is_hashable(self) -> bool {
        let _level = budget::descend();
        budget::scan(self.as_bytes().map_or(0, <[u8]>::len));
        match self {
            Value::List(_) | Value::Dict(_) | Value::Set(_) | Value::View(_) => false,
            Value::Tuple(items) => items.iter().all(|item| item.is_hashable()),
            Value::Undefined(missing) => !missing.strict,
            _ => true,
        }
    }

    /// Python's `is`.
    pub fn is_same(self, other: Value<'a>) -> bool {
        match (self, other) {
            (Value::List(a), Value::List(b)) => std::ptr::eq(a, b),
            (Value::Dict(a), Value::Dict(b)) | (Value::Set(a), Value::Set(b)) => std::ptr::eq(a, b),
            (Value::Undefined(a), Value::Undefined(b)) => std::ptr::eq(a, b),
            (a, b) => std::mem::discriminant(&a) == std::mem::discriminant(&b) && a == b,
        }
    }
}

fn compare_items<'a>(a: &[Value<'a>], b: &[Value<'a>]) -> Result<Option<Ordering>, String> {
    match a.iter().zip(b).find(|(a, b)| a != b) {
        Some((a, b)) => a.compare(*b),
        None => Ok(Some(a.len().cmp(&b.len()))),
    }
}

/// Equal values hash alike (`1`, `1.0` and `True`), and text hashes as a bare `str` does.
impl Hash for Value<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match *self {
            Value::Str(text) | Value::Markup(text) => text.hash(state),
            Value::Bytes(bytes) => bytes.hash(state),
            Value::Tuple(items) => {
                let _level = budget::descend();
                items.hash(state);
            }
            other => other.as_float().map(|number| (number + 0.0).to_bits()).hash(state),
        }
    }
}

/// Sorts stably by `key`, failing where Python's comparison would.
pub fn sort_by_key<'a, T: Copy>(
    items: &mut [T],
    reverse: bool,
    key: impl Fn(T) -> Value<'a> + Copy,
) -> Result<(), String> {
    // The standard sort may panic on an order that is not total, which NaN and sets bring.
    if items.len() < 2 {
        return Ok(());
    }
    let middle = items.len() / 2;
    sort_by_key(&mut items[..middle], reverse, key)?;
    sort_by_key(&mut items[middle..], reverse, key)?;
    let left = items[..middle].to_vec();
    let overtakes = Some(if reverse { Ordering::Greater } else { Ordering::Less });
    let mut from_left = 0;
    let mut from_right = middle;
    while from_left < left.len() {
        let next = from_left + from_right - middle;
        if from_right < items.len() && key(items[from_right]).compare(key(left[from_left]))? == overtakes {
            items[next] = items[from_right];
            from_right += 1;
        } else {
            items[next] = left[from_left];
            from_left += 1;
        }
    }
    Ok(())
}
