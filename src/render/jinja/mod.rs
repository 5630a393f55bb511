//! Jinja 3.1 as Salt runs it, evaluated over Python's values in the request's arena.
//!
//! In Salt 3007: `salt.utils.templates.render_jinja_tmpl`.

mod args;
mod compile;
mod filters;
mod outline;
mod output;
pub mod python;
mod run;
mod syntax;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::SystemTime;

pub use args::Args;
#[cfg(any(test, fuzzing))]
pub use filters::names as filter_names;
pub use filters::{OF_PYTHON as FILTERS_OF_PYTHON, encodings, network, pprint_indented, wrap};
pub use outline::{Branch, Import, Others, Outline, Sketch, holes_as_glob};
pub use output::Output;
pub use syntax::Syntax;

use compile::ast::Template;
use run::Engine;
use syntax::Header;

use crate::model::budget::{self, Abort};
use crate::model::{Arena, Dict, RelPath, Value, json};
use crate::util::cache::Cache;
use crate::yaml::Documents;

/// A failure is only its cause: the engine knows where it was.
type Outcome<T> = Result<T, String>;

/// A template's name and text.
#[derive(Clone, Copy, Debug)]
pub struct SourceFile<'a> {
    /// As errors show it.
    pub name: &'a str,
    pub text: &'a str,
}

/// A line of a template.
#[derive(Clone, Copy, Debug)]
pub struct Place<'a> {
    pub file: SourceFile<'a>,
    /// Counted from 1.
    pub line: u32,
}

/// Why a template did not render, and where.
#[derive(Debug)]
pub struct Error<'a> {
    pub cause: String,
    pub place: Place<'a>,
    /// The includes, imports and macro calls that led there, outermost first.
    pub chain: Vec<Place<'a>>,
    pub abort: Option<Abort>,
    /// The template includes, imports or extends a file that the host does not have.
    pub is_missing_file: bool,
}

/// All that a template may ask of the world.
pub trait TemplateHost<'a> {
    fn load(&self, path: &RelPath) -> Result<Option<SourceFile<'a>>, String>;
    fn load_absolute(&self, path: &str) -> Result<Option<SourceFile<'a>>, String> {
        Err(format!("'{}' is an absolute path, which cannot be read from here", crate::model::text::shorten(path)))
    }
    /// The functions of the `salt` object, such as `grains.get`.
    fn function_names(&self) -> &[&'static str];
    /// Is told where the template stands before each `lacks`, `filter` and `call`.
    fn note_place(&self, _: Place<'a>) {}
    /// Why there is no function or module of a name that is not among those, unless there is one after all.
    fn lacks(&self, name: &str) -> Result<Option<String>, String> {
        Ok(Some(format!("the function '{}' is not available", crate::model::text::shorten(name))))
    }
    /// One of Salt's filters that is not built in.
    fn filter(&self, name: &str, _: Args<'a>) -> Result<Value<'a>, String> {
        Err(format!("the filter '{name}' is not supported"))
    }
    /// May call [`render`] again.
    fn call(&self, function: &str, args: Args<'a>) -> Result<Value<'a>, String>;
    /// A global that is costly to make, such as `opts`. Once given, it is kept for that render.
    fn lazy_global(&self, name: &str) -> Option<Value<'a>>;
    fn now(&self) -> SystemTime;
    fn warn(&self, message: &str);
}

/// How a template is read and run.
#[derive(Clone, Copy)]
pub struct Options<'s> {
    pub syntax: &'s Syntax,
    /// False with `allow_undefined`.
    pub strict: bool,
    /// False gives a plain Jinja environment, as Salt's `pillar/stack.py` makes, with `__salt__` for `salt`.
    pub salt_extensions: bool,
}

/// What is kept of parsing.
pub struct Templates {
    /// By their options and text.
    parsed: Cache<Arc<Template>>,
    /// The YAML that templates import or make.
    pub documents: Documents,
}

impl Templates {
    pub fn new(template_bytes: usize, yaml_bytes: usize) -> Self {
        Templates { parsed: Cache::new("template", template_bytes), documents: Documents::new(yaml_bytes) }
    }
}

/// `variables` are globals, which imported files see too.
pub fn render<'a>(
    arena: &'a Arena,
    templates: &Templates,
    host: &dyn TemplateHost<'a>,
    file: SourceFile<'a>,
    options: &Options<'_>,
    variables: &'a Dict<'a>,
) -> Result<Output<'a>, Error<'a>> {
    let header = Header::of(file.text).filter(|_| options.salt_extensions);
    if header.is_none() && options.salt_extensions && options.syntax.leaves_alone(file.text) {
        return Ok(Output::verbatim(file));
    }
    let failure = |cause, line, abort| Error {
        cause,
        place: Place { file, line },
        chain: Vec::new(),
        abort,
        is_missing_file: false,
    };
    let aborted = |abort: Abort| failure(abort.to_string(), 1, Some(abort));
    let own_syntax = match &header {
        Some(header) => {
            budget::catch(|| header_syntax(arena, &|message| host.warn(message), file, header, options.syntax))
                .map_err(aborted)?
                .map_err(|cause| failure(cause, header.line, None))?
        }
        None => None,
    };
    let options = Options { syntax: own_syntax.as_ref().unwrap_or(options.syntax), ..*options };
    let header = header.filter(|_| own_syntax.is_some());
    let start = || Engine::new(arena, templates, host, options, variables, file, header.as_ref().map(|h| h.line));
    let engine = budget::catch(start).map_err(aborted)?;
    match budget::catch(|| engine.render(header.map_or(file.text, |header| arena.text(&header.around.concat())))) {
        Ok(Ok(output)) => Ok(output),
        Ok(Err(cause)) | Err(Abort::Unusable(cause)) => Err(engine.error(cause, None)),
        Err(abort) => Err(engine.error(abort.to_string(), Some(abort))),
    }
}

/// Only parses.
pub fn outline<'a>(arena: &'a Arena, file: SourceFile<'a>, options: &Options<'_>) -> Result<Outline<'a>, Error<'a>> {
    let failure = |cause, place| Error { cause, place, chain: Vec::new(), abort: None, is_missing_file: false };
    let header = Header::of(file.text);
    let own_syntax = header.as_ref().map(|header| {
        let own = header_syntax(arena, &|_| {}, file, header, options.syntax);
        own.map_err(|cause| failure(cause, Place { file, line: header.line }))
    });
    let own_syntax = own_syntax.transpose()?.flatten();
    let header = header.filter(|_| own_syntax.is_some());
    let origin = arena.alloc(output::Origin { file, header_line: header.as_ref().map(|header| header.line) });
    let text = header.map_or(file.text, |header| arena.text(&header.around.concat()));
    let compiled =
        compile::compile(text, &Options { syntax: own_syntax.as_ref().unwrap_or(options.syntax), ..*options });
    let (template, _) = compiled.map_err(|compile::SyntaxError { cause, line }| failure(cause, origin.place(line)))?;
    Ok(Outline { arena, template: arena.hold(Arc::new(template)), origin })
}

/// `None` for a header that Salt would take for an ordinary comment.
fn header_syntax<'a>(
    arena: &'a Arena,
    warn: &dyn Fn(&str),
    file: SourceFile<'a>,
    header: &Header<'_>,
    site: &Syntax,
) -> Outcome<Option<Syntax>> {
    let warn = |problem: &str| warn(&format!("{}:{}: {problem}", file.name, header.line));
    let Ok(Value::Dict(settings)) = json::parse(arena, header.json) else {
        warn("the #jinja2: line is ignored, as it does not hold a JSON object");
        return Ok(None);
    };
    let mut syntax = site.clone();
    for (key, value) in settings.iter() {
        let key = key.as_str().unwrap_or_default();
        match syntax.set(key, value) {
            Err(problem) if !Syntax::knows(key) => warn(&problem),
            outcome => outcome?,
        }
    }
    Ok(Some(syntax))
}
