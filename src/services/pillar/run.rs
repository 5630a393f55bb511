//! One request's render: its state, and the order of Salt's steps.

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashSet;

use super::compilation::Compilation;
use super::environment::Environment;
use super::fault::{Fault, Kind};
use super::python::Calls;
use super::sources::Sources;
use super::trace::{Layer, Trace};
use super::{Lens, Pillars, Rendered, Request, only_errors};
use crate::config::Config;
use crate::config::roots::Roots;
use crate::model::budget::{self, Abort};
use crate::model::pack::Pack;
use crate::model::text::{brief, suggestion};
use crate::model::{Arena, Dict, Packed, Secret, Value, merge};
use crate::render::gpg::{self, KeyRing};
use crate::render::{Document, Failure, Secrets, Spot, Surroundings, Undecrypted};
use crate::services::python::{Purpose, SiteModules};
use crate::services::root_watch::Sighting;
use crate::store::pillar_errors::Report;

/// Of errors and of warnings, each.
const MOST_FAULTS: usize = 500;

pub struct Run<'a> {
    pub pillars: &'a Pillars,
    pub config: &'a Config,
    pub arena: &'a Arena,
    pub request: &'a Request<'a>,
    pub lens: &'a Lens,
    pub secrets: Secrets,
    packed_grains: Packed<'a>,
    pub python: Calls<'a>,
    pub site: Arc<SiteModules>,
    key_ring: OnceCell<Arc<KeyRing>>,
    errors: RefCell<Vec<Fault>>,
    warnings: RefCell<Vec<Fault>>,
    /// The remote and commit of each file that came from git.
    origins: RefCell<Vec<(&'a str, &'a str)>>,
    /// Files that hold ciphertext and have no `gpg` stage.
    unopened: RefCell<Vec<Rc<Document<'a>>>>,
    /// Messages whose failure to decrypt has been reported.
    undecrypted: RefCell<Vec<&'a str>>,
    /// What was at the roots when the render began to read them.
    sightings: RefCell<Vec<(&'a Roots, Option<&'a str>, Sighting)>>,
    trace: RefCell<Trace<'a>>,
}

impl<'a> Run<'a> {
    pub fn new(pillars: &'a Pillars, arena: &'a Arena, request: &'a Request<'a>, lens: &'a Lens) -> Self {
        Run {
            pillars,
            config: &pillars.config,
            arena,
            request,
            lens,
            secrets: Secrets::default(),
            packed_grains: request.grains,
            python: Calls::new(pillars.python.session(Purpose::Minion)),
            site: pillars.python.site(),
            key_ring: OnceCell::new(),
            errors: RefCell::default(),
            warnings: RefCell::default(),
            origins: RefCell::default(),
            unopened: RefCell::default(),
            undecrypted: RefCell::default(),
            sightings: RefCell::default(),
            trace: RefCell::default(),
        }
    }

    /// In place of the request's.
    pub fn with_grains(self, packed_grains: Packed<'a>) -> Self {
        Run { packed_grains, ..self }
    }

    pub fn compile(&self) -> &'a Dict<'a> {
        let (options, request) = (&self.config.pillar, self.request);
        let named = |env: Option<&'a String>| env.map(String::as_str);
        let saltenv = named(request.saltenv.as_ref().or(options.saltenv.as_ref()));
        let fallback = if options.pillarenv_from_saltenv { &request.saltenv } else { &options.pillarenv };
        let pillarenv = named(request.pillarenv.as_ref().or(fallback.as_ref())).filter(|env| !env.is_empty());
        let wanted = pillarenv.or(saltenv).filter(|env| !env.is_empty()).unwrap_or("base");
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

    /// Call before reading the roots of `env`, or with `None` of any environment. An error if one is gone.
    pub fn watch(&self, roots: &'a Roots, env: Option<&str>) -> Result<(), String> {
        let mut sightings = self.sightings.borrow_mut();
        if !sightings.iter().any(|(known, of, _)| std::ptr::eq(*known, roots) && *of == env) {
            sightings.push((roots, env.map(|env| self.arena.text(env)), self.pillars.root_watch.look(roots, env)?));
        }
        Ok(())
    }

    /// Whether the roots are the directories that the render began with. One that is gone by now is an error.
    pub fn roots_stayed(&self) -> bool {
        self.sightings.take().into_iter().all(|(roots, env, before)| {
            self.pillars.root_watch.look(roots, env).map_err(|loss| self.report_loss(loss)) == Ok(before)
        })
    }

    fn report_loss(&self, loss: String) {
        self.fail(Fault::new(Kind::Stopped, Failure::new("root", loss)));
    }

    fn warn_of_absent_roots(&self, env: Option<&str>) {
        if self.sightings.borrow().iter().any(|(.., found)| found.contains(&None)) {
            let doubts = self.pillars.root_watch.doubts_about(self.config, &self.config.pillar.roots, env);
            doubts.into_iter().for_each(|doubt| self.caution(Failure::new("root", doubt)));
        }
    }

    /// Runs outside the render's budget, which may be spent.
    pub fn finish(self, outcome: Result<&'a Dict<'a>, Abort>) -> Rendered<'a> {
        let faults = self.errors.take();
        let last = faults.last().map(|fault| (fault.failure.abort.clone(), fault.sls.clone()));
        let mut errors = self.reports(faults);
        let packed = outcome.and_then(|pillar| {
            self.config.limits.render_budget().run(|| {
                if !errors.is_empty() {
                    pillar.insert("_errors", self.arena.strs(messages(&errors)));
                }
                Value::Dict(pillar).packed()
            })
        });
        let packed = packed.unwrap_or_else(|abort| {
            let culprit = last.filter(|(cause, _)| cause.as_ref() == Some(&abort)).map(|(_, sls)| sls);
            let stopped = Fault::new(Kind::Stopped, Failure::new("compile", abort.to_string()));
            errors.extend(self.reports(vec![Fault { sls: culprit.clone().flatten(), ..stopped }]));
            let packed = only_errors(&messages(&errors));
            // The minion is told the limit; the operator has it already, with its place.
            errors.truncate(errors.len() - usize::from(culprit.is_some()));
            packed
        });
        let warnings = self.take_warnings();
        Rendered {
            packed,
            errors,
            warnings,
            wanted_python: self.python.were_wanted.get(),
            secrets: self.secrets,
            trace: self.trace.into_inner(),
        }
    }

    pub fn merge(&self, pillar: &'a Dict<'a>, data: &'a Dict<'a>) {
        self.config.pillar.strategy.merge_into(self.arena, pillar, data);
    }

    /// Merges data that has no file and line; `origin` says where it is from.
    pub fn merge_layer(&self, pillar: &'a Dict<'a>, data: &'a Dict<'a>, origin: &str) {
        if !data.is_empty() {
            self.observe(|trace| trace.layers.push(Layer::named(data, origin)));
            self.merge(pillar, data);
        }
    }

    /// The minion's grains, as a fresh copy. The id is the verified one, whatever it claims.
    pub fn grains(&self) -> &'a Dict<'a> {
        let grains = self.packed_grains.to_value(self.arena).as_dict().unwrap_or_else(|| self.arena.empty_dict());
        grains.insert("id", self.request.id.as_str().into());
        grains
    }

    /// Records an error. If it has spent the render's budget, the render ends here.
    pub fn fail(&self, mut fault: Fault) {
        let abort = fault.failure.abort.clone().filter(Abort::is_final);
        self.add_origins(&mut fault.failure);
        let mut faults =
            if fault.kind == Kind::Warning { self.warnings.borrow_mut() } else { self.errors.borrow_mut() };
        let repeats = |other: &Fault| {
            (&other.failure.cause, &other.failure.spot, &other.sls)
                == (&fault.failure.cause, &fault.failure.spot, &fault.sls)
        };
        if faults.len() < MOST_FAULTS && !faults.iter().any(repeats) {
            faults.push(fault);
        }
        drop(faults);
        if let Some(abort) = abort {
            budget::abort(abort);
        }
    }

    pub fn note_read(&self, name: &'a str, origin: Option<&str>) {
        let mut origins = self.origins.borrow_mut();
        let last = origins.last().map(|&(_, last)| last).filter(|&last| Some(last) == origin);
        // A file on disk is noted only to hide a namesake from git.
        if origin.is_some() || !origins.is_empty() {
            origins.push((name, last.unwrap_or_else(|| self.arena.text(origin.unwrap_or_default()))));
        }
        self.observe(|trace| trace.note_read(name, origin));
    }

    pub fn note_document(&self, document: &Rc<Document<'a>>) {
        if !document.decrypts && gpg::has_message(document.text.as_bytes()) {
            self.unopened.borrow_mut().push(document.clone());
        }
    }

    /// For messages in the finished pillar; `kind` is the error if they must decrypt.
    pub fn report_undecrypted(&self, failed: Vec<Undecrypted<'a>>, kind: impl Fn() -> Kind) {
        for Undecrypted { armored, error } in failed {
            let place = self.unopened.borrow().iter().find_map(|document| document.place_of_message(armored));
            let failure = Failure::new("gpg", error.to_string());
            let kind = if self.config.pillar.gpg_decrypt_must_succeed { kind() } else { Kind::Warning };
            self.fail(Fault::new(kind, failure.at_some(place)));
            self.undecrypted.borrow_mut().push(armored);
        }
    }

    pub fn observe(&self, note: impl FnOnce(&mut Trace<'a>)) {
        if self.lens.traced {
            note(&mut self.trace.borrow_mut());
        }
    }

    pub fn layer_count(&self) -> usize {
        self.trace.borrow().layers.len()
    }

    /// The remote and commit of the file of that name which was read last.
    pub fn origin_of(&self, path: &str) -> Option<String> {
        let origins = self.origins.borrow();
        let (_, origin) = origins.iter().rfind(|(name, _)| *name == path)?;
        Some(origin.to_string()).filter(|origin| !origin.is_empty())
    }

    /// For a render that is not a pillar's, whose first error ends it.
    pub fn report(&self, mut fault: Fault) -> Report {
        self.add_origins(&mut fault.failure);
        Fault { failure: fault.failure.masked(|text| self.mask(text)), ..fault }.report(false)
    }

    pub fn take_warnings(&self) -> Vec<Report> {
        self.reports(self.warnings.take())
    }

    fn add_origins(&self, failure: &mut Failure) {
        for spot in failure.spot.iter_mut().chain(&mut failure.chain).filter(|spot| spot.origin.is_none()) {
            *spot = Spot { origin: self.origin_of(&spot.path), ..std::mem::take(spot) };
        }
    }

    fn reports(&self, faults: Vec<Fault>) -> Vec<Report> {
        if faults.is_empty() {
            return Vec::new();
        }
        let mask = |text: &str| self.mask(text);
        faults
            .into_iter()
            .map(|fault| {
                Fault { failure: fault.failure.masked(mask), ..fault }.report(self.config.pillar.safe_render_error)
            })
            .collect()
    }

    /// Hides the plaintexts seen so far, and the passwords of git remotes.
    pub fn mask(&self, text: &str) -> String {
        // Templates can read these in `opts`.
        let passwords = Secrets::default();
        passwords.add(self.config.git_remotes().iter().flat_map(|remote| remote.secrets()).map(Arc::<Secret>::new));
        passwords.mask(&if self.lens.show_secrets { text.to_owned() } else { self.secrets.mask(text) })
    }

    /// An environment that no source has must not pass for one with an empty pillar.
    fn check_environment(&self, compilation: &Compilation<'_, 'a>, sources: &Sources<'_, '_, 'a>) {
        let env = sources.wanted;
        let own = compilation.environment(env);
        let is_served = || sources.served || own.is_some_and(Environment::exists_on_disk);
        let is_declared = self.config.pillar.roots.named(env).is_some() || env == "base";
        let cause = match &sources.lacking {
            Some(lack) if !is_served() => format!("{lack}, and no other source has the environment"),
            None if compilation.pillarenv.is_some() && !is_declared && !is_served() => {
                let remotes =
                    self.config.pillar.git_entries().map(|remote| remote.env.as_ref().unwrap_or(&remote.branch));
                let near = suggestion(env, self.config.pillar.roots.envs().chain(remotes.map(String::as_str)));
                format!("neither pillar_roots nor a git remote has the pillarenv '{}'{near}", brief(env))
            }
            _ => return,
        };
        self.fail(Fault::new(Kind::Environment, Failure::new("environment", cause)).about(env, None));
    }

    fn warn_of_ciphertext(&self, pillar: &'a Dict<'a>) {
        let documents = self.unopened.take();
        // A failure leaves the messages after it closed too, and has its own error.
        let was_cut_short = self.config.pillar.gpg_decrypt_must_succeed && !self.undecrypted.borrow().is_empty();
        if (!documents.is_empty() || self.lens.traced) && !was_cut_short {
            self.find_ciphertext(pillar.into(), &mut Vec::new(), &documents);
        }
    }

    fn find_ciphertext(&self, value: Value<'a>, path: &mut Vec<Value<'a>>, documents: &[Rc<Document<'a>>]) {
        let _level = budget::descend();
        match value {
            Value::Dict(dict) => {
                for (key, value) in dict.iter() {
                    path.push(key);
                    self.find_ciphertext(value, path, documents);
                    path.pop();
                }
            }
            Value::List(list) => list.iter().for_each(|item| self.find_ciphertext(item, path, documents)),
            Value::Str(text) => {
                let key = || brief(&path.iter().map(Value::to_string).collect::<Vec<_>>().join(":")).to_string();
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

impl<'a> Surroundings<'a> for Run<'a> {
    fn arena(&self) -> &'a Arena {
        self.arena
    }

    fn key_ring(&self) -> &KeyRing {
        self.key_ring.get_or_init(|| self.pillars.gpg_home.key_ring())
    }

    fn secrets(&self) -> &Secrets {
        &self.secrets
    }

    fn caution(&self, failure: Failure) {
        self.fail(Fault::new(Kind::Warning, failure));
    }
}

impl Rendered<'_> {
    /// The pillar as the minion reads it.
    pub fn pillar<'a>(&self, arena: &'a Arena) -> Value<'a> {
        Packed::parse(arena.slice(&self.packed)).map_or(Value::None, |packed| packed.to_value(arena))
    }
}

fn messages(errors: &[Report]) -> Vec<&str> {
    let mut seen = HashSet::default();
    errors.iter().map(|error| error.message.as_str()).filter(|message| seen.insert(*message)).collect()
}
