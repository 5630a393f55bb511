//! The state of one evaluation: its errors, warnings, secrets and trace.

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashSet;

use super::fault::{Kind, SlsError};
use super::python::Calls;
use super::trace::{Layer, Trace};
use super::{Evaluator, RenderOptions, Rendered, Request, only_errors};
use crate::config::Config;
use crate::config::roots::Roots;
use crate::fileserver::root_watch::RootIdentities;
use crate::model::budget::{self, Abort};
use crate::model::pack::Pack;
use crate::model::{Arena, Dict, Packed, Secret, Value};
use crate::python::{Purpose, SiteModules};
use crate::render::gpg::{self, KeyRing};
use crate::render::{Document, Failure, RenderContext, Secrets, Spot, Undecrypted};
use crate::store::pillar_errors::Report;

/// Of errors and of warnings, each.
const MOST_FAULTS: usize = 500;

/// One evaluation for one request. It gathers what the files report, until [`Run::finish`].
pub struct Run<'a> {
    pub evaluator: &'a Evaluator,
    pub config: &'a Config,
    pub arena: &'a Arena,
    pub request: &'a Request<'a>,
    pub render_options: &'a RenderOptions,
    pub secrets: Secrets,
    packed_grains: Packed<'a>,
    pub python: Calls<'a>,
    pub site: Arc<SiteModules>,
    key_ring: OnceCell<Arc<KeyRing>>,
    errors: RefCell<Vec<SlsError>>,
    warnings: RefCell<Vec<SlsError>>,
    /// The remote and commit of each file that came from git.
    origins: RefCell<Vec<(&'a str, &'a str)>>,
    /// Files that hold ciphertext and have no `gpg` stage, or a message that no stage can find.
    pub unopened: RefCell<Vec<Rc<Document<'a>>>>,
    /// Messages whose failure to decrypt has been reported.
    pub undecrypted: RefCell<Vec<&'a str>>,
    /// What was at the roots when the render began to read them.
    pub root_identities: RefCell<Vec<(&'a Roots, Option<&'a str>, RootIdentities)>>,
    trace: RefCell<Trace<'a>>,
}

impl<'a> Run<'a> {
    pub fn new(
        evaluator: &'a Evaluator,
        arena: &'a Arena,
        request: &'a Request<'a>,
        render_options: &'a RenderOptions,
    ) -> Self {
        Run {
            evaluator,
            config: &evaluator.config,
            arena,
            request,
            render_options,
            secrets: Secrets::default(),
            packed_grains: request.grains,
            python: Calls::new(evaluator.python.session(Purpose::Minion)),
            site: evaluator.python.site(),
            key_ring: OnceCell::new(),
            errors: RefCell::default(),
            warnings: RefCell::default(),
            origins: RefCell::default(),
            unopened: RefCell::default(),
            undecrypted: RefCell::default(),
            root_identities: RefCell::default(),
            trace: RefCell::default(),
        }
    }

    /// In place of the request's.
    pub fn with_grains(self, packed_grains: Packed<'a>) -> Self {
        Run { packed_grains, ..self }
    }

    /// Call before reading the roots of `env`, or with `None` of any environment. An error if one is gone.
    pub fn watch(&self, roots: &'a Roots, env: Option<&str>) -> Result<(), String> {
        let mut root_identities = self.root_identities.borrow_mut();
        if self.config.detached.is_none()
            && !root_identities.iter().any(|(known, of, _)| std::ptr::eq(*known, roots) && *of == env)
        {
            root_identities.push((
                roots,
                env.map(|env| self.arena.text(env)),
                self.evaluator.root_watch.look(roots, env)?,
            ));
        }
        Ok(())
    }

    /// Whether the roots are the directories that the render began with. One that is gone by now is an error.
    pub fn roots_stayed(&self) -> bool {
        self.root_identities.take().into_iter().all(|(roots, env, before)| {
            self.evaluator.root_watch.look(roots, env).map_err(|loss| self.report_loss(loss)) == Ok(before)
        })
    }

    pub fn report_loss(&self, loss: String) {
        self.fail(SlsError::new(Kind::Stopped, Failure::new("root", loss)));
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
                match self.evaluator.gpg_home.has_stand_ins() {
                    true => gpg::value_without_ciphertext(self.arena, pillar.into()).packed(),
                    false => Value::Dict(pillar).packed(),
                }
            })
        });
        let packed = packed.unwrap_or_else(|abort| {
            let culprit = last.filter(|(cause, _)| cause.as_ref() == Some(&abort)).map(|(_, sls)| sls);
            let stopped = SlsError::new(Kind::Stopped, Failure::new("compile", abort.to_string()));
            errors.extend(self.reports(vec![SlsError { sls: culprit.clone().flatten(), ..stopped }]));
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
    pub fn fail(&self, mut fault: SlsError) {
        let abort = fault.failure.abort.clone().filter(Abort::is_final);
        self.add_origins(&mut fault.failure);
        let mut faults =
            if fault.kind == Kind::Warning { self.warnings.borrow_mut() } else { self.errors.borrow_mut() };
        let repeats = |other: &SlsError| {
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
        let text = document.text.as_bytes();
        if gpg::has_marker(text) && (!document.decrypts || gpg::broken_message(text).is_some()) {
            self.unopened.borrow_mut().push(document.clone());
        }
    }

    /// Whether a name in a document may come from a plaintext, so that no message may show it in any spelling.
    pub fn is_secret(&self, document: &Document<'_>, name: &str) -> bool {
        let is_hidden = !self.render_options.show_secrets && !document.file.text.contains(name);
        is_hidden && (document.tainted || self.secrets.mask(name) != name)
    }

    /// For messages in the finished pillar; `kind` is the error if they must decrypt.
    pub fn report_undecrypted(&self, failed: Vec<Undecrypted<'a>>, kind: impl Fn() -> Kind) {
        for Undecrypted { armored, error } in failed {
            let place = self.unopened.borrow().iter().find_map(|document| document.place_of_message(armored));
            let failure = Failure::new("gpg", error.to_string());
            let kind = if self.config.pillar.gpg_decrypt_must_succeed { kind() } else { Kind::Warning };
            self.fail(SlsError::new(kind, failure.at_some(place)));
            self.undecrypted.borrow_mut().push(armored);
        }
    }

    pub fn observe(&self, note: impl FnOnce(&mut Trace<'a>)) {
        if self.render_options.traced {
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
    pub fn report(&self, mut fault: SlsError) -> Report {
        self.add_origins(&mut fault.failure);
        SlsError { failure: fault.failure.masked(|text| self.mask(text)), ..fault }.report(false)
    }

    /// The errors and the warnings so far.
    pub fn take_faults(&self) -> Vec<SlsError> {
        [self.errors.take(), self.warnings.take()].concat()
    }

    pub fn take_warnings(&self) -> Vec<Report> {
        self.reports(self.warnings.take())
    }

    fn add_origins(&self, failure: &mut Failure) {
        for spot in failure.spot.iter_mut().chain(&mut failure.chain).filter(|spot| spot.origin.is_none()) {
            *spot = Spot { origin: self.origin_of(&spot.path), ..std::mem::take(spot) };
        }
    }

    fn reports(&self, faults: Vec<SlsError>) -> Vec<Report> {
        if faults.is_empty() {
            return Vec::new();
        }
        let mask = |text: &str| self.mask(text);
        faults
            .into_iter()
            .map(|fault| {
                SlsError { failure: fault.failure.masked(mask), ..fault }.report(self.config.pillar.safe_render_error)
            })
            .collect()
    }

    /// Hides the plaintexts seen so far, and the passwords of git remotes.
    pub fn mask(&self, text: &str) -> String {
        if self.evaluator.gpg_home.has_stand_ins() && gpg::text_without_ciphertext(text) != text {
            return self.mask(&gpg::text_without_ciphertext(text));
        }
        // Templates can read these in `opts`.
        let passwords = Secrets::default();
        passwords.add(self.config.git_remotes().iter().flat_map(|remote| remote.secrets()).map(Arc::<Secret>::new));
        passwords.mask(&if self.render_options.show_secrets { text.to_owned() } else { self.secrets.mask(text) })
    }
}

impl<'a> RenderContext<'a> for Run<'a> {
    fn arena(&self) -> &'a Arena {
        self.arena
    }

    fn minion(&self) -> &str {
        self.request.id.as_str()
    }

    fn key_ring(&self) -> &KeyRing {
        self.key_ring.get_or_init(|| self.evaluator.gpg_home.key_ring())
    }

    fn secrets(&self) -> &Secrets {
        &self.secrets
    }

    fn caution(&self, failure: Failure) {
        self.fail(SlsError::new(Kind::Warning, failure));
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
