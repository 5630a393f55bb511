//! Reads the top files, and finds which SLS names a minion's targets give.
//!
//! In Salt 3007: `salt.pillar.Pillar.get_tops`, `salt.pillar.Pillar.merge_tops`, `salt.pillar.Pillar.top_matches`.

use std::rc::Rc;

use crate::model::lookup::Pattern;
use crate::model::text::{parse_int, shorten, suggestion};
use crate::model::{Dict, RelPath, Value, budget, target};
use crate::render::{Document, Failure, FailureKind, MASK};
use crate::sls::compilation::Compilation;
use crate::sls::environment::Environment;
use crate::sls::fault::{Kind, SlsError};
use crate::sls::trace::TargetSeen;

/// Each environment's targets, in the order that they apply.
#[derive(Default)]
pub struct Top<'a>(pub Vec<Section<'a>>);

/// What the top files say for one environment.
pub struct Section<'a> {
    pub env: String,
    pub targets: Vec<Target<'a>>,
    /// The names that `ignore_missing` excuses.
    pub excused: Vec<&'a str>,
    /// Each target's position in `targets`.
    positions: &'a Dict<'a>,
}

/// One target expression of a top file, with the SLS names that it gives.
pub struct Target<'a> {
    pub names: Vec<&'a str>,
    pub document: Rc<Document<'a>>,
    pub expression: Value<'a>,
    pub matcher: Option<Value<'a>>,
    order: i64,
    /// The mapping that it is a key of.
    section: &'a Dict<'a>,
}

impl<'a> Compilation<'_, 'a> {
    pub fn top(&self) -> Top<'a> {
        let mut top = Top::default();
        for document in self.top_files() {
            if let Err(failure) = self.add_sections(&mut top, &document, false) {
                self.run.fail(SlsError::new(Kind::TopShape, failure));
                return Top::default();
            }
        }
        for section in top.0.iter_mut() {
            section.targets.sort_by_key(|target| target.order);
        }
        top
    }

    pub fn matches(&self, env: &str, target: &Target<'a>) -> bool {
        let outcome = target.test(&self.subject());
        match &outcome {
            Err(error @ target::Error::Malformed(_)) => {
                self.warn(env, None, target.blame(format!("{error}; it never matches")))
            }
            Err(error) => {
                self.run.fail(SlsError::new(Kind::TopRender, target.blame(error.to_string())).about(env, None))
            }
            Ok(_) => {}
        }
        let matched = outcome == Ok(true);
        self.run.observe(|trace| {
            let mut spot = target.blame("").spot.unwrap_or_default();
            spot.origin = self.run.origin_of(&spot.path);
            trace.targets.push(TargetSeen {
                env: env.to_owned(),
                target: target.expression.to_string(),
                matcher: target.matcher.map_or_else(|| "compound".into(), |name| name.to_string()),
                names: target.names.iter().map(|name| name.to_string()).collect(),
                matched,
                spot,
            });
        });
        matched
    }

    /// Each main top file, followed by those that it includes.
    fn top_files(&self) -> Vec<Rc<Document<'a>>> {
        let options = &self.run.config.pillar;
        let asked = if self.is_git { self.saltenv } else { self.run.request.saltenv.as_deref() };
        let only = self.pillarenv.or_else(|| options.only_saltenv_top.then(|| asked.unwrap_or("base")));
        let mut environments: Vec<_> =
            self.environments.iter().filter(|env| only.is_none_or(|only| only == env.name)).collect();
        environments.sort_by_key(|environment| environment.name != "base");
        let Ok(path) = RelPath::new(&options.state_top) else { return Vec::new() };

        let mut documents = Vec::new();
        for &environment in &environments {
            let file = environment.read(self.run, &path);
            match file.and_then(|file| file.map(|file| self.render(environment, "", file, None)).transpose()) {
                Ok(None) => {}
                Ok(Some(document)) => {
                    documents.push(document.clone());
                    documents.extend(self.included_tops(environment, &document));
                }
                Err(failure) => {
                    self.run.fail(SlsError::new(Kind::TopRender, failure).about(&environment.name, None));
                    return documents;
                }
            }
        }
        let mut present = environments.iter().filter(|environment| self.is_git || environment.exists_on_disk(self.run));
        if documents.is_empty()
            && let Some((environment, root)) =
                present.find_map(|environment| Some((environment, environment.roots.first()?)))
        {
            let mut failure = Failure::new("top", "there is no such top file, so no SLS is read from these roots")
                .in_file(&root.snapshot.location(path.as_str()));
            failure.kind = FailureKind::NoTopFile;
            if let Some(spot) = failure.spot.as_mut() {
                spot.origin = root.snapshot.origin().map(str::to_owned);
            }
            self.warn(&environment.name, None, failure);
        }
        documents
    }

    fn included_tops(&self, environment: &Environment, main: &Document<'a>) -> Vec<Rc<Document<'a>>> {
        let Some(included) = main.value.field("include") else { return Vec::new() };
        let at_word = |word: &str, cause: String| main.blame(Failure::new("top", cause), main.place_of_word(word));
        let fail =
            |name, failure| self.run.fail(SlsError::new(Kind::TopRender, failure).about(&environment.name, name));
        let Some(mut names) = members(self, included) else {
            fail(None, at_word("include", "include must be a list of top files".into()));
            return Vec::new();
        };
        let seen = self.run.arena.empty_dict();
        names.retain(|&name| !name.is_hashable() || seen.insert(name, Value::None).is_none());
        let mut documents = Vec::new();
        for name in names.iter().map(|name| self.run.arena.text(&name.to_string())) {
            let missing = || {
                if self.run.is_secret(main, name) {
                    return at_word(name, super::includes::MISSING_IN_SECRET.into());
                }
                let near = suggestion(name, environment.sls_names(self.run, "").unwrap_or_default());
                at_word(name, format!("there is no top file '{}'{near}", shorten(name)))
            };
            let file = environment.read_sls(self.run, name).and_then(|file| file.ok_or_else(missing));
            match file.and_then(|file| self.render(environment, "", file, None)) {
                Ok(document) => documents.push(document),
                Err(failure) => fail(Some(if self.run.is_secret(main, name) { MASK } else { name }), failure),
            }
        }
        for document in documents.iter().filter(|document| document.value.field("include").is_some()) {
            let failure = Failure::new("top", "an included top file cannot include others; this is ignored");
            self.warn(&environment.name, None, document.blame(failure, document.place_of_word("include")));
        }
        documents
    }

    /// With `is_sketch`, an environment or a target is passed over if it has nothing, or only a text.
    pub(super) fn add_sections(
        &self,
        top: &mut Top<'a>,
        document: &Rc<Document<'a>>,
        is_sketch: bool,
    ) -> Result<(), Failure> {
        let is_open = |value: Value<'a>| is_sketch && matches!(value, Value::None | Value::Str(_));
        let Some(sections) = document.value.as_dict() else {
            let cause = format!("a top file must map environments to targets, but is a {}", document.value.type_name());
            return Err(Failure::new("top", cause).at(document.place_of(0)));
        };
        for (env, targets) in sections.iter().filter(|(env, _)| env.as_str() != Some("include")) {
            let Some(targets) = targets.as_dict() else {
                if targets.length() == Some(0) || is_open(targets) {
                    continue;
                }
                let cause =
                    format!("the environment {env:?} must map targets to lists, but is a {}", targets.type_name());
                return Err(document.blame(Failure::new("top", cause), document.place_of_key(sections, env)));
            };
            let env = env.to_string();
            for (expression, entries) in targets.iter().filter(|(_, entries)| !is_open(*entries)) {
                let position = top.0.iter().position(|section| section.env == env).unwrap_or_else(|| {
                    let positions = self.run.arena.empty_dict();
                    top.0.push(Section { env: env.clone(), targets: Vec::new(), excused: Vec::new(), positions });
                    top.0.len() - 1
                });
                let document = document.clone();
                let target =
                    Target { names: Vec::new(), document, expression, matcher: None, order: 0, section: targets };
                self.add_target(&mut top.0[position], target, entries)?;
            }
        }
        Ok(())
    }

    fn add_target(&self, section: &mut Section<'a>, mut target: Target<'a>, entries: Value<'a>) -> Result<(), Failure> {
        let not_a_list = |target: &Target<'a>| {
            target.blame(format!(
                "the target {:?} needs a list of SLS names, but has a {}",
                target.expression,
                entries.type_name()
            ))
        };
        if entries.as_str().is_some() {
            self.warn(&section.env, None, not_a_list(&target));
        }
        let mut ignore_missing = false;
        for entry in members(self, entries).ok_or_else(|| not_a_list(&target))? {
            budget::spend(1);
            match entry {
                Value::Str(name) => target.names.push(name),
                Value::Dict(settings) => {
                    target.matcher = settings.field("match").or(target.matcher);
                    ignore_missing |= settings.field("ignore_missing").is_some_and(Value::is_truthy);
                    target.order = match settings.field("order") {
                        None => target.order,
                        Some(Value::Str(text)) => {
                            parse_int(self.run.arena, text, 10).and_then(Value::as_int).unwrap_or(0)
                        }
                        Some(order) => order.as_float().ok_or_else(|| target.blame("order must be a number"))? as i64,
                    };
                }
                Value::None => {}
                other => {
                    let cause = format!(
                        "YAML reads {} as a {}, so it is skipped; quote it",
                        shorten(&other.to_string()),
                        other.type_name()
                    );
                    self.warn(&section.env, None, target.blame(cause));
                }
            }
        }
        if ignore_missing {
            section.excused.extend(&target.names);
        }
        let Some(position) = section.positions.get(target.expression).and_then(Value::as_int) else {
            section.positions.push_new(target.expression, section.targets.len().into());
            section.targets.push(target);
            return Ok(());
        };
        let earlier = &mut section.targets[position as usize];
        if earlier.names.iter().any(|name| !target.names.contains(name)) {
            let place = earlier.blame("").spot.unwrap_or_default().short();
            let cause = format!("the target {:?} replaces its list at {place}, which is lost", target.expression);
            self.warn(&section.env, None, target.blame(cause));
        }
        *earlier = target;
        Ok(())
    }
}

impl Target<'_> {
    pub fn test(&self, subject: &target::Subject<'_, '_>) -> Result<bool, target::Error> {
        let (kind, text) = self.read()?;
        subject.matches(kind, text, ":")
    }

    /// Also finds the parts that no minion can match, which `test` takes for false.
    pub fn review(&self, subject: &target::Subject<'_, '_>) -> Result<(), target::Error> {
        let (kind, text) = self.read()?;
        target::review(kind, text, ":", subject.nodegroups)?;
        self.test(subject).map(drop)
    }

    fn read(&self) -> Result<(target::Kind, &str), target::Error> {
        let named = |name: Value<'_>| target::Kind::named(&name.to_string());
        let kind = self.matcher.map_or(Ok(target::Kind::Compound(Pattern::Glob)), named)?;
        let not_text = || format!("YAML reads it as a {}; quote it", self.expression.type_name());
        Ok((kind, self.expression.as_str().ok_or_else(|| target::Error::Malformed(not_text()))?))
    }

    pub fn blame(&self, cause: impl Into<String>) -> Failure {
        self.document.blame(Failure::new("top", cause), self.document.place_of_key(self.section, self.expression))
    }
}

/// What Python's `for` makes of a value: Salt walks a mapping's keys and a text's letters like a list.
fn members<'a>(compilation: &Compilation<'_, 'a>, value: Value<'a>) -> Option<Vec<Value<'a>>> {
    match value {
        Value::Dict(dict) | Value::Set(dict) => Some(dict.keys().collect()),
        Value::Str(text) => Some(text.chars().map(|letter| compilation.run.arena.str(letter.to_string())).collect()),
        other => other.as_items(),
    }
}

impl<'a> Target<'a> {
    /// As Salt's merged top holds it: the matcher, then each name once.
    pub fn entry(&self, arena: &'a crate::model::Arena) -> (Value<'a>, Value<'a>) {
        let matcher = self.matcher.map(|matcher| Value::Dict(arena.dict([("match", matcher)])));
        let names = arena.dict(self.names.iter().map(|&name| (name, Value::None)));
        (self.expression, arena.list(matcher.into_iter().chain(names.keys())))
    }
}
