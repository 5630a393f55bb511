//! The master's own SLS files, which are reactions and orchestrations. They come from the state tree or from a path,
//! and their templates see what those of a pillar do.

use std::sync::Arc;

use super::compilation::Compilation;
use super::environment::{Environment, File};
use super::fault::{Kind, SlsError};
use super::location::Location;
use super::run::Run;
use super::scope::Scope;
use super::{Evaluator, RenderOptions, Request, own_grains};
use crate::model::{Arena, Dict, MinionId, Packed, RelPath, Value, merge};
use crate::render::jinja::{Args, Place, SourceFile};
use crate::render::{Document, Failure};
use crate::store::pillar_errors::Report;

/// How one of the master's own SLS files is named.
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

/// Whom a template calls on.
#[derive(Clone, Copy)]
pub enum Client {
    Runner,
    Wheel,
    Minions,
}

/// What a template asked of `saltutil.runner`, `saltutil.wheel` or `saltutil.cmd`.
pub struct RunnerCall<'a> {
    pub client: Client,
    pub name: &'a str,
    pub args: Args<'a>,
    pub saltenv: Option<Value<'a>>,
    pub full_return: bool,
}

/// Serves those calls. It is passed in, since the runners are in a higher layer.
pub type Runners<'r, 'a> = dyn Fn(RunnerCall<'a>) -> Result<Value<'a>, String> + 'r;

/// A reaction or an orchestration file after its renderers have run.
pub struct RenderedSls<'a> {
    /// Its `value` is the data, which need not be a mapping.
    pub document: Document<'a>,
    pub warnings: Vec<Report>,
    /// The remote and commit, for a file from git.
    origin: Option<String>,
}

impl Evaluator {
    /// `None` if there is no such file. Has a render's budget of its own.
    pub fn render_own<'a>(
        &'a self,
        arena: &'a Arena,
        sls: &OwnSls<'_, 'a>,
        runners: &Runners<'_, 'a>,
    ) -> Result<Option<RenderedSls<'a>>, Box<Report>> {
        let name = if let Source::Sls(name) = sls.source { Some(name) } else { None };
        let fault = |failure| SlsError::new(Kind::Render, failure).about(sls.saltenv, name);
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
    /// `look` is shown the file and its origin.
    pub fn review_own(
        &self,
        arena: &Arena,
        source: Source<'_>,
        saltenv: &str,
        look: &mut dyn FnMut(SourceFile<'_>, Option<&str>),
    ) -> Result<bool, Box<Report>> {
        let fault = |failure| SlsError::new(Kind::Render, failure).about(saltenv, None);
        let run = self.own_run(arena).map_err(|cause| fault(unreadable(cause)).report(false))?;
        let outcome = self.config.limits.render_budget().run(|| {
            let tree = Environment::of_file_roots(&run, saltenv).map_err(unreadable)?;
            let file = find(&Compilation::new(&run, Vec::new(), None, None), &tree, source)?;
            if let Some(file) = &file {
                look(file.source, run.origin_of(file.source.name).as_deref());
            }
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
    pub fn own_request(&self) -> Result<Request<'_>, String> {
        let grains = self.own_grains.get_or_init(|| own_grains::gather(&self.config));
        let id = MinionId::new(&self.config.id).map_err(|error| error.to_string())?;
        Ok(Request { grains: Packed::parse(grains).unwrap_or(Packed::EMPTY_MAP), ..Request::bare(id) })
    }

    fn own_run<'a>(&'a self, arena: &'a Arena) -> Result<Run<'a>, String> {
        // The arena can hold only what borrows nothing.
        let Request { id, grains, .. } = self.own_request()?;
        let (request, render_options) = arena.hold(Arc::new((Request::bare(id), RenderOptions::default())));
        Ok(Run::new(self, arena, request, render_options).with_grains(grains))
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
        SlsError::new(Kind::Render, failure).report(false)
    }
}

fn render<'a>(run: &Run<'a>, sls: &OwnSls<'_, 'a>, runners: &Runners<'_, 'a>) -> Result<Option<Document<'a>>, Failure> {
    let tree = Environment::of_file_roots(run, sls.saltenv).map_err(unreadable)?;
    let saltenv = Some(run.arena.text(sls.saltenv));
    let mut compilation = Compilation::new(run, Environment::configured(run, sls.saltenv), saltenv, None);
    compilation.runners = Some(runners);
    compilation.has_whole_pillar = sls.pillar.is_some();
    if let Some(pillar) = sls.pillar {
        compilation.pillar.set(pillar);
    }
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
