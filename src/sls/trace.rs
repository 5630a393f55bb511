//! What a render did, kept only when a command asks: targets, files, and who set each key.

use std::fmt;
use std::rc::Rc;
use std::time::Duration;

use crate::model::pack::Map;
use crate::model::{Arena, Dict, Value, lookup};
use crate::python;
use crate::render::{Document, Spot};

/// The record of one render, in the order in which things happened.
#[derive(Default)]
pub struct Trace<'a> {
    pub targets: Vec<TargetSeen>,
    pub files: Vec<FileRead>,
    /// All data that went into the pillar, in the order in which later wins.
    pub layers: Vec<Layer<'a>>,
    pub python: Vec<PythonCall>,
}

/// One request that a render sent to Python.
pub struct PythonCall {
    pub callee: Callee,
    pub spot: Spot,
    pub time: Duration,
}

/// What Python was asked for. It prints as `function vault.read_secret`.
pub struct Callee {
    pub kind: CallKind,
    pub name: String,
}

/// The kinds of thing that a render can ask of Python.
#[derive(Clone, Copy, PartialEq)]
pub enum CallKind {
    Function,
    Filter,
    Renderer,
    /// An `ext_pillar` module.
    Source,
    /// Only the question whether a function or a module exists.
    Lookup,
}

impl CallKind {
    pub fn of(self, name: &str) -> Callee {
        Callee { kind: self, name: name.to_owned() }
    }
}

impl Callee {
    /// The start of the request to the Python worker, to which the caller adds the arguments.
    pub fn request(&self) -> Map {
        let request = match self.kind {
            CallKind::Function => "function",
            CallKind::Filter => "filter",
            CallKind::Renderer => "render",
            CallKind::Source => "source",
            CallKind::Lookup => "has_function",
        };
        python::call(request).with("name", &self.name)
    }
}

impl fmt::Display for Callee {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            CallKind::Function => "function",
            CallKind::Filter => "filter",
            CallKind::Renderer => "renderer",
            CallKind::Source => "ext_pillar",
            CallKind::Lookup => "look-up of",
        };
        write!(out, "{kind} {}", self.name)
    }
}

/// A target of a top file, and whether the minion matched it.
pub struct TargetSeen {
    pub env: String,
    pub target: String,
    pub matcher: String,
    pub names: Vec<String>,
    pub matched: bool,
    pub spot: Spot,
}

/// A file that the render read.
pub struct FileRead {
    pub spot: Spot,
    /// `None` for an import, whose time counts towards the file that imports it.
    pub render: Option<Render>,
}

/// As which SLS a file was rendered, and how long that took.
pub struct Render {
    pub env: String,
    /// Empty for a top file.
    pub sls: String,
    pub time: Duration,
}

/// The data that one file or source added to the pillar.
pub struct Layer<'a> {
    /// The keys that includes have nested the data under.
    prefix: Vec<&'a str>,
    data: Value<'a>,
    document: Option<Rc<Document<'a>>>,
    spot: Spot,
}

/// What one layer says about a key.
pub struct Setting<'a> {
    pub spot: Spot,
    pub value: Value<'a>,
    /// How many parts of the key lead to `value`. Fewer than all, if it replaces a mapping above the key.
    pub depth: usize,
}

impl Trace<'_> {
    pub fn note_read(&mut self, path: &str, origin: Option<&str>) {
        let spot = Spot { path: path.to_owned(), origin: origin.map(str::to_owned), ..Spot::default() };
        self.files.push(FileRead { spot, render: None });
    }

    pub fn note_render(&mut self, path: &str, env: &str, sls: &str, time: Duration) {
        if let Some(file) = self.files.iter_mut().rfind(|file| file.spot.path == path && file.render.is_none()) {
            file.render = Some(Render { env: env.to_owned(), sls: sls.to_owned(), time });
        }
    }
}

impl<'a> Layer<'a> {
    pub fn of(document: &Rc<Document<'a>>, origin: Option<String>) -> Self {
        let spot = Spot { path: document.file.name.to_owned(), origin, ..Spot::default() };
        Layer { prefix: Vec::new(), data: document.value, document: Some(document.clone()), spot }
    }

    pub fn named(data: &'a Dict<'a>, source: &str) -> Self {
        let spot = Spot { path: source.to_owned(), ..Spot::default() };
        Layer { prefix: Vec::new(), data: data.into(), document: None, spot }
    }

    pub fn nest(&mut self, keys: impl Iterator<Item = &'a str>) {
        self.prefix.splice(..0, keys);
    }

    /// The deepest value that this layer has on the way to `key`, if it has the key's first part.
    pub fn setting(&self, arena: &'a Arena, key: &[&str]) -> Option<Setting<'a>> {
        let mut value = self.prefix.iter().rfold(self.data, |inner, &part| arena.dict([(part, inner)]).into());
        let mut spot = self.spot.clone();
        let mut depth = 0;
        while let Some(inner) = key.get(depth).and_then(|part| lookup::step(value, part)) {
            let written =
                value.as_dict().and_then(|dict| Some((dict, dict.keys().find(|other| names(*other, key[depth]))?)));
            let place = self.document.as_ref().filter(|_| depth >= self.prefix.len()).zip(written);
            if let Some(place) = place.and_then(|(document, (dict, key))| document.place_of_key(dict, key)) {
                spot = Spot { origin: spot.origin, ..place.into() };
            }
            (value, depth) = (inner, depth + 1);
        }
        (depth > 0).then_some(Setting { spot, value, depth })
    }
}

fn names(key: Value<'_>, part: &str) -> bool {
    key.as_str().map_or_else(|| key.to_string().eq_ignore_ascii_case(part), |key| key == part)
}
