//! Values to text, as `salt.utils.yaml.safe_dump` writes them through libyaml.

use base64::Engine;
use foldhash::HashMap;
use libyaml_safer::{Emitter, Encoding, Event, MappingStyle, ScalarStyle, SequenceStyle};

use super::resolves_to_text;
use crate::model::{Flavor, Value, budget, print, sort_by_key};

/// libyaml escapes characters such as emoji, and its port does not. So each is emitted with this after it, to
/// fold lines where libyaml would, and the two are then replaced by the escape.
const ESCAPE_ROOM: &str = "_________";

/// The options of PyYAML's `dump`.
#[derive(Clone, Copy)]
pub struct Style {
    /// PyYAML's `default_flow_style`: with `None`, only collections of scalars are written in brackets.
    pub flow: Option<bool>,
    pub indent: usize,
    pub width: usize,
    /// Applies to plain dicts; ordered ones always keep their order.
    pub sort_keys: bool,
    pub unicode: bool,
}

impl Style {
    pub const BLOCK: Style = Style { flow: Some(false), indent: 2, width: 80, sort_keys: true, unicode: true };
}

/// One document, with its final newline.
pub fn dump(value: Value<'_>, style: Style) -> Result<String, String> {
    let mut out = Bounded(Vec::new());
    emit_document(style, &mut out, |dumper| dumper.write(value))?;
    String::from_utf8(out.0).map(escape_astral).map_err(|error| error.to_string())
}

/// One document, whose content `write` gives a part at a time. `sink` gets whole lines.
pub fn dump_in_parts(
    style: Style,
    sink: &mut dyn FnMut(&str) -> Result<(), String>,
    write: impl FnOnce(&mut Dumper<'_>) -> Result<(), String>,
) -> Result<(), String> {
    let mut out = Lines { unfinished: Vec::new(), sink, fault: None };
    let emitted = emit_document(style, &mut out, write);
    out.fault.map_or(emitted, Err)
}

fn emit_document(
    style: Style,
    out: &mut dyn std::io::Write,
    write: impl FnOnce(&mut Dumper<'_>) -> Result<(), String>,
) -> Result<(), String> {
    let mut emitter = Emitter::new();
    emitter.set_output(out);
    emitter.set_unicode(style.unicode);
    emitter.set_indent(style.indent.try_into().unwrap_or(2));
    emitter.set_width(style.width.try_into().unwrap_or(i32::MAX));
    let mut dumper = Dumper { emitter, style, seen: HashMap::default(), anchors: 0 };
    dumper.emit(Event::stream_start(Encoding::Utf8))?;
    dumper.emit(Event::document_start(None, &[], true))?;
    write(&mut dumper)?;
    dumper.emit(Event::document_end(true))?;
    dumper.emit(Event::stream_end())
}

/// The text of a scalar that is not a string, before any quoting.
pub fn scalar_text(value: Value<'_>) -> Option<String> {
    Some(match value {
        Value::None => "null".into(),
        Value::Bool(flag) => flag.to_string(),
        Value::Int(_) | Value::Big(_) => value.to_string(),
        Value::Float(number) => match print::float(number) {
            text if !number.is_finite() => text.replace("inf", ".inf").replace("nan", ".nan"),
            text if !text.contains('.') => text.replace('e', ".0e"),
            text => text,
        },
        Value::Bytes(bytes) => {
            bytes.chunks(57).map(|line| base64::prelude::BASE64_STANDARD.encode(line) + "\n").collect()
        }
        _ => return None,
    })
}

struct Bounded(Vec<u8>);

impl std::io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        budget::allow_output(self.0.len() + bytes.len());
        budget::spend(bytes.len() / 4);
        self.0.write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

struct Lines<'s> {
    unfinished: Vec<u8>,
    sink: &'s mut dyn FnMut(&str) -> Result<(), String>,
    /// Why the sink took no more.
    fault: Option<String>,
}

impl std::io::Write for Lines<'_> {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        let (ended, rest) = bytes.split_at(memchr::memrchr(b'\n', bytes).map_or(0, |at| at + 1));
        if !ended.is_empty() {
            self.unfinished.extend_from_slice(ended);
            let lines = String::from_utf8(std::mem::take(&mut self.unfinished)).map_err(std::io::Error::other)?;
            if let Err(fault) = (self.sink)(&escape_astral(lines)) {
                return Err(std::io::Error::other(self.fault.insert(fault).clone()));
            }
        }
        self.unfinished.extend_from_slice(rest);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// Writes the nodes of one document.
pub struct Dumper<'w> {
    emitter: Emitter<'w>,
    style: Style,
    /// For each collection by address: its anchor if it occurs twice, and whether it was written.
    seen: HashMap<usize, (Option<usize>, bool)>,
    anchors: usize,
}

impl Dumper<'_> {
    /// The next node, whole.
    pub fn write(&mut self, value: Value<'_>) -> Result<(), String> {
        self.seen.clear();
        self.find_repeats(value);
        self.node(value)
    }

    /// The next node is a mapping, whose keys and values `write` gives in turn.
    pub fn mapping(&mut self, write: impl FnOnce(&mut Self) -> Result<(), String>) -> Result<(), String> {
        let style = if self.style.flow == Some(true) { MappingStyle::Flow } else { MappingStyle::Block };
        self.emit(Event::mapping_start(None, None, true, style))?;
        write(self)?;
        self.emit(Event::mapping_end())
    }

    /// The next node is a sequence, whose items `write` gives.
    pub fn sequence(&mut self, write: impl FnOnce(&mut Self) -> Result<(), String>) -> Result<(), String> {
        let style = if self.style.flow == Some(true) { SequenceStyle::Flow } else { SequenceStyle::Block };
        self.emit(Event::sequence_start(None, None, true, style))?;
        write(self)?;
        self.emit(Event::sequence_end())
    }

    fn find_repeats(&mut self, value: Value<'_>) {
        let _level = budget::descend();
        let Some(address) = address_of(value) else { return };
        match self.seen.get_mut(&address) {
            Some((Some(_), _)) => {}
            Some((anchor, _)) => {
                self.anchors += 1;
                *anchor = Some(self.anchors);
            }
            None => {
                self.seen.insert(address, (None, false));
                for child in self.children(value) {
                    self.find_repeats(child);
                }
            }
        }
    }

    /// A mapping's keys and values in turn.
    fn children<'a>(&self, value: Value<'a>) -> Vec<Value<'a>> {
        let (Value::Dict(dict) | Value::Set(dict)) = value else { return value.as_items().unwrap_or_default() };
        let mut entries: Vec<_> = dict.iter().collect();
        let sorts = self.style.sort_keys && dict.flavor.get() == Flavor::Plain;
        if sorts && sort_by_key(&mut entries, false, |(key, _)| key).is_err() {
            entries = dict.iter().collect();
        }
        entries.into_iter().flat_map(<[_; 2]>::from).collect()
    }

    fn node(&mut self, value: Value<'_>) -> Result<(), String> {
        let _level = budget::descend();
        if !is_collection(value) {
            return self.emit(scalar(value, self.style.unicode)?);
        }
        let (anchor, written) = match address_of(value).and_then(|address| self.seen.get_mut(&address)) {
            Some((Some(number), written)) => (Some(format!("id{number:03}")), std::mem::replace(written, true)),
            _ => (None, false),
        };
        if let Some(anchor) = anchor.as_ref().filter(|_| written) {
            return self.emit(Event::alias(anchor));
        }
        let children = self.children(value);
        let is_simple = |&child: &Value<'_>| !is_collection(child) && !matches!(child, Value::Bytes(_));
        let flow = self.style.flow.unwrap_or_else(|| children.iter().all(is_simple));
        let (start, end) = if matches!(value, Value::Dict(_) | Value::Set(_)) {
            let tag = matches!(value, Value::Set(_)).then_some("tag:yaml.org,2002:set");
            let style = if flow { MappingStyle::Flow } else { MappingStyle::Block };
            (Event::mapping_start(anchor.as_deref(), tag, tag.is_none(), style), Event::mapping_end())
        } else {
            let style = if flow { SequenceStyle::Flow } else { SequenceStyle::Block };
            (Event::sequence_start(anchor.as_deref(), None, true, style), Event::sequence_end())
        };
        self.emit(start)?;
        children.into_iter().try_for_each(|child| self.node(child))?;
        self.emit(end)
    }

    fn emit(&mut self, event: Event) -> Result<(), String> {
        budget::spend(8);
        self.emitter.emit(event).map_err(|error| format!("cannot write YAML: {error}"))
    }
}

fn scalar(value: Value<'_>, unicode: bool) -> Result<Event, String> {
    Ok(match (value, scalar_text(value)) {
        (Value::Undefined(missing), _) if missing.strict => return Err(missing.message()),
        (Value::Str(text), _) if unicode && text.contains(is_astral) => {
            let widened =
                text.chars().flat_map(|c| [c].into_iter().chain(ESCAPE_ROOM.chars().filter(move |_| is_astral(c))));
            Event::scalar(None, None, &String::from_iter(widened), true, true, ScalarStyle::DoubleQuoted)
        }
        (Value::Str(text), _) => Event::scalar(None, None, text, resolves_to_text(text), true, ScalarStyle::Plain),
        (Value::Bytes(_), Some(text)) => {
            Event::scalar(None, Some("tag:yaml.org,2002:binary"), &text, false, false, ScalarStyle::Literal)
        }
        // Salt writes whatever it has no form for as `NULL`.
        (_, text) => Event::scalar(None, None, text.as_deref().unwrap_or("NULL"), true, false, ScalarStyle::Plain),
    })
}

fn is_astral(c: char) -> bool {
    c > '\u{ffff}'
}

fn escape_astral(text: String) -> String {
    let mut out = String::new();
    let mut rest = text.as_str();
    while let Some((at, c)) = rest.char_indices().find(|&(_, c)| is_astral(c)) {
        print::push(&mut out, format_args!("{}\\U{:08X}", &rest[..at], u32::from(c)));
        rest = &rest[at + c.len_utf8() + ESCAPE_ROOM.len()..];
    }
    if out.is_empty() { text } else { out + rest }
}

fn is_collection(value: Value<'_>) -> bool {
    matches!(value, Value::List(_) | Value::Tuple(_) | Value::Dict(_) | Value::Set(_))
}

fn address_of(value: Value<'_>) -> Option<usize> {
    match value {
        Value::List(list) => Some(std::ptr::from_ref(list).addr()),
        Value::Dict(dict) | Value::Set(dict) => Some(std::ptr::from_ref(dict).addr()),
        Value::Tuple(items) if !items.is_empty() => Some(items.as_ptr().addr()),
        _ => None,
    }
}
