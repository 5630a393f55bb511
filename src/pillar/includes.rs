//! Renders the SLS files that the top gives a minion, with their includes, and merges them.
//!
//! In Salt 3007: `salt.pillar.Pillar.render_pstate`, `salt.pillar.Pillar.render_pillar`.

use std::rc::Rc;

use foldhash::{HashMap, HashSet};

use super::top::{Section, Target, Top};
use crate::model::text::{shorten, suggestion};
use crate::model::{Dict, Value, budget, glob, merge};
use crate::render::{Document, Failure, MASK, Spot};
use crate::sls::compilation::Compilation;
use crate::sls::environment::{Environment, File};
use crate::sls::fault::{Kind, SlsError};
use crate::sls::run::Run;
use crate::sls::trace::Layer;

pub(super) const MISSING_IN_SECRET: &str =
    "there is no SLS of the name that a secret gives here; --show-secrets shows it";

/// The files of one environment.
struct Walk<'w, 'a> {
    compilation: &'w Compilation<'w, 'a>,
    run: &'w Run<'a>,
    section: &'w Section<'a>,
    environment: &'w Environment,
    /// An include reuses a file's own data, without its includes. `None` for a file that failed.
    rendered: HashMap<String, Option<Own<'a>>>,
    /// The top file and the includes that led here, each with the name as it wrote it.
    chain: Vec<(Rc<Document<'a>>, &'a str)>,
}

#[derive(Clone)]
struct Own<'a> {
    document: Rc<Document<'a>>,
    defaults: Option<&'a Dict<'a>>,
    has_includes: bool,
}

/// One entry of an `include` list.
pub(super) struct Include<'a> {
    pub name: &'a str,
    /// Where to nest the data, as `a:b`.
    key: Option<&'a str>,
}

impl<'a> Compilation<'_, 'a> {
    pub fn merge_matching(&self, top: &Top<'a>, pillar: &'a Dict<'a>) {
        let sections = top.0.iter().filter(|section| self.pillarenv.is_none_or(|env| env == section.env));
        let mut matched: Vec<(_, Vec<_>)> = sections
            .map(|section| {
                (section, section.targets.iter().filter(|target| self.matches(&section.env, target)).collect())
            })
            .collect();
        let order = &self.run.config.pillar.env_order;
        matched.sort_by_key(|(section, _)| order.iter().position(|env| *env == section.env).unwrap_or(order.len()));
        for (section, targets) in matched {
            let Some(first) = targets.iter().find(|target| !target.names.is_empty()) else { continue };
            match self.environment(&section.env).filter(|environment| !environment.roots.is_empty()) {
                Some(environment) => {
                    let (rendered, chain) = Default::default();
                    Walk { compilation: self, run: self.run, section, environment, rendered, chain }
                        .merge_all(&targets, pillar);
                }
                None => self.report_no_roots(&section.env, first),
            }
        }
    }

    fn report_no_roots(&self, env: &str, target: &Target<'a>) {
        let cause = match (self.is_git, self.saltenv) {
            (true, Some(own)) => {
                format!("the target is for the environment '{}', but this remote is '{own}'", shorten(env))
            }
            _ => {
                let near = suggestion(env, self.environments.iter().map(|environment| &environment.name));
                format!("the target is for the environment '{}', which has no pillar_roots{near}", shorten(env))
            }
        };
        // Salt counts `base` as known even where it has no roots.
        let kind = if env == "base" || self.environment(env).is_some() { Kind::Warning } else { Kind::Environment };
        self.run.fail(SlsError::new(kind, target.blame(cause)).about(env, None));
    }
}

impl<'a> Walk<'_, 'a> {
    fn merge_all(&mut self, targets: &[&Target<'a>], pillar: &'a Dict<'a>) {
        let mut seen = HashSet::default();
        for target in targets {
            for &pattern in target.names.iter().filter(|&&pattern| seen.insert(pattern)) {
                self.chain.push((target.document.clone(), pattern));
                let mut names = if glob::has_magic(pattern) { self.matching(pattern) } else { Vec::new() };
                if names.is_empty() {
                    names.push(pattern.to_owned());
                }
                for name in names {
                    if let Some(Value::Dict(data)) = self.render(&name, None) {
                        self.run.merge(pillar, data);
                    }
                }
                self.chain.pop();
            }
        }
    }

    /// A file's data with that of its includes.
    fn render(&mut self, sls: &str, defaults: Option<&'a Dict<'a>>) -> Option<Value<'a>> {
        let _level = budget::descend();
        let file = self.environment.read_sls(self.run, sls).transpose().or_else(|| self.report_missing(sls))?;
        let outcome = file.and_then(|file| Ok((file, self.compilation.render(self.environment, sls, file, defaults)?)));
        let (file, document) = match outcome {
            Ok(rendered) => rendered,
            Err(failure) => {
                self.rendered.insert(sls.to_owned(), None);
                self.fail(Kind::Render, sls, failure);
                return None;
            }
        };
        self.run.note_document(&document);
        let includes = document.value.field("include");
        let own = Own { document: document.clone(), defaults, has_includes: includes.is_some() };
        self.rendered.insert(sls.to_owned(), Some(own));
        match (document.value, includes) {
            (Value::Dict(data), Some(Value::List(entries))) => {
                data.remove("include");
                return Some(self.with_includes(sls, file, &document, entries.to_vec(), defaults).into());
            }
            (_, Some(other)) => self.fail(Kind::IncludeNotList, sls, not_a_list(&document, other)),
            (Value::Dict(_), None) => {}
            (other, None) if other.is_truthy() => self.fail(Kind::NotMapping, sls, not_a_mapping(&document)),
            _ => {}
        }
        Some(self.layer(&document))
    }

    fn with_includes(
        &mut self,
        sls: &str,
        file: File<'a>,
        document: &Rc<Document<'a>>,
        entries: Vec<Value<'a>>,
        mut defaults: Option<&'a Dict<'a>>,
    ) -> &'a Dict<'a> {
        let mut parts = Vec::new();
        let own_first = self.run.config.pillar.includes_override_sls;
        parts.extend(own_first.then(|| self.layer(document)));
        for entry in entries {
            // An entry's defaults stay in force for the plain names after it, as in Salt.
            let Some(include) = Include::read(entry, &mut defaults) else {
                let cause = format!(
                    "an include must be NAME or NAME: {{defaults: ..., key: ...}}, not {}",
                    shorten(&format!("{entry:?}"))
                );
                let failure = document.blame(Failure::new("include", cause), document.place_of_word("include"));
                self.fail(Kind::IncludeNotList, sls, failure);
                continue;
            };
            self.chain.push((document.clone(), include.name));
            let mut done: Option<String> = None;
            for name in self.resolve(sls, file, include.name) {
                // Salt finds most names twice. Merging the same data again changes nothing.
                let is_plain = |own: &Option<Own<'_>>| own.as_ref().is_none_or(|own| !own.has_includes);
                if done.as_ref() != Some(&name) || !self.rendered.get(&name).is_none_or(is_plain) {
                    parts.extend(self.include(&name, include.key, defaults));
                }
                done = Some(name);
            }
            self.chain.pop();
        }
        parts.extend((!own_first).then(|| self.layer(document)));

        let mut parts = parts.into_iter().filter_map(Value::as_dict);
        let merged = merge::copy_dict(self.run.arena, parts.next().unwrap_or_else(|| self.run.arena.empty_dict()));
        for part in parts {
            self.run.merge(merged, part);
        }
        merged
    }

    fn include(&mut self, sls: &str, key: Option<&'a str>, defaults: Option<&'a Dict<'a>>) -> Option<Value<'a>> {
        let first_layer = self.run.layer_count();
        let data = match self.rendered.get(sls) {
            None => self.render(sls, defaults)?,
            Some(own) => {
                let own = own.as_ref()?;
                let given =
                    |defaults: Option<&'a Dict<'a>>| defaults.filter(|given| !given.is_empty()).map(Value::Dict);
                if given(defaults).is_some() && given(defaults) != given(own.defaults) {
                    let cause = format!("'{}' is rendered only once, so these defaults have no effect", shorten(sls));
                    self.fail_at_name(Kind::Warning, sls, cause);
                }
                self.layer(&own.document)
            }
        };
        let keys = key.into_iter().flat_map(|key| key.split(':'));
        self.run.observe(|trace| trace.layers[first_layer..].iter_mut().for_each(|layer| layer.nest(keys.clone())));
        data.is_truthy().then(|| keys.rfold(data, |inner, key| self.run.arena.dict([(key, inner)]).into()))
    }

    fn resolve(&self, sls: &str, file: File<'a>, written: &str) -> Vec<String> {
        let [from_root, resolved] = meanings(sls, file, written);
        let mut names = self.matching(&from_root);
        if let Some(namesake) = names.first().filter(|_| written.starts_with('.') && from_root != resolved) {
            let cause = format!("this relative include also takes '{}' from the root", shorten(namesake));
            self.fail_at_name(Kind::Warning, sls, cause);
        }
        names.extend(if from_root == resolved { names.clone() } else { self.matching(&resolved) });
        if names.is_empty() { vec![resolved] } else { names }
    }

    fn matching(&self, pattern: &str) -> Vec<String> {
        self.environment.sls_matching(self.run, pattern).unwrap_or_else(|cause| {
            self.fail_at_name(Kind::Render, pattern, cause);
            Vec::new()
        })
    }

    /// A file's own data, which is about to be merged.
    fn layer(&self, document: &Rc<Document<'a>>) -> Value<'a> {
        self.run.observe(|trace| trace.layers.push(Layer::of(document, self.run.origin_of(document.file.name))));
        document.value
    }

    fn report_missing<T>(&self, sls: &str) -> Option<T> {
        if !self.section.excused.contains(&sls) {
            let stem = shorten(&sls.replace('.', "/"));
            let known = self.environment.sls_names(self.run, "").unwrap_or_default();
            let cause = match glob::has_magic(sls) {
                true => format!("no SLS matches '{}'", shorten(sls)),
                false if known.contains(sls) => {
                    format!("'{}' cannot be read: each dot in a name stands for a /", shorten(sls))
                }
                false => format!("there is no {stem}.sls and no {stem}/init.sls{}", suggestion(sls, known)),
            };
            self.fail_at_name(Kind::Missing, sls, cause);
        }
        None
    }

    /// Blames the line that named the file.
    fn fail_at_name(&self, kind: Kind, sls: &str, cause: String) {
        let Some(((document, name), outer)) = self.chain.split_last() else { return };
        let stage = if outer.is_empty() { "top" } else { "include" };
        let is_secret = self.run.is_secret(document, name);
        let cause = if is_secret && kind == Kind::Missing { MISSING_IN_SECRET.into() } else { cause };
        let sls = if is_secret { MASK } else { sls };
        let failure = document.blame(Failure::new(stage, cause), document.place_of_word(name));
        self.run.fail(SlsError::new(kind, chained(failure, outer)).about(&self.section.env, Some(sls)));
    }

    fn fail(&self, kind: Kind, sls: &str, failure: Failure) {
        self.run.fail(SlsError::new(kind, chained(failure, &self.chain)).about(&self.section.env, Some(sls)));
    }
}

/// Salt takes an include both as a name from the root and as it resolves, and merges all that it finds.
pub(super) fn meanings(sls: &str, file: File<'_>, written: &str) -> [String; 2] {
    let resolved = match (written.strip_prefix('.'), sls.rsplit_once('.')) {
        (None, _) => written.to_owned(),
        (Some(rest), _) if file.relative.ends_with("/init.sls") => format!("{sls}.{rest}"),
        (Some(rest), Some((parent, _))) => format!("{parent}.{rest}"),
        (Some(rest), None) => rest.to_owned(),
    };
    [written.trim_start_matches('.').replace('/', "."), resolved]
}

pub(super) fn not_a_list(document: &Document<'_>, include: Value<'_>) -> Failure {
    let failure = Failure::new("include", format!("include must be a list, but is a {}", include.type_name()));
    document.blame(failure, document.place_of_word("include"))
}

pub(super) fn not_a_mapping(document: &Document<'_>) -> Failure {
    let start = document.text.lines().take_while(|line| line.trim().is_empty() || line.starts_with('#'));
    let start = start.map(|line| line.len() + 1).sum::<usize>().min(document.text.len());
    let cause = format!("an SLS must be a mapping of keys to values, but this is a {}", document.value.type_name());
    Failure::new("merge", cause).at(document.place_of(start))
}

fn chained(mut failure: Failure, links: &[(Rc<Document<'_>>, &str)]) -> Failure {
    let spot = |(document, name): &(Rc<Document<'_>>, &str)| match document.place_of_word(name) {
        Some(place) => place.into(),
        None => Spot { path: document.file.name.to_owned(), ..Spot::default() },
    };
    failure.chain.splice(..0, links.iter().map(spot));
    failure
}

impl<'a> Include<'a> {
    pub fn read(entry: Value<'a>, defaults: &mut Option<&'a Dict<'a>>) -> Option<Self> {
        let Some(entry) = entry.as_dict() else { return Some(Include { name: entry.as_str()?, key: None }) };
        let (name, settings) = entry.entry_at(0)?;
        let setting = |name| settings.field(name).filter(|value| value.is_truthy());
        settings.as_dict()?;
        *defaults = setting("defaults").map_or(Some(None), |given| given.as_dict().map(Some))?;
        Some(Include { name: name.as_str()?, key: setting("key").map_or(Some(None), |key| key.as_str().map(Some))? })
    }
}
