//! The one value type: Python's data model, allocated in an [`Arena`](super::Arena).

use num_bigint::BigInt;

use super::folded::Folded;
use super::{Dict, List, budget};

/// Lists and dicts are shared and mutable, as in Python: copying a `Value` copies the reference.
#[derive(Clone, Copy)]
pub enum Value<'a> {
    None,
    Bool(bool),
    Int(i64),
    /// The decimal digits of an integer that does not fit `Int`.
    Big(&'a str),
    Float(f64),
    Str(&'a str),
    /// Text that Jinja has marked as safe; `+` and `%` escape what is joined to it.
    Markup(&'a str),
    Bytes(&'a [u8]),
    List(&'a List<'a>),
    Tuple(&'a [Value<'a>]),
    Dict(&'a Dict<'a>),
    /// The members are the keys.
    Set(&'a Dict<'a>),
    Range(&'a Range),
    View(&'a View<'a>),
    Undefined(&'a Missing<'a>),
    Object(&'a Object<'a>),
}

/// Python's `range`.
pub struct Range {
    pub start: i64,
    pub stop: i64,
    pub step: i64,
}

/// What `dict.keys()`, `.values()` and `.items()` give.
pub struct View<'a> {
    pub kind: ViewKind,
    pub dict: &'a Dict<'a>,
}

/// Which of `dict.keys()`, `values()` and `items()` a view is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ViewKind {
    Keys,
    Values,
    Items,
}

/// Why a template value is undefined. It is put into words only if the value is used.
pub struct Missing<'a> {
    /// What was searched; `None` for a variable.
    pub owner: Option<Value<'a>>,
    pub name: Value<'a>,
    /// A whole message that replaces the usual one.
    pub hint: Option<&'a str>,
    /// A lenient one prints as nothing and counts as false and empty.
    pub strict: bool,
    /// It stands for a value that exists and could not be had, so even to ask whether it is defined is an error.
    pub is_fault: bool,
}

/// A handle on something only the template engine understands, such as a macro.
pub struct Object<'a> {
    pub index: usize,
    pub class: &'static str,
    /// What printing it gives; `None` where Python would print a memory address.
    pub text: Option<&'a str>,
}

/// The error for an argument of the wrong type. `wanted` reads on from "must be".
pub fn wrong_type(name: &str, wanted: &str, value: Value<'_>) -> String {
    match value {
        Value::Undefined(missing) => missing.message(),
        _ => format!("'{name}' must be {wanted}, not {}", value.type_name()),
    }
}

impl<'a> Value<'a> {
    pub fn type_name(self) -> &'static str {
        match self {
            Value::None => "NoneType",
            Value::Bool(_) => "bool",
            Value::Int(_) | Value::Big(_) => "int",
            Value::Float(_) => "float",
            Value::Str(_) => "str",
            Value::Markup(_) => "Markup",
            Value::Bytes(_) => "bytes",
            Value::List(_) => "list",
            Value::Tuple(_) => "tuple",
            Value::Dict(_) => "dict",
            Value::Set(_) => "set",
            Value::Range(_) => "range",
            Value::View(view) => match view.kind {
                ViewKind::Keys => "dict_keys",
                ViewKind::Values => "dict_values",
                ViewKind::Items => "dict_items",
            },
            Value::Undefined(_) => "Undefined",
            Value::Object(object) => object.class,
        }
    }

    /// For a switch. Forms and `pepper` send text, and `false` there surely does not mean true.
    pub fn is_on(self) -> bool {
        let is_denial = |text: &str| ["false", "no", "off", "0"].iter().any(|word| text.eq_ignore_ascii_case(word));
        self.is_truthy() && !self.as_str().is_some_and(is_denial)
    }

    pub fn is_truthy(self) -> bool {
        match self {
            Value::None => false,
            Value::Undefined(_) => !self.is_undefined(),
            Value::Bool(flag) => flag,
            Value::Int(number) => number != 0,
            Value::Float(number) => number != 0.0,
            Value::Str(text) | Value::Markup(text) => !text.is_empty(),
            other => other.length() != Some(0),
        }
    }

    pub fn is_none(self) -> bool {
        matches!(self, Value::None)
    }

    pub fn is_undefined(self) -> bool {
        matches!(self.unless_faulty(), Value::Undefined(_))
    }

    /// Ends the work at a value that stands for a fault.
    pub fn unless_faulty(self) -> Self {
        match self {
            Value::Undefined(missing) if missing.is_fault => budget::abort(budget::Abort::Unusable(missing.message())),
            _ => self,
        }
    }

    pub fn is_integer(self) -> bool {
        matches!(self, Value::Bool(_) | Value::Int(_) | Value::Big(_))
    }

    pub fn is_number(self) -> bool {
        self.is_integer() || matches!(self, Value::Float(_))
    }

    /// Python's `len`.
    pub fn length(self) -> Option<usize> {
        Some(match self {
            Value::Str(text) | Value::Markup(text) => text.chars().count(),
            Value::Bytes(bytes) => bytes.len(),
            Value::List(list) => list.len(),
            Value::Tuple(items) => items.len(),
            Value::Dict(dict) | Value::Set(dict) => dict.len(),
            Value::Range(range) => range.len(),
            Value::View(view) => view.dict.len(),
            _ => return None,
        })
    }

    pub fn as_str(self) -> Option<&'a str> {
        match self {
            Value::Str(text) | Value::Markup(text) => Some(text),
            _ => None,
        }
    }

    /// Bytes, or the UTF-8 of text.
    pub fn as_bytes(self) -> Option<&'a [u8]> {
        match self {
            Value::Bytes(bytes) => Some(bytes),
            other => other.as_str().map(str::as_bytes),
        }
    }

    /// Booleans count, as in Python.
    pub fn as_int(self) -> Option<i64> {
        match self {
            Value::Bool(flag) => Some(flag.into()),
            Value::Int(number) => Some(number),
            _ => None,
        }
    }

    pub fn as_big(self) -> Option<BigInt> {
        match self {
            Value::Big(digits) => digits.parse().ok(),
            other => other.as_int().map(BigInt::from),
        }
    }

    pub fn as_float(self) -> Option<f64> {
        match self {
            Value::Float(number) => Some(number),
            Value::Big(digits) => digits.parse().ok(),
            other => other.as_int().map(|number| number as f64),
        }
    }

    pub fn as_dict(self) -> Option<&'a Dict<'a>> {
        match self {
            Value::Dict(dict) => Some(dict),
            _ => None,
        }
    }

    /// The items of a list or tuple.
    pub fn as_items(self) -> Option<Vec<Value<'a>>> {
        match self {
            Value::List(list) => Some(list.to_vec()),
            Value::Tuple(items) => Some(items.to_vec()),
            _ => None,
        }
    }

    /// The bytes of a list or a dict that nothing has looked into yet.
    pub fn folded(self) -> Option<Folded<'a>> {
        match self {
            Value::List(list) => list.folded.get(),
            Value::Dict(dict) => dict.folded.get(),
            _ => None,
        }
    }

    /// A dict's value for a text key.
    pub fn field(self, key: &str) -> Option<Value<'a>> {
        self.as_dict()?.field(key)
    }

    /// Text if the bytes are UTF-8, which is how minions read what they are sent.
    pub fn from_bytes(bytes: &'a [u8]) -> Self {
        std::str::from_utf8(bytes).map_or(Value::Bytes(bytes), Value::Str)
    }
}

impl Range {
    pub fn len(&self) -> usize {
        let span = (i128::from(self.stop) - i128::from(self.start)) * i128::from(self.step.signum());
        let step = i128::from(self.step).abs();
        usize::try_from((span + step - 1) / step).unwrap_or(0)
    }

    pub fn iter(&self) -> impl Iterator<Item = i64> {
        (0..self.len() as i64).map(|index| self.start.wrapping_add(index.wrapping_mul(self.step)))
    }
}

impl Missing<'_> {
    pub fn message(&self) -> String {
        match (self.hint, self.owner) {
            (Some(hint), _) => hint.to_owned(),
            (None, None) => format!("{:?} is undefined", self.name),
            (None, Some(Value::None)) => format!("'None' has no attribute {:?}", self.name),
            (None, Some(owner)) => {
                let part = if self.name.as_str().is_some() { "attribute" } else { "element" };
                format!("'{} object' has no {part} {:?}", owner.type_name(), self.name)
            }
        }
    }
}

impl<'a> From<&'a str> for Value<'a> {
    fn from(text: &'a str) -> Self {
        Value::Str(text)
    }
}

impl From<bool> for Value<'_> {
    fn from(flag: bool) -> Self {
        Value::Bool(flag)
    }
}

impl From<i64> for Value<'_> {
    fn from(number: i64) -> Self {
        Value::Int(number)
    }
}

impl From<usize> for Value<'_> {
    fn from(number: usize) -> Self {
        Value::Int(i64::try_from(number).unwrap_or(i64::MAX))
    }
}

impl<'a> From<&'a Dict<'a>> for Value<'a> {
    fn from(dict: &'a Dict<'a>) -> Self {
        Value::Dict(dict)
    }
}

impl<'a, T: Into<Value<'a>>> From<Option<T>> for Value<'a> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Value::None, Into::into)
    }
}
