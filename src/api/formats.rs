//! JSON, YAML and forms: reading a body, and writing what the client accepts.

use hyper::StatusCode;

use super::reply::{ApiError, Outcome};
use crate::document::{Document, text};
use crate::model::budget::{Abort, Budget};
use crate::model::text::{shorten, without_bom};
use crate::model::{Arena, Dict, Packed, Value, json};
use crate::yaml::{self, Dialect};

/// JSON within these bounds is read and written on the runtime: handing it to a lane would cost more.
const LIGHT_BYTES: usize = 16 << 10;
const LIGHT_BRACKETS: usize = 100;
const EXPANDS: &str = "the body expands to far more than its own size";

/// The format of a request's body, from its `Content-Type`.
#[derive(Clone, Copy, PartialEq)]
pub enum Input {
    Json,
    Yaml,
    Form,
    /// JSON if it parses. That is how browsers send it without asking first.
    Text,
}

/// The format of a response, from the request's `Accept`.
#[derive(Clone, Copy, PartialEq)]
pub enum Output {
    Json,
    Yaml,
}

impl Input {
    pub fn of(content_type: Option<&str>) -> Outcome<Input> {
        match media_type(content_type.unwrap_or("text/plain")).to_ascii_lowercase().as_str() {
            "application/json" => Ok(Input::Json),
            "application/x-yaml" | "application/yaml" | "text/yaml" => Ok(Input::Yaml),
            "application/x-www-form-urlencoded" => Ok(Input::Form),
            "text/plain" => Ok(Input::Text),
            // Salt's status, where HTTP has 415.
            other => Err(ApiError::new(
                StatusCode::NOT_ACCEPTABLE,
                format!("Content type not supported: '{}'; send JSON, YAML or a form", shorten(other)),
            )),
        }
    }

    pub fn is_light(self, body: &[u8]) -> bool {
        matches!(self, Input::Json | Input::Text)
            && body.len() <= LIGHT_BYTES
            && memchr::memchr2_iter(b'[', b'{', body).count() <= LIGHT_BRACKETS
    }

    /// Gives `then` the body's value, `None` for an empty one, and its text. Aliases cannot make much of little.
    pub fn read<'a, T>(
        self,
        arena: &'a Arena,
        body: &'a [u8],
        then: impl FnOnce(Value<'a>, &'a str) -> Outcome<T>,
    ) -> Outcome<T> {
        let text = str::from_utf8(body).map_err(|error| ApiError::bad(format!("the body is not UTF-8: {error}")))?;
        let room = (1 << 20) + 16 * body.len();
        let budget =
            Budget { steps: 4 * room as u64, memory_bytes: 16 * room, output_bytes: room, ..Budget::UNLIMITED };
        budget.run(|| then(self.parse(arena, without_bom(text))?, text)).unwrap_or_else(|abort| match abort {
            Abort::Depth => Err(ApiError::bad("the body is nested too deeply")),
            Abort::Unusable(problem) => Err(ApiError::bad(problem)),
            Abort::Panic(_) => Err(ApiError::internal(abort)),
            _ => Err(ApiError::bad(EXPANDS)),
        })
    }

    fn parse<'a>(self, arena: &'a Arena, text: &'a str) -> Outcome<Value<'a>> {
        let invalid = |kind: &str, problem: &str, offset: usize| {
            let before = &text[..text.floor_char_boundary(offset)];
            let line = before.split('\n').count();
            let column = before.chars().rev().take_while(|c| *c != '\n').count();
            ApiError::bad(format!("Invalid {kind} document: {} (line {line}, column {})", shorten(problem), column + 1))
        };
        match self {
            _ if text.is_empty() => Ok(Value::None),
            Input::Json => json::parse(arena, text).map_err(|error| invalid("JSON", error.problem, error.offset)),
            Input::Text => Ok(json::parse(arena, text).unwrap_or(text.into())),
            Input::Yaml => yaml::load(arena, text, Dialect::Plain).map_err(|error| {
                let problem = if error.is_over_budget { EXPANDS } else { &error.problem };
                invalid("YAML", problem, error.offset)
            }),
            Input::Form => {
                let fields = form(arena, text);
                let typed = |value: Value<'a>| value.as_str().map_or(value, |word| yaml::argument(arena, word));
                if let Some(named) = fields.field("kwarg") {
                    fields.insert("kwarg", typed(named));
                }
                if let Some(given) = fields.field("arg") {
                    fields.insert("arg", arena.list(given.as_items().unwrap_or(vec![given]).into_iter().map(typed)));
                }
                Ok(fields.into())
            }
        }
    }
}

impl Output {
    pub fn accepted_by(accept: Option<&str>) -> Option<Output> {
        let Some(accept) = accept.filter(|accept| !accept.trim().is_empty()) else { return Some(Output::Json) };
        let offers = accept.split(',').filter_map(|range| {
            let (output, is_named) = match media_type(range).to_ascii_lowercase().as_str() {
                "application/json" => (Output::Json, true),
                "application/x-yaml" | "application/yaml" => (Output::Yaml, true),
                "application/*" | "*/*" => (Output::Json, false),
                _ => return None,
            };
            let weight = range.split(';').find_map(|parameter| parameter.trim().strip_prefix("q=")?.parse().ok());
            let thousandths = (weight.unwrap_or(1.0_f32) * 1000.0) as u16;
            (thousandths > 0).then_some(((thousandths, is_named), output))
        });
        offers.rev().max_by_key(|(rank, _)| *rank).map(|(_, output)| output)
    }

    pub fn content_type(self) -> &'static str {
        match self {
            Output::Json => "application/json",
            Output::Yaml => "application/x-yaml",
        }
    }

    pub fn is_light(self, packed: &[u8]) -> bool {
        self == Output::Json && packed.len() <= LIGHT_BYTES
    }

    /// The same text as [`Output::write`] gives, for a value of any size.
    pub fn stream(self, document: &Document, sink: text::Sink<'_>) -> Result<(), String> {
        match self {
            Output::Json => text::json(document, json::Style { lenient: true, ..Default::default() }, sink),
            Output::Yaml => text::yaml(document, yaml::Style::BLOCK, sink),
        }
    }

    pub fn write(self, arena: &Arena, mut packed: &[u8], memory_bytes: usize) -> Outcome<String> {
        // What a minion sent may be as deep as is allowed, and we have wrapped it since.
        let packed = Packed::split_any_depth(&mut packed).unwrap_or(Packed::NIL);
        let write = || match self {
            Output::Json => json::dump(packed.to_value(arena), json::Style { lenient: true, ..Default::default() }),
            Output::Yaml => yaml::dump(packed.to_value(arena), yaml::Style::BLOCK),
        };
        let written = Budget { memory_bytes, output_bytes: memory_bytes, ..Budget::UNLIMITED }.run(write);
        let written = written.unwrap_or_else(|abort| Err(abort.for_option("runner_memory_bytes")));
        written.map_err(|problem| ApiError::internal(format!("the result cannot be written: {problem}")))
    }
}

/// As in Python's `parse_qsl`, empty values are dropped. A name that is repeated gets a list.
pub fn form<'a>(arena: &'a Arena, text: &str) -> &'a Dict<'a> {
    let fields = arena.empty_dict();
    for (name, value) in form_urlencoded::parse(text.as_bytes()).filter(|(_, value)| !value.is_empty()) {
        let value = arena.str(value);
        match fields.field(&name) {
            Some(Value::List(values)) => values.push(value),
            Some(first) => _ = fields.insert(arena.str(name), arena.list([first, value])),
            None => _ = fields.insert(arena.str(name), value),
        }
    }
    fields
}

pub fn media_type(header: &str) -> &str {
    header.split(';').next().unwrap_or(header).trim()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_wanted_format_is_chosen() {
        let chosen = |accept| Output::accepted_by(Some(accept)).map(Output::content_type);
        assert_eq!(chosen("*/*, application/x-yaml"), Some("application/x-yaml"));
        assert_eq!(chosen("application/x-yaml;q=0.2, application/json; q=0.5"), Some("application/json"));
        assert_eq!(chosen("text/html, */*;q=0.8"), Some("application/json"));
        assert_eq!(chosen("text/html, application/json;q=0"), None);
    }
}
