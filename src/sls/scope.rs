//! What one template sees: its variables, the files that it may import and the functions that it may call.
//!
//! In Salt 3007: `salt.utils.templates.generate_sls_context`, `salt.utils.jinja.SaltCacheLoader`.

use std::cell::{Cell, RefCell};
use std::time::SystemTime;

use foldhash::HashMap;

use super::compilation::Compilation;
use super::environment::Environment;
use super::functions;
use super::location::{Location, Node};
use super::run::Run;
use super::trace::CallKind;
use crate::config::barred;
use crate::model::budget::{self, Abort};
use crate::model::text::{WITHOUT_PYTHON, shorten, suggestion};
use crate::model::{Arena, Dict, RelPath, Value};
use crate::render::jinja::{Args, Output, Place, SourceFile, TemplateHost};
use crate::render::{Document, Failure, FailureKind, Job, RenderContext};

/// In a larger file, the key that a fault is about is found by a search for its name.
const LARGE_FILE_BYTES: usize = 16 << 10;

/// Salt passes these itself, so `defaults` that name one make its call fail.
const RESERVED: [&str; 6] = ["salt", "grains", "opts", "pillar", "saltenv", "sls"];

/// The host of one template, through which Jinja loads files and calls functions.
pub struct Scope<'s, 'a> {
    pub compilation: &'s Compilation<'s, 'a>,
    pub run: &'s Run<'a>,
    pub arena: &'a Arena,
    /// Where imports are looked for.
    pub environment: Option<&'s Environment>,
    pub file: SourceFile<'a>,
    /// The limit that ended a render which this one called for.
    pub inner_abort: Cell<Option<Abort>>,
    /// The file that a template last asked for, if there is none such.
    missed: Cell<Option<RelPath>>,
    /// Where a template last asked for something.
    pub place: Cell<Place<'a>>,
    /// Stands for what Jinja would make of the file.
    pub sketch: Option<Output<'a>>,
    /// The names that Python was asked about, with why it lacks them.
    looked_up: RefCell<HashMap<String, Option<String>>>,
}

impl<'s, 'a> Scope<'s, 'a> {
    pub fn new(
        compilation: &'s Compilation<'s, 'a>,
        environment: Option<&'s Environment>,
        file: SourceFile<'a>,
    ) -> Self {
        Scope {
            compilation,
            run: compilation.run,
            arena: compilation.run.arena,
            environment,
            file,
            inner_abort: Cell::new(None),
            missed: Cell::new(None),
            place: Cell::new(Place { file, line: 1 }),
            sketch: None,
            looked_up: RefCell::default(),
        }
    }

    /// `path` is the file's absolute path, and `given` what an include's `defaults` or a caller adds.
    pub fn variables(
        &self,
        sls: &str,
        path: Option<&'a str>,
        given: Option<&'a Dict<'a>>,
    ) -> Result<&'a Dict<'a>, Failure> {
        let arena = self.arena;
        let variables = self.arena.empty_dict();
        let stem = sls.replace('.', "/");
        let within = |path: &'a str| {
            let mut endings = [".sls", "/init.sls"].into_iter();
            let ending = endings.find(|end| path.strip_suffix(end).is_some_and(|rest| rest.ends_with(&stem)));
            match ending {
                _ if sls.is_empty() => path.rsplit('/').next().unwrap_or(path),
                Some(ending) => &path[path.len() - stem.len() - ending.len()..],
                None => path,
            }
        };
        let file = path.map(within);
        let folder =
            file.map_or_else(|| arena.text(&stem), |file| file.rsplit_once('/').map_or("", |(folder, _)| folder));
        let joined =
            |separator| if folder.contains('/') { arena.str(folder.replace('/', separator)) } else { folder.into() };
        let dotted = joined(".");
        variables.reserve(12);
        let add = |name: &'a str, value| variables.push_new(name.into(), value);
        add("grains", self.compilation.template_grains().into());
        add("pillar", self.compilation.pillar.get().into());
        add("saltenv", arena.str(self.environment.map_or("base", |environment| &environment.name)));
        add("sls", arena.str(sls));
        if let (Some(path), Some(file)) = (path, file) {
            add("tplpath", path.into());
            add("tplfile", file.into());
            add("tpldir", if folder.is_empty() { "." } else { folder }.into());
            add("tpldot", dotted);
        }
        add("slspath", folder.into());
        add("slsdotpath", dotted);
        add("slscolonpath", joined(":"));
        add("sls_path", joined("_"));

        let Some(given) = given else { return Ok(variables) };
        if let Some(name) = RESERVED.iter().find(|name| given.field(name).is_some()) {
            let cause = format!("'{name}' is a variable of Salt's own and cannot be given a value");
            return Err(Failure::new("include", cause).in_file(self.file.name));
        }
        for (name, value) in given.iter().filter(|(name, _)| !matches!(name.as_str(), Some("env" | "context"))) {
            variables.insert(name, value);
        }
        if let Some(context) = given.field("context").and_then(Value::as_dict) {
            variables.update(context);
        }
        Ok(variables)
    }

    /// `default` is the pipeline of a file without a `#!` line.
    pub fn render(&self, default: &str, variables: &'a Dict<'a>, is_sls: bool) -> Result<Document<'a>, Failure> {
        let sees_secrets = self.run.secrets.count() > 0 && !self.compilation.pillar.get().is_empty();
        let traced = self.run.render_options.traced;
        let locates_keys =
            traced && (self.run.render_options.locates_all_keys || self.file.text.len() < LARGE_FILE_BYTES);
        let Scope { file, sketch, .. } = *self;
        let job = Job {
            file,
            sketch,
            default,
            outside: self,
            foreign: self,
            variables,
            is_sls,
            sees_secrets,
            traced,
            locates_keys,
        };
        self.run
            .evaluator
            .renderers
            .render(self.run, &job)
            .map_err(|failure| self.with_inner_abort(self.with_near_file(failure)))
    }

    fn with_near_file(&self, mut failure: Failure) -> Failure {
        if let Some((missed, environment)) = self.missed.take().zip(self.environment)
            && failure.abort.is_none()
            && failure.kind == FailureKind::MissingFile
        {
            failure.cause += &suggestion(missed.as_str(), environment.paths());
        }
        failure
    }

    /// Adds the limit that ended a nested render, which reached the template only as the text of an error.
    pub fn with_inner_abort(&self, failure: Failure) -> Failure {
        match self.inner_abort.take() {
            Some(abort) if failure.abort.is_none() => {
                Failure { kind: FailureKind::NestedAbort, abort: Some(abort), ..failure }
            }
            _ => failure,
        }
    }
}

impl<'a> TemplateHost<'a> for Scope<'_, 'a> {
    fn load(&self, path: &RelPath) -> Result<Option<SourceFile<'a>>, String> {
        let Some(environment) = self.environment else { return Ok(None) };
        let file = environment.read(self.run, path).map_err(|failure| failure.headline())?;
        self.missed.set(file.is_none().then(|| path.clone()));
        Ok(file.map(|file| file.source))
    }

    fn load_absolute(&self, path: &str) -> Result<Option<SourceFile<'a>>, String> {
        let location = Location::new(self.compilation, path)?;
        let is_file = location.node()? == Some(Node::File);
        is_file.then(|| location.read_source().map_err(|failure| failure.headline())).transpose()
    }

    fn function_names(&self) -> &[&'static str] {
        &self.run.evaluator.function_names
    }

    fn note_place(&self, place: Place<'a>) {
        self.place.set(place);
    }

    fn lacks(&self, name: &str) -> Result<Option<String>, String> {
        if let Err(cause) = self.run.config.barred.check(barred::Kind::Module, name) {
            return Ok(Some(cause));
        }
        if !self.run.evaluator.python.is_on() {
            let kind = if name.contains('.') { "function" } else { "module" };
            return Ok(Some(format!("the {kind} '{}' {WITHOUT_PYTHON}", shorten(name))));
        }
        if let Some(lack) = self.looked_up.borrow().get(name) {
            return Ok(lack.clone());
        }
        let lack = self.python_lacks(name)?;
        budget::take(name.len() + lack.as_ref().map_or(0, String::len));
        self.looked_up.borrow_mut().insert(name.into(), lack.clone());
        Ok(lack)
    }

    fn filter(&self, name: &str, args: Args<'a>) -> Result<Value<'a>, String> {
        match self.run.evaluator.python.is_on() {
            true => self.call_python(CallKind::Filter, name, args),
            false => Err(format!("the filter '{name}' {WITHOUT_PYTHON}")),
        }
    }

    fn call(&self, function: &str, args: Args<'a>) -> Result<Value<'a>, String> {
        functions::call(self, function, args).map_err(|error| error.message_for(function))
    }

    fn lazy_global(&self, name: &str) -> Option<Value<'a>> {
        match name {
            "opts" => Some(self.compilation.opts().into()),
            "proxy" => Some(self.arena.empty_dict().into()),
            _ => None,
        }
    }

    fn now(&self) -> SystemTime {
        SystemTime::now()
    }

    fn warn(&self, message: &str) {
        self.run.caution(Failure::new("jinja", message).in_file(self.file.name));
    }
}
