//! The master's own SLS files, which are reactions and orchestrations. They come from the state tree or from a path,
//! and their templates see what those of a pillar do.

use std::sync::{Arc, LazyLock};

use super::compilation::Compilation;
use super::environment::{Environment, File};
use super::fault::{Fault, Kind};
use super::location::Location;
use super::run::Run;
use super::scope::Scope;
use super::{Lens, Pillars, Request};
use crate::model::pack::Map;
use crate::model::{Arena, Dict, MinionId, Packed, RelPath, Value, merge};
use crate::render::jinja::{Args, Place};
use crate::render::{Document, Failure};
use crate::store::pillar_errors::Report;

/// No minion reports on the master's host, so these are all of its grains, beside `id`.
static GRAINS: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let host = rustix::system::uname();
    let [name, kernel, release, machine] =
        [host.nodename(), host.sysname(), host.release(), host.machine()].map(|text| text.to_string_lossy());
    let grains = Map::new().with("nodename", &*name).with("host", name.split('.').next().unwrap_or_default());
    grains.with("kernel", &*kernel).with("kernelrelease", &*release).with("cpuarch", &*machine).finish()
});

#[derive(Clone, Copy, Debug)]
pub enum Source<'s> {
    /// A dotted name in the state tree, such as `orch.release`. Templates see it as `sls`.
    Sls(&'s str),
    /// A path in the state tree: what follows `salt://`.
    Served(&'s str),
    /// A path on the master's disk. Its imports come from the state tree.
    Path(&'s str),
}

/// One file to render.
pub struct OwnSls<'s, 'a> {
    pub source: Source<'s>,
    pub saltenv: &'s str,
    /// What `pillar` and `salt['pillar.get']` give.
    pub pillar: Option<&'a Dict<'a>>,
    /// More variables, such as `tag` and `data`. One named `opts` holds changes to the master's options.
    pub variables: Option<&'a Dict<'a>>,
}

/// What a template asked of `saltutil.runner`.
pub struct RunnerCall<'a> {
    pub name: &'a str,
    pub args: Args<'a>,
    pub saltenv: Option<Value<'a>>,
    pub full_return: bool,
}

pub type Runners<'r, 'a> = dyn Fn(RunnerCall<'a>) -> Result<Value<'a>, String> + 'r;

pub struct RenderedSls<'a> {
    /// Its `value` is the data, which need not be a mapping.
    pub document: Document<'a>,
    pub warnings: Vec<Report>,
    /// The remote and commit, for a file from git.
    origin: Option<String>,
}

impl Pillars {
    /// `None` if there is no such file. Has a render's budget of its own.
    pub fn render_own<'a>(
        &'a self,
        arena: &'a Arena,
        sls: &OwnSls<'_, 'a>,
        runners: &Runners<'_, 'a>,
    ) -> Result<Option<RenderedSls<'a>>, Box<Report>> {
        let name = if let Source::Sls(name) = sls.source { Some(name) } else { None };
        let fault = |failure| Fault::new(Kind::Render, failure).about(sls.saltenv, name);
        let run = self.own_run(arena).map_err(|cause| fault(Failure::new("read", cause)).report(false))?;
        let outcome = self.config.limits.render_budget().run(|| render(&run, sls, runners));
        match outcome.unwrap_or_else(|abort| Err(Failure::new("compile", abort.to_string()))) {
            Ok(document) => Ok(document.map(|document| RenderedSls {
                origin: run.origin_of(document.file.name),
                warnings: run.take_warnings(),
                document,
            })),
            Err(failure) => Err(Box::new(run.report(fault(failure)))),
        }
    }

    /// Whether there is such a file. Checks its `#!` line and its Jinja syntax, and runs nothing.
    pub fn review_own(&self, arena: &Arena, source: Source<'_>, saltenv: &str) -> Result<bool, Box<Report>> {
        let fault = |failure| Fault::new(Kind::Render, failure).about(saltenv, None);
        let run = self.own_run(arena).map_err(|cause| fault(unreadable(cause)).report(false))?;
        let outcome = self.config.limits.render_budget().run(|| {
            let tree = Environment::of_file_roots(&run, saltenv).map_err(unreadable)?;
            let file = find(&Compilation::new(&run, Vec::new(), None, None), &tree, source)?;
            let is_sls = matches!(source, Source::Sls(_));
            file.map_or(Ok(false), |file| self.renderers.review(file.source, is_sls).map(|()| true))
        });
        let outcome = outcome.unwrap_or_else(|abort| Err(Failure::new("compile", abort.to_string())));
        outcome.map_err(|failure| Box::new(run.report(fault(failure))))
    }

    /// The dotted names in the state tree that match a glob, sorted.
    pub fn own_sls_matching(&self, arena: &Arena, saltenv: &str, pattern: &str) -> Result<Vec<String>, String> {
        let run = self.own_run(arena)?;
        Environment::of_file_roots(&run, saltenv)?.sls_matching(&run, pattern)
    }

    /// The paths on the master's disk that match a shell pattern, sorted.
    pub fn own_paths_matching(&self, arena: &Arena, pattern: &str) -> Result<Vec<String>, String> {
        let run = self.own_run(arena)?;
        let compilation = Compilation::new(&run, Vec::new(), None, None);
        Ok(Location::glob(&compilation, pattern)?.into_iter().map(|found| found.path).collect())
    }

    /// For the master's own pillar.
    pub fn own_request(&self) -> Result<Request<'static>, String> {
        Ok(Request {
            id: MinionId::new(&self.config.id).map_err(|error| error.to_string())?,
            grains: Packed::parse(&GRAINS).unwrap_or(Packed::EMPTY_MAP),
            saltenv: None,
            pillarenv: None,
            overrides: None,
            extra: None,
            ext: false,
        })
    }

    fn own_run<'a>(&'a self, arena: &'a Arena) -> Result<Run<'a>, String> {
        let (request, lens) = arena.hold(Arc::new((self.own_request()?, Lens::default())));
        Ok(Run::new(self, arena, request, lens))
    }
}

impl RenderedSls<'_> {
    /// A fault in the data, placed at the first line that has `word`, such as an ID. `stage` names the step that found it.
    pub fn blame(&self, stage: &'static str, word: &str, cause: impl Into<String>) -> Report {
        let place = Some(word).filter(|word| !word.is_empty()).and_then(|word| self.document.place_of_word(word));
        self.report(stage, place, cause.into())
    }

    /// The same, placed by an offset in the document's `text`.
    pub fn blame_at(&self, stage: &'static str, offset: usize, cause: impl Into<String>) -> Report {
        self.report(stage, Some(self.document.place_of(offset)), cause.into())
    }

    fn report(&self, stage: &'static str, place: Option<Place<'_>>, cause: String) -> Report {
        let mut failure = self.document.blame(Failure::new(stage, cause), place).masked(str::to_owned);
        for spot in failure.spot.iter_mut().filter(|spot| spot.path == self.document.file.name) {
            spot.origin.clone_from(&self.origin);
        }
        Fault::new(Kind::Render, failure).report(false)
    }
}

fn render<'a>(run: &Run<'a>, sls: &OwnSls<'_, 'a>, runners: &Runners<'_, 'a>) -> Result<Option<Document<'a>>, Failure> {
    let tree = Environment::of_file_roots(run, sls.saltenv).map_err(unreadable)?;
    let saltenv = Some(run.arena.text(sls.saltenv));
    let mut compilation = Compilation::new(run, Environment::configured(run, sls.saltenv), saltenv, None);
    compilation.runners = Some(runners);
    sls.pillar.into_iter().for_each(|pillar| compilation.pillar.set(pillar));
    let Some(file) = find(&compilation, &tree, sls.source)? else { return Ok(None) };
    let name = if let Source::Sls(name) = sls.source { name } else { "" };
    let scope = Scope::new(&compilation, Some(&tree), file.source);
    let given = sls.variables.map(|given| merge::shallow_copy(run.arena, given));
    if let Some(Value::Dict(changes)) = given.and_then(|given| given.remove("opts")) {
        compilation.opts().update(changes);
    }
    let variables = scope.variables(name, Some(file.absolute), given)?;
    scope.render(&run.config.pillar.renderer, variables, !name.is_empty()).map(Some)
}

fn find<'a>(
    compilation: &Compilation<'_, 'a>,
    tree: &Environment,
    source: Source<'_>,
) -> Result<Option<File<'a>>, Failure> {
    match source {
        Source::Sls(name) => tree.read_sls(compilation.run, name),
        Source::Served(path) => {
            tree.read(compilation.run, &RelPath::new(path).map_err(|error| unreadable(error.to_string()))?)
        }
        Source::Path(path) => {
            let source = Location::new(compilation, path).map_err(unreadable)?.source_if_any()?;
            Ok(source.map(|source| File { source, relative: source.name, absolute: source.name }))
        }
    }
}

fn unreadable(cause: String) -> Failure {
    Failure::new("read", cause)
}
