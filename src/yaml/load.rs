//! Builds values from libyaml's events.
//!
//! In Salt 3007: `salt.utils.yamlloader.SaltYamlSafeLoader`.

use std::borrow::Cow;
use std::sync::Arc;

use foldhash::HashMap;
use libyaml_safer::{Encoding, Event, EventData, Parser, ScalarStyle};

use super::quick;
use super::scalar::{Kind, without_leading_zeros};
use crate::model::budget::{self, Abort};
use crate::model::folded::Folded;
use crate::model::text::{self, shorten};
use crate::model::{Arena, Dict, Flavor, Value, merge};

const MAX_DEPTH: usize = 200;
const CORE_TAG: &str = "tag:yaml.org,2002:";
/// The parser cannot take a block scalar that ends without a line break. This break is added in
/// that case; unlike a newline it can be told from the author's own, and taken off again.
const ADDED_BREAK: char = '\u{2028}';

/// Which of Salt's YAML loaders to follow.
#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    /// `salt.utils.yaml.safe_load`: configuration, `import_yaml` and arguments.
    Plain,
    /// The `yaml` renderer, whose mappings are `OrderedDict`s.
    Renderer,
    /// The `yamlex` renderer: `!aggregate` and `!reset`, and repeated keys merge.
    Extended,
}

/// Why a text did not load, and where in it.
#[derive(Debug, thiserror::Error)]
#[error("{problem}")]
pub struct Error {
    pub problem: String,
    pub offset: usize,
    /// The loading used up the budget's steps, memory, output or time, as aliases can. `problem` names a render's limit.
    pub is_over_budget: bool,
}

/// Where in the text each key of each mapping was written.
#[derive(Default)]
pub struct KeyOffsets<'a>(HashMap<*const Dict<'a>, &'a Dict<'a>>);

impl Dialect {
    pub(super) fn flavor(self) -> Flavor {
        if self == Dialect::Plain { Flavor::Plain } else { Flavor::Ordered }
    }
}

impl<'a> KeyOffsets<'a> {
    pub fn of(&self, dict: &Dict<'a>, key: Value<'a>) -> Option<usize> {
        self.0.get(&std::ptr::from_ref(dict))?.get(key)?.as_int()?.try_into().ok()
    }
}

pub fn load<'a>(arena: &'a Arena, text: &str, dialect: Dialect) -> Result<Value<'a>, Error> {
    load_with_offsets(arena, text, dialect, None)
}

pub fn load_with_offsets<'a>(
    arena: &'a Arena,
    text: &str,
    dialect: Dialect,
    offsets: Option<&mut KeyOffsets<'a>>,
) -> Result<Value<'a>, Error> {
    let read_quickly = || {
        let bytes = quick::fold(arena, text)?;
        budget::take(bytes.len());
        Some(Folded { bytes: arena.hold(Arc::new(bytes)).as_slice(), flavor: dialect.flavor() }.to_value(arena))
    };
    if offsets.is_none()
        && dialect != Dialect::Extended
        && let Ok(Some(value)) = budget::catch(read_quickly)
    {
        return Ok(value);
    }
    load_fully(arena, text, dialect, offsets)
}

/// With libyaml.
pub(super) fn load_fully<'a>(
    arena: &'a Arena,
    text: &str,
    dialect: Dialect,
    offsets: Option<&mut KeyOffsets<'a>>,
) -> Result<Value<'a>, Error> {
    let body = text.trim_start_matches('\u{feff}');
    let padded = !body.is_empty() && !body.ends_with(['\n', '\r', '\u{85}', '\u{2028}', '\u{2029}']);
    let input = if padded { Cow::Owned(format!("{body}{ADDED_BREAK}")) } else { Cow::Borrowed(body) };
    let mut parser = Parser::new();
    // Left to guess, it takes any first character from U+F000 up for a damaged byte order mark.
    parser.set_encoding(Encoding::Utf8);
    parser.set_input(input.as_bytes());
    let mut loader = Loader {
        arena,
        dialect,
        parser,
        text: body,
        padded,
        skipped: text.len() - body.len(),
        at: 0,
        anchors: HashMap::default(),
        expanded_bytes: 0,
        offsets,
    };
    match budget::catch(|| loader.document()) {
        Ok(outcome) => outcome,
        Err(Abort::Panic(message)) if is_panic_for_tag(&message) => loader.fail("a tag must be followed by a space"),
        Err(abort) if abort.is_final() && loader.anchors.is_empty() => budget::abort(abort),
        Err(abort) => {
            let is_over_budget =
                matches!(abort, Abort::Steps(_) | Abort::Memory(_) | Abort::Output(_) | Abort::Time(_));
            loader.fail(abort.to_string()).map_err(|error| Error { is_over_budget, ..error })
        }
    }
}

/// The parser's way to refuse `[!!str, b]`, the one input known to make it panic.
pub fn is_panic_for_tag(message: &str) -> bool {
    message == "TODO: What is expected here?"
}

/// One that stands as indentation or after `:` or `-`, as in text copied from a web page. The parser may notice only on
/// the next line that has content.
fn no_break_space_near(text: &str, at: usize) -> Option<usize> {
    let end = at + text.get(at..)?.find('\n').unwrap_or(text.len() - at);
    let mut lines = text[..end].rsplit('\n').filter(|line| !line.trim().is_empty() && !line.trim().starts_with('#'));
    let start = lines.by_ref().take(2).last()?.as_ptr().addr() - text.as_ptr().addr();
    let is_syntax = |&found: &usize| {
        let before = text[..found].trim_end_matches(' ');
        before.is_empty() || before.ends_with(['\n', ':', '-'])
    };
    text[start..end].match_indices('\u{a0}').map(|(found, _)| start + found).find(is_syntax)
}

struct Loader<'a, 'l> {
    arena: &'a Arena,
    dialect: Dialect,
    parser: Parser<&'l [u8]>,
    text: &'l str,
    padded: bool,
    /// The length of a byte order mark.
    skipped: usize,
    /// Where the latest event started.
    at: usize,
    /// Each anchor's value and expanded size; `None` while it is still being read.
    anchors: HashMap<String, Option<(Node<'a>, usize)>>,
    /// The size of all that was read so far, if every alias were a copy.
    expanded_bytes: usize,
    offsets: Option<&'l mut KeyOffsets<'a>>,
}

#[derive(Clone, Copy)]
struct Node<'a> {
    value: Value<'a>,
    role: Role,
}

/// What a node means beyond its value.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Data,
    MergeKey,
    /// `=`, which is only allowed as a key.
    DefaultKey,
    Reset,
}

impl<'a> Loader<'a, '_> {
    fn fail<T>(&self, problem: impl Into<String>) -> Result<T, Error> {
        self.fail_at(self.at, problem)
    }

    fn fail_at<T>(&self, at: usize, problem: impl Into<String>) -> Result<T, Error> {
        // A fault at the very end belongs to the last line that has anything on it.
        let offset = self.skipped + at.min(self.text.trim_end().len());
        Err(Error { problem: problem.into(), offset, is_over_budget: false })
    }

    fn next(&mut self) -> Result<Event, Error> {
        budget::spend(4);
        let error = match self.parser.parse() {
            Ok(event) => {
                self.at = event.start_mark.index as usize;
                return Ok(event);
            }
            Err(error) => error,
        };
        let is_forbidden = |c: char| c.is_control() && !"\t\n\r\u{85}".contains(c) || "\u{fffe}\u{ffff}".contains(c);
        if error.kind() == libyaml_safer::ErrorKind::Reader {
            return self.fail_at(self.text.find(is_forbidden).unwrap_or(0), error.problem());
        }
        let mut at = error.problem_mark().map_or(self.at, |mark| mark.index as usize);
        let runs_off_the_end = at >= self.text.trim_end().len();
        if runs_off_the_end || error.problem() == "could not find expected ':'" {
            at = error.context_mark().map_or(at, |mark| mark.index as usize);
        }
        if self.text.get(at..).is_some_and(|rest| rest.starts_with('\t')) {
            return self.fail_at(at, "found a tab character; YAML is indented with spaces");
        }
        let problem = [error.problem(), error.context().unwrap_or("")].join(" ");
        match no_break_space_near(self.text, at) {
            Some(at) => self.fail_at(
                at,
                format!("found a no-break space (U+00A0) where YAML needs a plain one, and so {}", problem.trim_end()),
            ),
            None => self.fail_at(at, problem.trim_end()),
        }
    }

    fn document(&mut self) -> Result<Value<'a>, Error> {
        self.next()?;
        if self.next()?.data == EventData::StreamEnd {
            return Ok(Value::None);
        }
        let first = self.next()?;
        let value = self.value(first, 0)?;
        self.next()?;
        match self.next()?.data {
            EventData::StreamEnd => Ok(value),
            _ => self.fail("found a second document; only one is allowed"),
        }
    }

    fn value(&mut self, event: Event, depth: usize) -> Result<Value<'a>, Error> {
        let node = self.node(event, depth)?;
        match node.role {
            Role::Data | Role::Reset => Ok(node.value),
            _ => self.fail(format!("a lone {} has a special meaning in YAML; put it in quotes", node.value)),
        }
    }

    fn node(&mut self, mut event: Event, depth: usize) -> Result<Node<'a>, Error> {
        if depth > MAX_DEPTH {
            return self.fail(format!("nested deeper than the limit of {MAX_DEPTH} levels"));
        }
        let anchor = match &mut event.data {
            EventData::Alias { anchor } => return self.alias(anchor),
            EventData::Scalar { anchor, .. }
            | EventData::SequenceStart { anchor, .. }
            | EventData::MappingStart { anchor, .. } => anchor.take(),
            _ => None,
        };
        if let Some(name) = &anchor
            && self.anchors.insert(name.clone(), None).is_some()
        {
            return self.fail(format!("the anchor '{}' is defined twice", shorten(name)));
        }
        let size_before = self.expanded_bytes;
        self.expanded_bytes += size_of::<Value<'_>>();
        let node = self.content(event, depth)?;
        if let Some(name) = anchor {
            self.anchors.insert(name, Some((node, self.expanded_bytes - size_before)));
        }
        Ok(node)
    }

    /// An alias shares its anchor's value, but is charged in full: it will be written out in the end.
    fn alias(&mut self, name: &str) -> Result<Node<'a>, Error> {
        match self.anchors.get(name) {
            Some(&Some((node, bytes))) => {
                budget::take(bytes);
                self.expanded_bytes = self.expanded_bytes.saturating_add(bytes).min(usize::MAX / 2);
                Ok(node)
            }
            Some(None) => self.fail(format!("the alias '{}' is inside its own anchor", shorten(name))),
            None => self.fail(format!(
                "there is no anchor '{}'{}",
                shorten(name),
                text::suggestion(name, self.anchors.keys())
            )),
        }
    }

    fn content(&mut self, event: Event, depth: usize) -> Result<Node<'a>, Error> {
        let (EventData::Scalar { tag, .. }
        | EventData::SequenceStart { tag, .. }
        | EventData::MappingStart { tag, .. }) = &event.data
        else {
            return self.fail("expected a value");
        };
        let tag = tag.as_deref().filter(|tag| *tag != "!");
        let directive = tag.filter(|tag| self.dialect == Dialect::Extended && ["!aggregate", "!reset"].contains(tag));
        let core = match tag.filter(|_| directive.is_none()) {
            None => None,
            Some(tag) => match tag.strip_prefix(CORE_TAG) {
                Some(name) => Some(name),
                None => return self.fail(format!("unknown tag '{}'", shorten(tag))),
            },
        };
        let data = |value| Node { value, role: Role::Data };
        let node = match (&event.data, core) {
            (EventData::Scalar { value, plain_implicit, style, .. }, _) => {
                let ends_the_text = self.padded && event.end_mark.index as usize > self.text.len();
                let is_block = matches!(style, ScalarStyle::Literal | ScalarStyle::Folded);
                let text = value.strip_suffix(ADDED_BREAK).filter(|_| is_block && ends_the_text).unwrap_or(value);
                self.scalar(text, core, *plain_implicit || directive.is_some())?
            }
            (EventData::SequenceStart { .. }, None | Some("seq")) => data(self.sequence(depth)?),
            (EventData::SequenceStart { .. }, Some("pairs")) => data(self.pairs(depth)?),
            (EventData::MappingStart { .. }, None | Some("map" | "omap")) => data(Value::Dict(self.mapping(depth)?)),
            (EventData::MappingStart { .. }, Some("set")) => data(self.arena.set(self.mapping(depth)?.keys())),
            (_, name) => return self.fail(format!("the tag '!!{}' cannot be used here", shorten(name.unwrap_or("")))),
        };
        Ok(match directive {
            Some("!reset") => Node { role: Role::Reset, ..node },
            Some(_) => data(self.aggregated(node.value)),
            None => node,
        })
    }

    fn scalar(&mut self, text: &str, tag: Option<&str>, is_plain: bool) -> Result<Node<'a>, Error> {
        self.expanded_bytes += text.len();
        let kind = match tag.map(|name| Kind::of_tag(name).ok_or(name)) {
            Some(Ok(kind)) => kind,
            Some(Err(name)) => return self.fail(format!("the tag '!!{}' cannot be used here", shorten(name))),
            None if is_plain => Kind::of_plain(text),
            None => Kind::Text,
        };
        let value = match (kind, self.dialect) {
            (Kind::Merge, _) => return Ok(Node { value: self.arena.str(text), role: Role::MergeKey }),
            (Kind::Default, _) => return Ok(Node { value: self.arena.str(text), role: Role::DefaultKey }),
            (Kind::Int, Dialect::Extended) => text::parse_int(self.arena, without_leading_zeros(text), 10),
            (Kind::Timestamp, Dialect::Extended) => {
                return self.fail("dates are not supported in yamlex; put it in quotes");
            }
            _ => kind.value(self.arena, text),
        };
        match value {
            Some(value) => Ok(Node { value, role: Role::Data }),
            None => self.fail(format!("'{}' is not a valid {}", shorten(text), format!("{kind:?}").to_lowercase())),
        }
    }

    fn aggregated(&self, value: Value<'a>) -> Value<'a> {
        match value {
            Value::Dict(dict) => dict.flavor.set(Flavor::Aggregate),
            Value::List(list) => list.flavor.set(Flavor::Aggregate),
            other => return self.aggregated(self.arena.list(Some(other).filter(|value| !value.is_none()))),
        }
        value
    }

    fn sequence(&mut self, depth: usize) -> Result<Value<'a>, Error> {
        let list = self.arena.new_list();
        loop {
            match self.next()? {
                Event { data: EventData::SequenceEnd, .. } => return Ok(Value::List(list)),
                event => list.push(self.value(event, depth + 1)?),
            }
        }
    }

    fn pairs(&mut self, depth: usize) -> Result<Value<'a>, Error> {
        let pairs = self.arena.new_list();
        for item in self.sequence(depth)?.as_items().unwrap_or_default() {
            match item.as_dict().filter(|dict| dict.len() == 1).and_then(|dict| dict.entry_at(0)) {
                Some((key, value)) => pairs.push(self.arena.tuple(&[key, value])),
                None => return self.fail("each item of !!pairs must be a mapping with one key"),
            }
        }
        Ok(Value::List(pairs))
    }

    fn mapping(&mut self, depth: usize) -> Result<&'a Dict<'a>, Error> {
        let own = self.new_mapping();
        let mut merged = Vec::new();
        loop {
            let key = match self.next()? {
                Event { data: EventData::MappingEnd, .. } => break,
                event => (self.at, self.node(event, depth + 1)?),
            };
            let (at, Node { value: key, role }) = key;
            let event = self.next()?;
            let value = self.value(event, depth + 1)?;
            if role == Role::MergeKey {
                for source in value.as_items().unwrap_or_else(|| vec![value]).into_iter().rev() {
                    let Value::Dict(source) = source else {
                        return self.fail_at(at, "'<<' takes a mapping or a list of mappings");
                    };
                    merged.push((at, source));
                }
            } else if key.is_hashable() {
                self.add(own, key, value, at, role == Role::Reset)?;
            } else {
                return self
                    .fail_at(at, format!("a {} cannot be a key; is a '{{{{ }}}}' left unrendered?", key.type_name()));
            }
        }
        if merged.is_empty() { Ok(own) } else { self.with_merged(own, &merged) }
    }

    fn with_merged(&mut self, own: &'a Dict<'a>, merged: &[(usize, &'a Dict<'a>)]) -> Result<&'a Dict<'a>, Error> {
        let whole = self.new_mapping();
        for &(at, source) in merged.iter().chain(&[(self.at, own)]) {
            let is_overridden =
                |key| self.dialect != Dialect::Extended && !std::ptr::eq(source, own) && own.contains(key);
            for (key, value) in source.iter().filter(|&(key, _)| !is_overridden(key)).collect::<Vec<_>>() {
                budget::spend(1);
                let written_at = self.offsets.as_ref().and_then(|offsets| offsets.of(source, key));
                let is_new = !whole.contains(key);
                self.add(whole, key, value, written_at.filter(|_| is_new).map_or(at, |at| at - self.skipped), false)?;
            }
        }
        Ok(whole)
    }

    fn new_mapping(&self) -> &'a Dict<'a> {
        self.arena.new_dict(self.dialect.flavor())
    }

    fn add(
        &mut self,
        dict: &'a Dict<'a>,
        key: Value<'a>,
        value: Value<'a>,
        at: usize,
        reset: bool,
    ) -> Result<(), Error> {
        match dict.insert(key, value) {
            Some(_) if self.dialect != Dialect::Extended => {
                return self.fail_at(at, format!("the key '{}' is set twice", shorten(&key.to_string())));
            }
            Some(old) if !reset => _ = dict.insert(key, merge::aggregate(self.arena, old, value)),
            _ => {}
        }
        if let Some(offsets) = &mut self.offsets {
            let keys = offsets.0.entry(std::ptr::from_ref(dict)).or_insert_with(|| self.arena.empty_dict());
            keys.insert(key, (self.skipped + at).into());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::budget::Budget;

    fn loaded(text: &str) -> Result<String, (usize, String)> {
        let arena = Arena::default();
        let budget = Budget { memory_bytes: 1 << 20, ..Budget::UNLIMITED };
        let outcome = budget.run(|| load(&arena, text, Dialect::Plain).map(|value| value.to_string())).unwrap();
        outcome.map_err(|error| (text[..error.offset].matches('\n').count() + 1, error.problem))
    }

    #[test]
    fn a_block_may_end_without_a_line_break() {
        assert_eq!(loaded("a: |\n  x").unwrap(), "{'a': 'x'}");
        assert_eq!(loaded("a: |\n  x\n ").unwrap(), r"{'a': 'x\n'}");
        assert_eq!(loaded("a: |+\n  x\n\n ").unwrap(), r"{'a': 'x\n\n'}");
    }

    #[test]
    fn the_first_character_may_start_as_a_byte_order_mark_does() {
        assert_eq!(loaded("ｷｰ: &a 1").unwrap(), "{'ｷｰ': 1}");
    }

    #[test]
    fn faults_have_their_line() {
        assert_eq!(loaded("\u{feff}é: 1\r\nb: 2\r\né: 3\r\n"), Err((3, "the key 'é' is set twice".into())));
        assert_eq!(loaded("a: 1\nb: [1,\n  2\n").unwrap_err().0, 2);
        assert_eq!(loaded("a: 1\nb: \x01\n").unwrap_err().0, 2);
        assert_eq!(loaded("a: [!!str, b]").unwrap_err().1, "a tag must be followed by a space");
    }

    #[test]
    fn bombs_name_their_limit() {
        let levels = (1..12).map(|n| format!("k{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9)));
        let bomb = format!("k: &a0 x\n{}", levels.collect::<String>());
        assert!(loaded(&bomb).unwrap_err().1.contains("render_memory_bytes"));
        assert!(loaded(&"[".repeat(100_000)).unwrap_err().1.contains("limit of 200 levels"));
    }
}
