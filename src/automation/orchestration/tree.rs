//! The files of an orchestration, with those that they include. The errors are Salt's word for word.
//!
//! In Salt 3007: `salt.state.BaseHighState.render_state`.

use std::collections::HashSet;
use std::rc::Rc;

use hashlink::LinkedHashMap;

use super::declaration::{Declaration, Errors, File, Item};
use super::{Orchestration, Refusal, unpack};
use crate::automation::templates::{self, OwnSls, Source};
use crate::model::{Arena, Dict, Packed, Value, budget, glob};

/// What `state_auto_order` counts from.
const FIRST_ORDER: i64 = 10_000;

/// By ID, in the order in which they were read.
pub type Declarations<'a> = LinkedHashMap<&'a str, Declaration<'a>>;

/// All that an orchestration's files declare, before `extend` and `exclude` are applied.
#[derive(Default)]
pub struct Tree<'a> {
    pub declarations: Declarations<'a>,
    pub extensions: Vec<Declaration<'a>>,
    pub exclusions: Vec<Value<'a>>,
    /// Every file that was rendered, as its environment and name.
    pub files: HashSet<(&'a str, &'a str)>,
    pub errors: Errors,
}

struct Reader<'r, 'a> {
    orchestration: &'r Orchestration<'a>,
    arena: &'a Arena,
    pillar: Option<&'a Dict<'a>>,
    /// `None` without `state_auto_order`.
    next_order: Option<i64>,
    tree: Tree<'a>,
}

impl<'a> Tree<'a> {
    pub fn render(orchestration: &Orchestration<'a>, arena: &'a Arena, pillar: &[u8]) -> Result<Self, Refusal> {
        let is_ordered = orchestration.master.config.opts().get("state_auto_order").is_none_or(Packed::is_truthy);
        let pillar = unpack(arena, pillar).as_dict();
        let next_order = is_ordered.then_some(FIRST_ORDER);
        let mut reader = Reader { orchestration, arena, pillar, next_order, tree: Tree::default() };
        let env = arena.text(&orchestration.order.saltenv);
        let mut all = Declarations::new();
        if !reader.has_environment(env) {
            reader.fail(format!("No matching salt environment for environment '{env}' found"));
        }
        for pattern in &orchestration.order.mods {
            let missing = format!("No matching sls found for '{pattern}' in env '{env}'");
            for sls in reader.matching(env, pattern) {
                let declared = reader.file(env, sls, &missing);
                reader.merge(&mut all, declared);
            }
        }
        match reader.tree.errors.of_rendering.is_empty() {
            true => Ok(Tree { declarations: all, ..reader.tree }),
            false => Err(Refusal::Faulty(reader.tree.errors.of_rendering)),
        }
    }

    pub fn shown(mut self, arena: &'a Arena) -> Result<Value<'a>, Refusal> {
        for declaration in self.declarations.values() {
            declaration.verify(&mut self.errors.of_form);
        }
        if !self.errors.of_form.is_empty() {
            return Err(Refusal::Faulty(self.errors.of_form));
        }
        let extensions = self.extensions.iter().map(|extension| arena.dict([(extension.id, extension.shown(arena))]));
        let lists = [("__extend__", arena.list(extensions)), ("__exclude__", arena.list(self.exclusions))];
        let declarations = self.declarations.iter().map(|(&id, declaration)| (id, declaration.shown(arena)));
        Ok(arena.dict(lists.into_iter().filter(|(_, list)| list.is_truthy()).chain(declarations)).into())
    }
}

impl<'a> Reader<'_, 'a> {
    /// What a file declares, and then those that it includes. Nothing, if it has been read before.
    fn file(&mut self, env: &'a str, sls: &'a str, if_missing: &str) -> Declarations<'a> {
        let _level = budget::descend();
        let mut declared = Declarations::new();
        if !self.tree.files.insert((env, sls)) {
            return declared;
        }
        let Some(file) = self.render(env, sls, if_missing) else { return declared };
        let Some(data) = file.rendered.document.value.as_dict() else {
            self.fail(format!("SLS {sls} does not render to a dictionary"));
            return declared;
        };
        let mut includes = Vec::new();
        for (key, body) in data.iter() {
            match (key.as_str(), body.as_items()) {
                (Some("include"), Some(names)) => includes = names,
                (Some("include"), None) => {
                    self.fail(format!("Include Declaration in SLS {sls} is not formed as a list"))
                }
                (Some("exclude"), Some(entries)) => self.tree.exclusions.extend(entries),
                (Some("exclude"), None) => {
                    self.fail(format!("Exclude Declaration in SLS {sls} is not formed as a list"))
                }
                (Some("extend"), _) => self.extensions(&file, body),
                (Some(id), _) if id.starts_with("__") => {}
                _ => {
                    let declaration = Declaration::read(self.arena, &file, key, body, &mut self.tree.errors);
                    declared.insert(declaration.id, declaration);
                }
            }
        }
        for entry in includes {
            let Some((env, pattern)) = self.included(&file, entry) else { continue };
            for name in self.matching(env, &pattern) {
                let missing = format!(
                    "Specified SLS {name} in saltenv {env} is not available on the salt master or through a \
                     configured fileserver"
                );
                let mut more = self.file(env, name, &missing);
                for declaration in more.values_mut() {
                    declaration.included_from.push(sls);
                }
                self.merge(&mut declared, more);
            }
        }
        let states = declared.values_mut().flat_map(|declaration| &mut declaration.states);
        if let Some(order) = &mut self.next_order {
            for state in states.filter(|state| !state.has("order")) {
                state.items.push(Item::Argument("order", Value::Int(*order)));
                *order += 1;
            }
        }
        declared
    }

    /// `None` also for an empty file.
    fn render(&mut self, env: &'a str, sls: &'a str, if_missing: &str) -> Option<Rc<File<'a>>> {
        let (arena, Orchestration { master, order, .. }) = (self.arena, self.orchestration);
        let pillarenv = order.pillarenv.as_ref().or(master.config.pillar.pillarenv.as_ref());
        let options = [("test", order.is_test.into()), ("pillarenv", pillarenv.map(|env| arena.str(env)).into())];
        let variables = Some(arena.dict([("opts", arena.dict(options).into())]));
        let own = OwnSls { source: Source::Sls(sls), saltenv: env, pillar: self.pillar, variables };
        match templates::render(master, arena, order.user, &own) {
            Ok(Some(rendered)) => {
                for warning in rendered.warnings.iter() {
                    self.orchestration.warn(warning.to_string());
                }
                return rendered.document.value.is_truthy().then(|| Rc::new(File { sls, env, rendered }));
            }
            Ok(None) => self.fail(if_missing.to_owned()),
            Err(mut report) => {
                // The line may hold a part of a secret, or something made from one, which masking would miss.
                report.rendered.take_if(|_| self.orchestration.secrets.lock().count() > 0);
                self.fail(format!("Rendering SLS '{env}:{sls}' failed: {report}"));
            }
        }
        None
    }

    fn extensions(&mut self, file: &Rc<File<'a>>, body: Value<'a>) {
        let Some(extensions) = body.as_dict() else {
            return self.fail(format!("Extension value in SLS '{}' is not a dictionary", file.sls));
        };
        for (id, body) in extensions.iter() {
            if body.as_dict().is_none() {
                self.fail(format!("Extension name '{id}' in SLS '{}' is not a dictionary", file.sls));
                continue;
            }
            let extension = Declaration::read(self.arena, file, id, body, &mut self.tree.errors);
            self.tree.extensions.push(extension);
        }
    }

    /// The environment and the absolute name that an entry of `include` stands for.
    fn included(&mut self, file: &File<'a>, entry: Value<'a>) -> Option<(&'a str, String)> {
        let within = format!("within SLS '{}:{}'", file.env, file.sls);
        let (env, name) = match entry.as_dict().and_then(|entry| entry.iter().last()) {
            Some((env, name)) => (self.arena.text(&env.to_string()), name.to_string()),
            None => (file.env, entry.to_string()),
        };
        if env != file.env && !self.has_environment(env) {
            self.fail(format!("Nonexistent saltenv '{env}' found in include of '{name}' {within}"));
            return None;
        }
        let rest = name.trim_start_matches('.');
        if rest.len() == name.len() {
            return Some((env, name));
        }
        let mut parts: Vec<_> = file.sls.split('.').collect();
        if file.rendered.document.file.name.ends_with("/init.sls") && parts.last() != Some(&"init") {
            parts.push("init");
        }
        let Some(kept) = parts.len().checked_sub(name.len() - rest.len()) else {
            self.fail(format!("Attempted relative include of '{name}' {within} goes beyond top level package "));
            return None;
        };
        Some((env, [&parts[..kept], &[rest]].concat().join(".")))
    }

    /// The pattern itself if nothing matches it, so that it is reported as missing.
    fn matching(&mut self, env: &str, pattern: &str) -> Vec<&'a str> {
        let mut names = Vec::new();
        if glob::has_magic(pattern) {
            match self.orchestration.master.pillar.evaluator.own_sls_matching(self.arena, env, pattern) {
                Ok(found) => names.extend(found.iter().map(|name| self.arena.text(name))),
                Err(problem) => self.fail(format!("Cannot list the SLS files that match '{pattern}': {problem}")),
            }
        }
        if names.is_empty() { vec![self.arena.text(pattern)] } else { names }
    }

    /// In doubt it has, and reading from it gives the reason.
    fn has_environment(&self, env: &str) -> bool {
        let known = self.orchestration.master.files.envs(&[]);
        known.ok().is_none_or(|known| known.iter().any(|name| name == env || name == "__env__"))
    }

    fn merge(&mut self, all: &mut Declarations<'a>, more: Declarations<'a>) {
        for (id, declaration) in more {
            match all.get(id) {
                Some(first) => self.fail(format!(
                    "Detected conflicting IDs, SLS IDs need to be globally unique.\n    The conflicting ID is '{id}' \
                     and is found in SLS '{}:{}' and SLS '{}:{}'",
                    first.file.env, first.file.sls, declaration.file.env, declaration.file.sls
                )),
                None => _ = all.insert(id, declaration),
            }
        }
    }

    fn fail(&mut self, error: String) {
        self.tree.errors.of_rendering.push(error);
    }
}
