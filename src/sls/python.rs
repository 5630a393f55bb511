//! A render's calls on Python: functions, filters, renderers and sources.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Instant;

use super::compilation::Compilation;
use super::environment::Root;
use super::scope::Scope;
use super::trace::{CallKind, Callee, PythonCall};
use crate::model::budget::{self, Abort};
use crate::model::exact::{self, Exact};
use crate::model::pack::{Bin, Map};
use crate::model::text::WITHOUT_MASTER;
use crate::model::{Dict, Packed, Value};
use crate::python::{Checkout, Kind, PythonError, Session};
use crate::render::jinja::{Args, Place};
use crate::render::{Failure, ForeignRenderers, Spot};

/// The variables that Salt works out itself, and does not pass to a renderer.
const OWN_VARIABLES: &str =
    "grains pillar saltenv sls tplpath tplfile tpldir tpldot slspath slsdotpath slscolonpath sls_path";

/// One render's session with Python.
pub struct Calls<'a> {
    session: RefCell<Session<'a>>,
    /// Those that Python has been told of, each with its root.
    checkouts: RefCell<Vec<(Arc<Checkout>, Root)>>,
    pub were_wanted: Cell<bool>,
}

impl<'a> Calls<'a> {
    pub fn new(session: Session<'a>) -> Self {
        Calls { session: session.into(), checkouts: RefCell::default(), were_wanted: false.into() }
    }
}

impl<'a> Compilation<'_, 'a> {
    /// `callee` and `spot` are for the trace. `given` are the arguments that the call may change in place.
    pub fn call_python(
        &self,
        callee: Callee,
        spot: Spot,
        request: Map,
        given: &[Value<'a>],
    ) -> Result<Value<'a>, PythonError> {
        let run = self.run;
        let arena = self.run.arena;
        if run.config.detached.is_some() {
            return Err(format!("the {callee} runs in Python, so its result {WITHOUT_MASTER}").into());
        }
        self.await_turn();
        let minion = self.for_python()?;
        let started = Instant::now();
        // It is held here, in the request and in the request's frame, for as long as Python takes.
        let held_bytes = 3 * minion.len();
        let reply = budget::lend(|| {
            budget::take(held_bytes);
            let mut session = run.python.session.borrow_mut();
            session.serve(minion);
            session.call(request)
        });
        run.observe(|trace| trace.python.push(PythonCall { callee, spot, time: started.elapsed() }));
        let reply = arena.slice(&reply.map_err(|fault| self.in_terms_of_git(fault))?);
        let field = |name| Packed::parse(reply).ok()?.get(name).map(|packed| exact::unpack(arena, packed));
        let changed = field("changed").and_then(Value::as_items).unwrap_or_default();
        for (old, new) in given.iter().zip(changed) {
            _ = exact::assign(*old, new);
        }
        let changed = field("changed_data").unwrap_or(Value::None);
        for (name, old) in self.shared_with_python() {
            if let Some(new) = changed.field(name) {
                _ = exact::assign(old, new);
            }
        }
        Ok(field("result").into())
    }

    /// Ends a render that must not wait, so that it can be repeated where it may.
    fn await_turn(&self) {
        self.run.python.were_wanted.set(true);
        if self.run.render_options.defers_python {
            budget::abort(Abort::NeedsPython);
        }
    }

    fn for_python(&self) -> Result<Vec<u8>, String> {
        let run = self.run;
        let id = &self.run.request.id;
        let mut roots = Map::new();
        for environment in &self.environments {
            let paths = environment.roots.iter().map(|root| self.on_disk(root)).collect::<Result<Vec<_>, _>>()?;
            roots = roots.with(&environment.name, &paths[..]);
        }
        let opts = Map::new().with("id", id).with("minion_id", id).with("pillar_roots", roots);
        let opts = opts.with("saltenv", self.saltenv).with("pillarenv", self.pillarenv);
        let extra = run.request.extra.map_or(run.arena.empty_dict().into(), |extra| extra.to_value(run.arena));
        let data =
            self.shared_with_python().into_iter().fold(Map::new(), |map, (name, data)| map.with(name, Exact(data)));
        let minion = Map::new().with("data", Bin(&data.finish())).with("extra", Exact(extra));
        Ok(minion.with("opts", opts.with_some("__git_pillar", self.is_git.then_some(true))).finish())
    }

    /// What Python changes in these, later templates see.
    fn shared_with_python(&self) -> [(&'static str, Value<'a>); 3] {
        let all =
            [("grains", self.grains()), ("template_grains", self.template_grains()), ("pillar", self.pillar.get())];
        all.map(|(name, data)| (name, data.into()))
    }

    fn on_disk(&self, root: &Root) -> Result<String, String> {
        if root.snapshot.origin().is_none() && !self.is_git {
            let here = std::path::absolute(self.run.path_here(root.path.as_ref())?);
            return here.map(|path| path.to_string_lossy().into_owned()).map_err(|error| error.to_string());
        }
        let mut known = self.run.python.checkouts.borrow_mut();
        let place = match known.iter().position(|(_, other)| Arc::ptr_eq(&other.snapshot, &root.snapshot)) {
            Some(place) => place,
            None => {
                let checkout = self.run.evaluator.python.checkouts.of(&*root.snapshot, root.mountpoint.as_ref())?;
                known.push((checkout, root.clone()));
                known.len() - 1
            }
        };
        Ok(known[place].0.path().to_string_lossy().into_owned())
    }

    /// A checkout's name means nothing to an operator, and differs from one render to the next.
    fn in_terms_of_git(&self, mut fault: PythonError) -> PythonError {
        for (checkout, root) in self.run.python.checkouts.borrow().iter() {
            let folder = checkout.path().join(root.mountpoint.as_ref().map_or("", |path| path.as_str()));
            let folder = format!("{}/", folder.to_string_lossy().trim_end_matches('/'));
            fault.message = fault.message.replace(&folder, &root.snapshot.location(""));
            for (path, _) in fault.place.iter_mut() {
                *path = path.strip_prefix(&folder).map_or(path.clone(), |inner| root.snapshot.location(inner));
            }
        }
        fault
    }
}

impl<'a> Scope<'_, 'a> {
    /// Calls a function or a filter.
    pub fn call_python(&self, kind: CallKind, name: &str, args: Args<'a>) -> Result<Value<'a>, String> {
        let given = [self.arena.list(args.positional.iter().copied()), self.arena.dict(args.named).into()];
        let callee = kind.of(name);
        let request = callee.request().with("args", Exact(given[0])).with("kwargs", Exact(given[1]));
        // Each argument by itself, since it is not the list of them that the caller holds.
        let held = [&args.positional[..], &given[1..]].concat();
        let result = self.compilation.call_python(callee, self.spot(self.place.get()), request, &held);
        result.map_err(|fault| fault.to_string())
    }

    /// Why Python lacks a function or a module, if it does.
    pub fn python_lacks(&self, name: &str) -> Result<Option<String>, String> {
        let callee = CallKind::Lookup.of(name);
        let request = callee.request();
        match self.compilation.call_python(callee, self.spot(self.place.get()), request, &[]) {
            Ok(_) => Ok(None),
            Err(fault) if fault.is_missing => Ok(Some(fault.to_string())),
            Err(fault) => Err(format!("{name}: {fault}")),
        }
    }

    fn spot(&self, place: Place<'_>) -> Spot {
        Spot { origin: self.run.origin_of(place.file.name), ..place.into() }
    }

    /// Where Python finds the file that templates know as `absolute`.
    fn path_for_python(&self, absolute: &str) -> Result<String, String> {
        let roots = self.environment.iter().flat_map(|environment| &environment.roots);
        let mut within = roots.filter_map(|root| Some((root, absolute.strip_prefix(&root.path)?.strip_prefix('/')?)));
        within
            .next()
            .map_or(Ok(absolute.into()), |(root, path)| Ok(format!("{}/{path}", self.compilation.on_disk(root)?)))
    }
}

impl<'a> ForeignRenderers<'a> for Scope<'_, 'a> {
    fn replace(&self, name: &str) -> Result<bool, String> {
        self.run.site.replaces(self.run.config, Kind::Renderer, name)
    }

    fn render(
        &self,
        name: &str,
        argument: &str,
        data: Value<'a>,
        variables: &'a Dict<'a>,
    ) -> Result<Value<'a>, Failure> {
        self.compilation.await_turn();
        let arena = self.arena;
        let on_first_line = Place { file: self.file, line: 1 };
        let text = |name| variables.field(name).and_then(Value::as_str);
        let path = text("tplpath").map_or(Ok(":string:".into()), |absolute| self.path_for_python(absolute));
        let path = path.map_err(|cause| Failure::new("python", cause).at(on_first_line))?;
        let is_passed = |name: Value<'_>| !OWN_VARIABLES.split(' ').any(|own| name.as_str() == Some(own));
        let named = arena.dict(variables.iter().filter(|(name, _)| is_passed(*name)));
        named.insert("tmplpath", arena.str(&path));
        if self.compilation.runners.is_none() {
            named.insert("_pillar_rend", true.into());
        }
        if !argument.is_empty() {
            named.insert("argline", arena.str(argument));
        }
        let callee = CallKind::Renderer.of(name);
        let request = callee.request().with("data", Exact(data)).with("kwargs", Exact(named.into()));
        let request = request.with("saltenv", text("saltenv")).with("sls", text("sls"));
        self.compilation.call_python(callee, self.spot(on_first_line), request, &[]).map_err(|fault| {
            match &fault.place {
                Some((at, line)) if [&path, self.file.name].contains(&at.as_str()) => {
                    Failure::new("python", &fault.message).at(Place { file: self.file, line: *line })
                }
                _ => Failure::new("python", format!("{name}: {fault}")).at(on_first_line),
            }
        })
    }
}
