//! Compiles a minion's pillar in the order of Salt's `Pillar.compile_pillar`. A minion's request and every command
//! take this one path.

use std::rc::Rc;

use super::sources::Sources;
use crate::exec::lane;
use crate::model::text::{shorten, suggestion};
use crate::model::{Arena, Dict, Value, budget, merge};
use crate::render::{Document, Failure, RenderContext, gpg};
use crate::sls::compilation::Compilation;
use crate::sls::environment::Environment;
use crate::sls::fault::{Kind, SlsError};
use crate::sls::run::Run;
use crate::sls::{Compiled, Evaluator, RenderOptions, Rendered, Request};
use crate::util::metrics::RENDERS;

/// For a render during which a deployment puts another directory in the place of a root.
const ATTEMPTS: usize = 3;

impl Evaluator {
    /// Renders for a minion, and logs what went wrong.
    /// `None` if the render has to be repeated: it needs Python and `defers_python` is set, or it found no room to wait.
    pub fn compile(&self, arena: &Arena, request: &Request<'_>, defers_python: bool) -> Option<Compiled> {
        let render_options = RenderOptions { defers_python, ..RenderOptions::default() };
        let rendered = self.render(arena, request, &render_options);
        if lane::was_turned_away() {
            return None;
        }
        self.python.note_render(&request.id, rendered.wanted_python);
        if rendered.wanted_python && defers_python {
            return None;
        }
        for fault in rendered.errors.iter().chain(&rendered.warnings) {
            self.log.note(&request.id, fault);
        }
        RENDERS.count(if rendered.errors.is_empty() { "ok" } else { "failed" });
        Some(Compiled { packed: rendered.packed, errors: rendered.errors })
    }

    pub fn render<'a>(
        &'a self,
        arena: &'a Arena,
        request: &'a Request<'a>,
        render_options: &'a RenderOptions,
    ) -> Rendered<'a> {
        let mut attempts_left = ATTEMPTS;
        loop {
            let run = Run::new(self, arena, request, render_options);
            let outcome = self.config.limits.render_budget().run(|| run.compile());
            attempts_left -= 1;
            if run.roots_stayed() || attempts_left == 0 {
                return run.finish(outcome);
            }
        }
    }
}

impl<'a> Run<'a> {
    fn compile(&self) -> &'a Dict<'a> {
        let options = &self.config.pillar;
        let request = self.request;
        let choice = options.choose(request.saltenv.as_deref(), request.pillarenv.as_deref());
        let (saltenv, pillarenv, wanted) = (choice.saltenv, choice.pillarenv, choice.wanted());
        match self.watch(&options.roots, pillarenv) {
            Ok(()) => self.warn_of_absent_roots(pillarenv),
            Err(loss) => self.report_loss(loss),
        }
        let compilation = Compilation::new(self, Environment::configured(self, wanted), saltenv, pillarenv);
        let overrides = request.overrides.and_then(|overrides| overrides.to_value(self.arena).as_dict());
        let overrides = overrides.unwrap_or_else(|| self.arena.empty_dict());

        let top = compilation.top();
        let mut sources = Sources::new(&compilation, wanted);
        let pillar = merge::copy_dict(self.arena, overrides);
        if options.ext_pillar_first {
            sources.merge_all(pillar);
            compilation.pillar.set(pillar);
            let own = merge::copy_dict(self.arena, overrides);
            compilation.merge_matching(&top, own);
            self.merge(pillar, own);
        } else {
            compilation.merge_matching(&top, pillar);
            self.merge(pillar, overrides);
            sources.merge_all(pillar);
        }
        self.check_environment(&compilation, &sources);
        compilation.add_master_options(pillar);
        self.merge_layer(pillar, overrides, "the request's pillar_override");
        compilation.decrypt_paths(pillar);
        self.warn_of_ciphertext(pillar);
        pillar
    }

    fn warn_of_absent_roots(&self, env: Option<&str>) {
        if self.root_identities.borrow().iter().any(|(.., found)| found.contains(&None)) {
            let absent_roots = self.evaluator.root_watch.absent_in(self.config, &self.config.pillar.roots, env);
            for doubt in absent_roots {
                self.caution(Failure::new("root", doubt));
            }
        }
    }

    /// An environment that no source has must not pass for one with an empty pillar.
    fn check_environment(&self, compilation: &Compilation<'_, 'a>, sources: &Sources<'_, '_, 'a>) {
        let env = sources.wanted;
        let own = compilation.environment(env);
        let is_served = || sources.served || own.is_some_and(|own| own.exists_on_disk(self));
        let is_declared = self.config.pillar.roots.named(env).is_some() || env == "base";
        let cause = match &sources.lacking {
            Some(lack) if !is_served() => format!("{lack}, and no other source has the environment"),
            None if compilation.pillarenv.is_some() && !is_declared && !is_served() => {
                let remotes =
                    self.config.pillar.git_entries().map(|remote| remote.env.as_ref().unwrap_or(&remote.branch));
                let near = suggestion(env, self.config.pillar.roots.envs().chain(remotes.map(String::as_str)));
                format!("neither pillar_roots nor a git remote has the pillarenv '{}'{near}", shorten(env))
            }
            _ => return,
        };
        self.fail(SlsError::new(Kind::Environment, Failure::new("environment", cause)).about(env, None));
    }

    pub(super) fn warn_of_ciphertext(&self, pillar: &'a Dict<'a>) {
        let documents = self.unopened.take();
        // A failure leaves the messages after it closed too, and has its own error.
        let was_cut_short = self.config.pillar.gpg_decrypt_must_succeed && !self.undecrypted.borrow().is_empty();
        if (!documents.is_empty() || self.render_options.traced) && !was_cut_short {
            self.find_ciphertext(pillar.into(), &mut Vec::new(), &documents);
        }
    }

    fn find_ciphertext(&self, value: Value<'a>, path: &mut Vec<Value<'a>>, documents: &[Rc<Document<'a>>]) {
        let _level = budget::descend();
        match value {
            _ if !gpg::may_hold_message(value) => {}
            Value::Dict(dict) => {
                for (key, value) in dict.iter() {
                    if let Some(armored) = key.as_str().filter(|key| gpg::has_message(key.as_bytes())) {
                        let place = documents.iter().find_map(|document| document.place_of_message(armored));
                        let cause = "a key is served as ciphertext, since a gpg stage opens only values";
                        self.caution(Failure::new("gpg", cause).at_some(place));
                    }
                    path.push(key);
                    self.find_ciphertext(value, path, documents);
                    path.pop();
                }
            }
            Value::List(list) => list.iter().for_each(|item| self.find_ciphertext(item, path, documents)),
            Value::Str(text) => {
                let parts = || path.iter().map(|&part| gpg::value_without_ciphertext(self.arena, part).to_string());
                let key = || shorten(&Vec::from_iter(parts()).join(":")).to_string();
                if let Some((_, line)) = gpg::broken_message(text.as_bytes()) {
                    let broken_in =
                        |it: &Rc<Document<'a>>| Some(it.place_of(gpg::broken_message(it.text.as_bytes())?.0));
                    let cause =
                        format!("'{}' is served as ciphertext, since its PGP message has no {line} line", key());
                    // Minions get it as Salt serves it. Where secrets are only examined, it is a damaged one.
                    let kind =
                        if self.evaluator.gpg_home.has_stand_ins() { Kind::Decrypt(key()) } else { Kind::Warning };
                    let failure = Failure::new("gpg", cause).at_some(documents.iter().find_map(broken_in));
                    return self.fail(SlsError::new(kind, failure));
                }
                let Some(message) = gpg::messages(text.as_bytes()).next() else {
                    if text.contains("-----BEGIN PGP MESSAGE-----") {
                        let cause =
                            format!("'{}' is served as ciphertext, since its PGP message has no END line", key());
                        self.caution(Failure::new("gpg", cause));
                    }
                    return;
                };
                let place = documents.iter().find_map(|document| document.place_of_message(&text[message.clone()]));
                if self.undecrypted.borrow().iter().any(|armored| armored.starts_with(&text[message.clone()])) {
                    return;
                }
                let cause = format!(
                    "'{}' is served as ciphertext, since no gpg stage opens it; start the file with #!jinja|yaml|gpg",
                    key()
                );
                self.caution(Failure::new("gpg", cause).at_some(place));
            }
            _ => {}
        }
    }
}
