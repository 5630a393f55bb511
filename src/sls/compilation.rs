//! Top files and SLS files over one set of roots: those of `pillar_roots`, or those of one git remote.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;
use std::time::Instant;

use super::environment::{Environment, File};
use super::fault::{Kind, SlsError};
use super::own_sls::Runners;
use super::run::Run;
use super::scope::Scope;
use crate::model::target::Subject;
use crate::model::{Dict, Value, merge};
use crate::render::{Document, Failure};

/// What the files of one set of roots share while they render: the environments, the grains and the pillar so far.
pub struct Compilation<'r, 'a> {
    pub run: &'r Run<'a>,
    pub environments: Vec<Environment>,
    pub saltenv: Option<&'a str>,
    pub pillarenv: Option<&'a str>,
    pub is_git: bool,
    /// What templates and matchers take for the pillar: empty, but with `ext_pillar_first`.
    pub pillar: Cell<&'a Dict<'a>>,
    /// `pillar` is finished, as in an orchestration.
    pub has_whole_pillar: bool,
    /// Only the master's own SLS files reach every runner.
    pub runners: Option<&'r Runners<'r, 'a>>,
    grains: OnceCell<&'a Dict<'a>>,
    template_grains: OnceCell<&'a Dict<'a>>,
    opts: OnceCell<&'a Dict<'a>>,
}

impl<'r, 'a> Compilation<'r, 'a> {
    pub fn new(
        run: &'r Run<'a>,
        environments: Vec<Environment>,
        saltenv: Option<&'a str>,
        pillarenv: Option<&'a str>,
    ) -> Self {
        Compilation {
            run,
            environments,
            saltenv,
            pillarenv,
            is_git: false,
            pillar: Cell::new(run.arena.empty_dict()),
            has_whole_pillar: false,
            runners: None,
            grains: OnceCell::new(),
            template_grains: OnceCell::new(),
            opts: OnceCell::new(),
        }
    }

    pub fn for_remote(run: &'r Run<'a>, environment: Environment, pillarenv: Option<&'a str>) -> Self {
        let saltenv = run.arena.text(&environment.name);
        Compilation { is_git: true, ..Compilation::new(run, vec![environment], Some(saltenv), pillarenv) }
    }

    pub fn environment(&self, name: &str) -> Option<&Environment> {
        self.environments.iter().find(|environment| environment.name == name)
    }

    /// As functions and matchers see them.
    pub fn grains(&self) -> &'a Dict<'a> {
        self.grains.get_or_init(|| self.run.grains())
    }

    /// Templates have a copy of their own, so a change that one makes is seen by later templates only.
    pub fn template_grains(&self) -> &'a Dict<'a> {
        self.template_grains.get_or_init(|| self.run.grains())
    }

    pub fn subject(&self) -> Subject<'a, 'a> {
        Subject {
            id: self.run.request.id.as_str(),
            grains: self.grains().into(),
            pillar: self.pillar.get().into(),
            nodegroups: &self.run.config.nodegroups,
        }
    }

    pub fn opts(&self) -> &'a Dict<'a> {
        self.opts.get_or_init(|| {
            let arena = self.run.arena;
            let id = self.run.request.id.as_str();
            let opts = self.run.config.usable_opts(arena);
            let roots = self.environments.iter().map(|environment| {
                (arena.str(&environment.name), arena.strs(environment.roots.iter().map(|root| &root.path)))
            });
            opts.update(arena.dict([
                ("pillar_roots", arena.dict(roots).into()),
                ("file_client", "local".into()),
                ("grains", self.template_grains().into()),
                ("saltenv", self.saltenv.into()),
                ("pillarenv", self.pillarenv.into()),
                ("id", id.into()),
                ("minion_id", id.into()),
            ]));
            if self.is_git {
                opts.insert("__git_pillar", true.into());
            }
            opts
        })
    }

    /// Renders a top file, for which `sls` is empty, or an SLS.
    pub fn render(
        &self,
        environment: &Environment,
        sls: &str,
        file: File<'a>,
        defaults: Option<&'a Dict<'a>>,
    ) -> Result<Rc<Document<'a>>, Failure> {
        let scope = Scope::new(self, Some(environment), file.source);
        let variables = scope.variables(sls, Some(file.absolute), defaults)?;
        let started = self.run.render_options.traced.then(Instant::now);
        let document = scope.render(&self.run.config.pillar.renderer, variables, !sls.is_empty());
        if let Some(started) = started {
            self.run.observe(|trace| trace.note_render(file.source.name, &environment.name, sls, started.elapsed()));
        }
        document.map(Rc::new)
    }

    pub fn add_master_options(&self, pillar: &'a Dict<'a>) {
        if self.run.config.pillar.pillar_opts {
            if let Some(value) = self.run.config.unresolved.first() {
                let cause = format!("pillar_opts is on, and the option {} {}", value.option, value.problem);
                return self.run.fail(SlsError::new(Kind::Stopped, Failure::new("config", cause)));
            }
            let options = merge::shallow_copy(self.run.arena, self.opts());
            options.remove("grains");
            pillar.insert("master", merge::copy_dict(self.run.arena, options).into());
        }
    }

    pub fn decrypt_paths(&self, pillar: &'a Dict<'a>) {
        let run = self.run;
        let options = &self.run.config.pillar;
        for path in &options.decrypt_paths {
            let mut keys = path.split(&options.decrypt_delimiter).collect::<Vec<_>>().into_iter();
            let Some(last) = keys.next_back() else { continue };
            let Some(parent) = keys.try_fold(pillar, |dict, key| dict.field(key)?.as_dict()) else { continue };
            let Some(value) = parent.field(last) else { continue };
            let mut failed = Vec::new();
            parent.insert(Value::Str(last), run.evaluator.renderers.decrypt(run, value, &mut failed));
            run.report_undecrypted(failed, || Kind::Decrypt(path.clone()));
        }
    }

    pub fn warn(&self, env: &str, sls: Option<&str>, failure: Failure) {
        self.run.fail(SlsError::new(Kind::Warning, failure).about(env, sls));
    }
}
