//! Reading the arguments of a function.

use std::time::Duration;

use crate::model::argument::{flag, given};
use crate::model::text::{shorten, suggestion};
use crate::model::wrong_type;
use crate::model::{CallError, Dict, Value};
use crate::render::jinja::Args;

pub fn text<'a>(name: &str, value: Value<'a>) -> Result<&'a str, String> {
    value.as_str().ok_or_else(|| wrong_type(name, "text", value))
}

pub fn text_or<'a>(name: &str, value: Option<Value<'a>>, default: &'a str) -> Result<&'a str, String> {
    given(value).map_or(Ok(default), |value| text(name, value))
}

pub fn delimiter<'a>(value: Option<Value<'a>>) -> Result<&'a str, String> {
    Some(text_or("delimiter", value, ":")?).filter(|text| !text.is_empty()).ok_or("'delimiter' is empty".into())
}

/// For a function with `*args`: its keyword parameters. Any other is refused.
pub fn keywords<'a, const N: usize>(
    function: &str,
    args: &Args<'a>,
    names: [&str; N],
) -> Result<[Option<Value<'a>>; N], String> {
    if let Some((name, _)) = args.named.iter().find(|(name, _)| !names.contains(name)) {
        return Err(format!(
            "{function}() does not support the parameter '{}'{}",
            shorten(name),
            suggestion(name, names)
        ));
    }
    Ok(names.map(|name| args.named.iter().find(|(other, _)| *other == name).map(|&(_, value)| value)))
}

pub fn dict<'a>(name: &str, value: Value<'a>) -> Result<&'a Dict<'a>, String> {
    value.as_dict().ok_or_else(|| wrong_type(name, "a dict", value))
}

/// Text, or bytes.
pub fn bytes<'a>(name: &str, value: Value<'a>) -> Result<&'a [u8], String> {
    value.as_bytes().ok_or_else(|| wrong_type(name, "text", value))
}

/// The arguments of a function with many parameters. Each is taken as it is honoured, and what is left is refused.
pub struct Parameters<'a> {
    left: Vec<(&'a str, Value<'a>)>,
    asked: Vec<&'static str>,
}

impl<'a> Parameters<'a> {
    /// `leading` are the parameters that may be passed by position.
    pub fn new(args: Args<'a>, leading: &[&'static str]) -> Result<Self, String> {
        if args.positional.len() > leading.len() {
            return Err(format!("pass the arguments after {} by name", leading.join(", ")));
        }
        let mut left: Vec<_> = leading.iter().copied().zip(args.positional).collect();
        if let Some((name, _)) = args.named.iter().find(|(name, _)| left.iter().any(|(other, _)| other == name)) {
            return Err(format!("got two values for '{name}'"));
        }
        left.extend(args.named);
        Ok(Parameters { left, asked: Vec::new() })
    }

    pub fn take(&mut self, name: &'static str) -> Option<Value<'a>> {
        self.asked.push(name);
        let position = self.left.iter().position(|(other, _)| *other == name)?;
        given(Some(self.left.remove(position).1))
    }

    pub fn required(&mut self, name: &'static str) -> Result<Value<'a>, String> {
        self.take(name).ok_or_else(|| format!("the argument '{name}' is missing"))
    }

    pub fn text(&mut self, name: &'static str) -> Result<Option<&'a str>, String> {
        self.take(name).map(|value| text(name, value)).transpose()
    }

    pub fn flag(&mut self, name: &'static str, default: bool) -> bool {
        flag(self.take(name), default)
    }

    /// `None` and `False` ask for nothing, so they pass.
    pub fn refuse_rest(&self) -> Result<(), CallError> {
        match self.left.iter().find(|(_, value)| !matches!(value, Value::None | Value::Bool(false))) {
            None => Ok(()),
            Some((name, _)) => {
                let near = suggestion(name, &self.asked);
                Err(CallError::needs_python_with_hint(format!("the parameter '{}'", shorten(name)), &near))
            }
        }
    }
}

/// A time in seconds; zero is no limit.
pub fn seconds(name: &str, value: Option<Value<'_>>) -> Result<Option<Duration>, String> {
    let Some(value) = value.filter(|value| value.is_truthy()) else { return Ok(None) };
    let time = value.as_float().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.map(Some).ok_or_else(|| format!("'{name}' must be a number of seconds"))
}
