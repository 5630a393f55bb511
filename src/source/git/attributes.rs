//! What a checkout does to a file because of `.gitattributes`. The rules are those of `gitattributes(5)`.

use std::collections::HashMap;

use git2::Oid;

use crate::model::glob;
use crate::model::text::shorten;

pub const FILE_NAME: &str = ".gitattributes";
const CLASSES: [(&str, &str); 8] = [
    ("[:space:]", " \t-\r"),
    ("[:blank:]", " \t"),
    ("[:digit:]", "0-9"),
    ("[:xdigit:]", "0-9a-fA-F"),
    ("[:lower:]", "a-z"),
    ("[:upper:]", "A-Z"),
    ("[:alpha:]", "a-zA-Z"),
    ("[:alnum:]", "a-zA-Z0-9"),
];

/// One `.gitattributes`.
#[derive(Default)]
pub struct Rules {
    lines: Vec<(Pattern, Settings)>,
    macros: HashMap<String, Settings>,
}

type Settings = Vec<(String, State)>;

#[derive(Clone, PartialEq)]
enum State {
    Set,
    Unset,
    Unspecified,
    Value(String),
}

/// One glob for each part of a path, or `**`.
struct Pattern(Vec<String>);

/// Those of one file.
#[derive(Default)]
pub struct Attributes(HashMap<String, State>);

impl Rules {
    pub fn parse(text: &str) -> Self {
        let mut rules = Rules::default();
        for line in text.trim_start_matches('\u{feff}').lines().map(str::trim_start) {
            let (pattern, rest) = split_pattern(line);
            let settings = rest.split_ascii_whitespace().map(setting).collect();
            match pattern.strip_prefix("[attr]") {
                Some(name) => _ = rules.macros.insert(name.to_owned(), settings),
                None if pattern.is_empty() || line.starts_with(['#', '!']) => {}
                None => rules.lines.push((Pattern::new(&pattern), settings)),
            }
        }
        rules
    }
}

impl Attributes {
    /// `rules` has an entry for the top and for each folder of `path`.
    pub fn of(path: &[&str], rules: &[Option<&Rules>]) -> Self {
        let mut found = Attributes::default();
        let top = rules.first().copied().flatten();
        for (depth, rules) in rules.iter().enumerate().rev().filter_map(|(depth, rules)| Some((depth, (*rules)?))) {
            let matching = rules.lines.iter().rev().filter(|(pattern, _)| pattern.matches(&path[depth..]));
            for (_, settings) in matching {
                found.fill(settings, top);
            }
        }
        found
    }

    /// What is met first wins, so the nearest file and the last line are read first.
    fn fill(&mut self, settings: &Settings, top: Option<&Rules>) {
        let binary = vec![("text".to_owned(), State::Unset)];
        let mut pending: Vec<_> = settings.iter().collect();
        while let Some((name, state)) = pending.pop() {
            if self.0.contains_key(name) {
                continue;
            }
            self.0.insert(name.clone(), state.clone());
            let meaning = top.and_then(|top| top.macros.get(name)).or((name == "binary").then_some(&binary));
            pending.extend(meaning.filter(|_| *state == State::Set).into_iter().flatten());
        }
    }

    /// The attribute that only git's own programs can apply, if there is one.
    pub fn obstacle(&self) -> Option<String> {
        let is_recoded = |encoding: &&str| !["utf-8", "utf8"].contains(&encoding.to_lowercase().as_str());
        let encoding = self.value("working-tree-encoding").filter(is_recoded);
        let filter = self.value("filter").map(|name| format!("filter={}", shorten(name)));
        filter.or(encoding.map(|name| format!("working-tree-encoding={}", shorten(name))))
    }

    /// `None` if a checkout writes the content as it is.
    pub fn convert(&self, content: &[u8], id: Oid) -> Option<Vec<u8>> {
        let with_id = (self.0.get("ident") == Some(&State::Set)).then(|| with_id(content, id));
        let content = with_id.as_deref().unwrap_or(content);
        let said = |name| self.0.get(name).filter(|state| **state != State::Unspecified);
        let gets_crlf = self.value("eol") == Some("crlf")
            && match said("text").or(said("crlf")) {
                Some(State::Unset) => false,
                Some(State::Value(value)) if value == "auto" => is_plain_text(content),
                _ => true,
            };
        if gets_crlf { Some(with_crlf(content)) } else { with_id }
    }

    fn value(&self, name: &str) -> Option<&str> {
        match self.0.get(name)? {
            State::Value(value) if !value.is_empty() => Some(value),
            _ => None,
        }
    }
}

impl Pattern {
    /// One without a slash matches a file's name at any depth. One that ends in a slash matches no file.
    fn new(text: &str) -> Self {
        let anywhere = (!text.contains('/')).then(|| "**".to_owned());
        Pattern(anywhere.into_iter().chain(text.strip_prefix('/').unwrap_or(text).split('/').map(as_glob)).collect())
    }

    fn matches(&self, path: &[&str]) -> bool {
        // Whether the parts so far can stand for exactly that many names.
        let mut reach: Vec<bool> = (0..=path.len()).map(|names| names == 0).collect();
        for (index, part) in self.0.iter().enumerate() {
            let Some(least) = reach.iter().position(|is_reached| *is_reached) else { return false };
            // At the end, it stands for what is inside a folder, and not for the folder.
            let least = least + usize::from(index + 1 == self.0.len());
            for names in (0..=path.len()).rev() {
                reach[names] = match part.as_str() {
                    "**" => names >= least,
                    _ => names > 0 && reach[names - 1] && glob::matches(part, path[names - 1]),
                };
            }
        }
        reach[path.len()]
    }
}

/// git's globs have escapes and classes, which Python's lack.
fn as_glob(part: &str) -> String {
    let part = CLASSES.iter().fold(part.replace("[^", "[!"), |part, (class, members)| part.replace(class, members));
    let mut glob = String::new();
    let mut letters = part.chars();
    while let Some(letter) = letters.next() {
        match (letter == '\\').then(|| letters.next()).flatten() {
            Some(magic @ ('*' | '?' | '[')) => glob.extend(['[', magic, ']']),
            escaped => glob.push(escaped.unwrap_or(letter)),
        }
    }
    glob
}

/// A pattern with spaces is quoted as in C.
fn split_pattern(line: &str) -> (String, &str) {
    let quoted = line.strip_prefix('"').and_then(unquote);
    quoted.unwrap_or_else(|| {
        let (pattern, rest) = line.split_once([' ', '\t']).unwrap_or((line, ""));
        (pattern.to_owned(), rest)
    })
}

fn unquote(mut rest: &str) -> Option<(String, &str)> {
    let mut bytes = Vec::new();
    loop {
        let (plain, special) = rest.split_at(rest.find(['"', '\\'])?);
        bytes.extend(plain.as_bytes());
        if let Some(after) = special.strip_prefix('"') {
            return Some((String::from_utf8(bytes).ok()?, after));
        }
        let (byte, length) = match *special.as_bytes().get(1)? {
            b't' => (b'\t', 2),
            b'n' => (b'\n', 2),
            byte @ (b'"' | b'\\') => (byte, 2),
            _ => (u8::from_str_radix(special.get(1..4)?, 8).ok()?, 4),
        };
        bytes.push(byte);
        rest = &special[length..];
    }
}

fn setting(word: &str) -> (String, State) {
    let (name, state) = match (word.strip_prefix('-'), word.strip_prefix('!'), word.split_once('=')) {
        (Some(name), ..) => (name, State::Unset),
        (_, Some(name), _) => (name, State::Unspecified),
        (.., Some((name, value))) => (name, State::Value(value.to_owned())),
        _ => (word, State::Set),
    };
    (name.to_owned(), state)
}

/// For `text=auto`, git leaves alone what has a carriage return, a NUL, or over one control character in 128.
fn is_plain_text(content: &[u8]) -> bool {
    let content = content.strip_suffix(b"\x1a").unwrap_or(content);
    let is_control = |byte: &&u8| byte.is_ascii_control() && !b"\x08\t\x1b\x0c\n".contains(byte);
    let controls = content.iter().filter(is_control).count();
    let line_ends = memchr::memchr_iter(b'\n', content).count();
    memchr::memchr2(b'\r', 0, content).is_none() && controls <= (content.len() - controls - line_ends) / 128
}

fn with_crlf(content: &[u8]) -> Vec<u8> {
    let mut converted = Vec::with_capacity(content.len());
    for &byte in content {
        if byte == b'\n' && converted.last() != Some(&b'\r') {
            converted.push(b'\r');
        }
        converted.push(byte);
    }
    converted
}

fn with_id(content: &[u8], id: Oid) -> Vec<u8> {
    const MARK: &[u8] = b"$Id$";
    let mut converted = Vec::new();
    let mut start = 0;
    for at in memchr::memmem::find_iter(content, MARK) {
        converted.extend([&content[start..at], format!("$Id: {id} $").as_bytes()].concat());
        start = at + MARK.len();
    }
    [&converted, &content[start..]].concat()
}
