//! Jinja 3.1 as Salt runs it, evaluated over Python's values in the request's arena.

mod args;
mod output;
mod syntax;

use std::time::SystemTime;

pub use args::Args;
pub use output::Output;
pub use syntax::Syntax;

use crate::model::budget::Abort;
use crate::model::cache::{Cache, Usage};
use crate::model::{Arena, Dict, RelPath, Value};

#[derive(Clone, Copy, Debug)]
pub struct SourceFile<'a> {
    /// As errors show it.
    pub name: &'a str,
    pub text: &'a str,
}

#[derive(Clone, Copy, Debug)]
pub struct Place<'a> {
    pub file: SourceFile<'a>,
    /// Counted from 1.
    pub line: u32,
}

#[derive(Debug)]
pub struct Error<'a> {
    pub cause: String,
    pub place: Place<'a>,
    /// The includes, imports and macro calls that led there, outermost first.
    pub chain: Vec<Place<'a>>,
    pub abort: Option<Abort>,
}

/// All that a template may ask of the world.
pub trait Outside<'a> {
    fn load(&self, path: &RelPath) -> Result<Option<SourceFile<'a>>, String>;
    /// The functions of the `salt` object, such as `grains.get`.
    fn function_names(&self) -> &[&'static str];
    /// May call [`render`] again.
    fn call(&self, function: &str, args: Args<'a>) -> Result<Value<'a>, String>;
    /// A global that is costly to make, such as `opts`. Once given, it is kept for that render.
    fn lazy_global(&self, name: &str) -> Option<Value<'a>>;
    fn now(&self) -> SystemTime;
    fn warn(&self, message: &str);
}

#[derive(Clone, Copy)]
pub struct Options<'s> {
    pub syntax: &'s Syntax,
    /// False with `allow_undefined`.
    pub strict: bool,
    /// False gives a plain Jinja environment, as Salt's `pillar/stack.py` makes, with `__salt__` for `salt`.
    pub salt_extensions: bool,
}

/// Parsed templates, by their options and text.
pub struct Templates(Cache<()>);

impl Templates {
    pub fn new(limit_bytes: usize) -> Self {
        Templates(Cache::new(limit_bytes))
    }

    pub fn usage(&self) -> Usage {
        self.0.usage()
    }
}

/// `variables` are globals, which imported files see too.
pub fn render<'a>(
    _arena: &'a Arena,
    _templates: &Templates,
    _outside: &dyn Outside<'a>,
    file: SourceFile<'a>,
    _options: &Options<'_>,
    _variables: &'a Dict<'a>,
) -> Result<Output<'a>, Error<'a>> {
    if ["{{", "{%", "{#"].iter().any(|start| file.text.contains(start)) {
        let cause = "Jinja tags are not evaluated yet".to_owned();
        return Err(Error { cause, place: Place { file, line: 1 }, chain: Vec::new(), abort: None });
    }
    Ok(Output::verbatim(file))
}
