//! Compares each minion's pillar with the one that Salt last served it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::OnceLock;
use std::time::SystemTime;

use parking_lot::Mutex;

use super::Inspector;
use super::changes::{Changes, Found, Group};
use crate::config::roots::ANY_ENV;
use crate::model::pack::Pack;
use crate::model::{Arena, MinionId, Packed, SaltEnv, Value};
use crate::render::MASK;
use crate::sls::{RenderOptions, Rendered, Request};
use crate::source::{Directory, Snapshot};
use crate::store::cached_pillars::{CachedPillar, CachedPillars, Pillarenv};

/// Each costs two renders for every minion that differs.
const MOST_ENVIRONMENTS: usize = 50;

/// The result of `check --against-cache`.
pub struct Comparison {
    pub minions: BTreeMap<MinionId, Verdict>,
    /// From the cached pillar to ours.
    pub groups: Vec<Group>,
    pub reads_git: bool,
    /// Whether a remote's branch is `__env__`. Salt's runner does not fetch for such environments; only its poll does.
    pub has_dynamic_remote: bool,
}

/// How one minion's pillar compares with the cached one.
pub struct Verdict {
    pub result: Outcome,
    pub remarks: Vec<Remark>,
    pub cached_at: Option<SystemTime>,
}

/// Whether a minion's two pillars are the same.
#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    Identical,
    Differs,
    NotCompared,
}

/// Something that helps to read a verdict.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Remark {
    /// The result is that of a render with this `pillarenv`.
    Pillarenv(String),
    Saltenv(String),
    /// Only the order of some keys differs.
    Reordered,
    /// The entry is older than the pillar's last change, which was at this time.
    Outdated(SystemTime),
    /// The entry has every key that we serve, as after a `pillar=` override.
    Overridden,
    FailedInSalt,
    FailsHere,
    NoEntry,
    Unreadable(String),
}

/// Gathers the verdicts while the pillars are rendered.
pub(super) struct Comparer<'c> {
    inspector: &'c Inspector,
    render_options: &'c RenderOptions,
    cache: CachedPillars,
    environments: Vec<String>,
    roots_changed: OnceLock<Option<SystemTime>>,
    verdicts: Mutex<BTreeMap<MinionId, Verdict>>,
    changes: Changes,
}

impl<'c> Comparer<'c> {
    pub fn new(inspector: &'c Inspector, render_options: &'c RenderOptions) -> Result<Self, String> {
        let config = &inspector.evaluator.config;
        let is_async = config.opts().get("master_async_mworker").is_some_and(Packed::is_truthy);
        let causes =
            [(!config.minion_data_cache, "minion_data_cache is off"), (is_async, "master_async_mworker is on")];
        if let Some((_, cause)) = causes.iter().find(|(holds, _)| *holds) {
            return Err(format!(
                "{cause}, so Salt caches no pillar; change that, restart Salt and refresh every pillar"
            ));
        }
        Ok(Comparer {
            cache: CachedPillars::open(&config.cachedir).map_err(|error| error.to_string())?,
            environments: known_environments(inspector, render_options),
            roots_changed: OnceLock::new(),
            verdicts: Mutex::default(),
            changes: Changes::default(),
            inspector,
            render_options,
        })
    }

    /// `rendered` is for `request`, which is what the minion usually sends.
    pub fn compare(&self, request: &Request<'_>, rendered: &Rendered<'_>) {
        let verdict = match self.cache.newest(&request.id) {
            Ok(Some(cached)) => self.judge(request, rendered, &cached),
            Ok(None) => Verdict::not_compared(Remark::NoEntry),
            Err(error) => Verdict::not_compared(Remark::Unreadable(error.to_string())),
        };
        self.verdicts.lock().insert(request.id.clone(), verdict);
    }

    /// `skipped` are the minions without grains, each with the reason where it is a fault.
    pub fn finish(self, skipped: &[(MinionId, Option<String>)]) -> Comparison {
        let mut minions = self.verdicts.into_inner();
        for (id, problem) in skipped {
            minions
                .insert(id.clone(), Verdict::not_compared(problem.clone().map_or(Remark::NoEntry, Remark::Unreadable)));
        }
        let entries = || self.inspector.evaluator.config.pillar.git_entries();
        let reads_git = entries().next().is_some();
        let has_dynamic_remote = entries().any(|entry| entry.branch == ANY_ENV);
        Comparison { minions, groups: self.changes.grouped(), reads_git, has_dynamic_remote }
    }

    fn judge(&self, usual: &Request<'_>, rendered: &Rendered<'_>, cached: &CachedPillar) -> Verdict {
        let Some((environment, request)) = self.closest_request(usual, rendered, cached) else {
            return self.verdict(usual, rendered, cached);
        };
        let arena = Arena::default();
        let mut verdict =
            self.verdict(&request, &self.inspector.evaluator.render(&arena, &request, self.render_options), cached);
        verdict.remarks.insert(0, environment);
        verdict
    }

    fn verdict(&self, request: &Request<'_>, rendered: &Rendered<'_>, cached: &CachedPillar) -> Verdict {
        let arena = Arena::default();
        let [old, new] = self.sides(&arena, cached, rendered);
        let found = differences(&arena, old, new);
        let mut remarks = Vec::new();
        if found.is_empty() {
            remarks.extend((old.packed() != new.packed()).then_some(Remark::Reordered));
            return Verdict { result: Outcome::Identical, remarks, cached_at: Some(cached.time) };
        }
        let failures =
            [(old.field("_errors").is_some(), Remark::FailedInSalt), (!rendered.errors.is_empty(), Remark::FailsHere)];
        if failures.iter().any(|(has_failed, _)| *has_failed) {
            // A failed pillar is partial, so its changes say nothing.
            remarks.extend(failures.into_iter().filter_map(|(has_failed, remark)| has_failed.then_some(remark)));
        } else {
            self.record(&arena, &request.id, &found, rendered);
            let is_superset = found.iter().all(|found| found.sides[0].is_some());
            remarks.extend(is_superset.then_some(Remark::Overridden));
        }
        remarks.extend(self.last_change(request).filter(|time| *time > cached.time).map(Remark::Outdated));
        Verdict { result: Outcome::Differs, remarks, cached_at: Some(cached.time) }
    }

    /// The request for another environment, if one comes closer to the entry than the usual request.
    fn closest_request<'r>(
        &self,
        usual: &Request<'r>,
        rendered: &Rendered<'_>,
        cached: &CachedPillar,
    ) -> Option<(Remark, Request<'r>)> {
        let in_pillarenv =
            |env: &String| (Remark::Pillarenv(env.clone()), Request { pillarenv: Some(env.clone()), ..usual.clone() });
        let in_saltenv =
            |env: &String| (Remark::Saltenv(env.clone()), Request { saltenv: Some(env.clone()), ..usual.clone() });
        if self.inspector.given.pillarenv.is_some() || self.inspector.given.saltenv.is_some() {
            return None;
        }
        let pillarenvs = match &cached.pillarenv {
            Pillarenv::Named(env) => return Some(in_pillarenv(&env.to_string())),
            Pillarenv::Unset => &[],
            Pillarenv::Unrecorded => self.environments.as_slice(),
        };
        let mut arena = Arena::default();
        let mut closest = None;
        // If the usual render fails, only a perfect match shows that the entry is from elsewhere.
        let mut least = self.distance(&arena, cached, rendered).unwrap_or(1);
        let mut others = pillarenvs.iter().map(in_pillarenv).chain(self.environments.iter().map(in_saltenv));
        while least > 0
            && let Some((remark, request)) = others.next()
        {
            arena.reset();
            let distance =
                self.distance(&arena, cached, &self.inspector.evaluator.render(&arena, &request, self.render_options));
            if let Some(distance) = distance.filter(|&distance| distance < least) {
                (closest, least) = (Some((remark, request)), distance);
            }
        }
        closest
    }

    /// The number of values that differ. A failed render has none, unless Salt's failed alike.
    fn distance(&self, arena: &Arena, cached: &CachedPillar, rendered: &Rendered<'_>) -> Option<usize> {
        let [old, new] = self.sides(arena, cached, rendered);
        let found = differences(arena, old, new);
        let weight = |found: &Found<'_>| found.sides.into_iter().flatten().map(count_values).max().unwrap_or(1);
        (found.is_empty() || rendered.errors.is_empty()).then(|| found.iter().map(weight).sum())
    }

    /// The cached pillar and ours, without `pillar_opts`' copy of the options, which is each master's own.
    fn sides<'a>(&self, arena: &'a Arena, cached: &'a CachedPillar, rendered: &Rendered<'_>) -> [Value<'a>; 2] {
        let old = Packed::parse(&cached.packed).map_or(Value::None, |packed| packed.to_value(arena));
        let new = rendered.pillar(arena);
        if self.inspector.evaluator.config.pillar.pillar_opts {
            for pillar in [old, new].into_iter().filter_map(Value::as_dict) {
                _ = pillar.remove("master");
            }
        }
        [old, new]
    }

    fn record<'a>(&self, arena: &'a Arena, id: &MinionId, found: &[Found<'a>], rendered: &Rendered<'_>) {
        let is_open = self.inspector.show_secrets;
        let mask = |value| if is_open { value } else { rendered.secrets.mask_value(arena, value) };
        for found in found {
            let mask_old = |old| if is_open { old } else { mask(hide_unless_kept(arena, old, found.sides[1])) };
            self.changes.add(id, found, mask, mask_old);
        }
    }

    /// When a branch or directory that this request may read was last changed.
    fn last_change(&self, request: &Request<'_>) -> Option<SystemTime> {
        let config = &self.inspector.evaluator.config;
        let wanted = request.pillarenv.as_deref().or(request.saltenv.as_deref()).filter(|env| *env != "base");
        let commits = config.pillar.git_entries().filter_map(|entry| {
            let view = self.render_options.views.iter().find(|(remote, _)| *remote == entry.remote)?.1.as_ref().ok()?;
            let fixed = if entry.branch == ANY_ENV { entry.all_saltenvs.as_deref() } else { Some(&*entry.branch) };
            view.time_of(entry.commit_in(|name| view.commit(name), fixed.or(wanted).unwrap_or(&entry.base)).ok()?)
        });
        let in_roots = self.roots_changed.get_or_init(|| {
            let newest = |root: &std::path::PathBuf| {
                let files = Directory::new(root.clone(), true, &config.limits).files().ok()?;
                files.iter().filter_map(|file| root.join(file.as_str()).metadata().ok()?.modified().ok()).max()
            };
            config.pillar.roots.all().filter_map(newest).max()
        });
        commits.chain(*in_roots).max()
    }
}

impl Comparison {
    pub fn count(&self, result: Outcome) -> usize {
        self.minions.values().filter(|verdict| verdict.result == result).count()
    }
}

impl Verdict {
    fn not_compared(why: Remark) -> Self {
        Verdict { result: Outcome::NotCompared, remarks: vec![why], cached_at: None }
    }
}

/// Those that the configuration names, then those that a directory, branch or tag makes through `__env__`.
fn known_environments(inspector: &Inspector, render_options: &RenderOptions) -> Vec<String> {
    let options = &inspector.evaluator.config.pillar;
    let mut names: Vec<String> = ["base"].into_iter().chain(options.roots.envs()).map(str::to_owned).collect();
    names.extend(options.git_entries().map(|entry| entry.env.as_ref().unwrap_or(&entry.branch).clone()));
    for root in options.roots.named(ANY_ENV).unwrap_or_default() {
        let parent = root.ancestors().find(|path| path.ends_with(ANY_ENV)).and_then(|path| path.parent());
        let listed = parent.and_then(|parent| crate::store::disk::names(parent).ok()).unwrap_or_default();
        names.extend(listed.into_iter().collect::<BTreeSet<_>>());
    }
    let dynamic = options.git_entries().filter(|entry| entry.branch == ANY_ENV);
    let views = dynamic
        .filter_map(|entry| render_options.views.iter().find(|(remote, _)| *remote == entry.remote)?.1.as_ref().ok());
    for view in views {
        let mut refs: Vec<_> = view.branches().chain(view.tags()).collect();
        refs.sort_by_cached_key(|(_, commit)| std::cmp::Reverse(view.time_of(*commit)));
        names.extend(refs.into_iter().map(|(name, _)| name.to_owned()));
    }
    let mut seen = BTreeSet::new();
    names.retain(|name| name != ANY_ENV && SaltEnv::new(name).is_ok() && seen.insert(name.clone()));
    names.truncate(MOST_ENVIRONMENTS);
    names
}

/// Order is left out: Salt 3007 itself merges environments in an order that changes with each start.
fn differences<'a>(arena: &'a Arena, old: Value<'a>, new: Value<'a>) -> Vec<Found<'a>> {
    let mut found = Found::between(arena, old, new);
    found.retain(|found| match found.sides {
        [Some(old), Some(new)] => !found.reordered && !is_same(old, new),
        _ => true,
    });
    found
}

fn is_same<'a>(old: Value<'a>, new: Value<'a>) -> bool {
    match (old, new) {
        (Value::Dict(old), Value::Dict(new)) => {
            old.len() == new.len() && old.iter().all(|(key, old)| new.get(key).is_some_and(|new| is_same(old, new)))
        }
        (Value::List(old), Value::List(new)) => {
            old.len() == new.len() && old.iter().zip(new.iter()).all(|(old, new)| is_same(old, new))
        }
        _ => old.packed() == new.packed(),
    }
}

fn count_values(value: Value<'_>) -> usize {
    value.as_dict().map_or(1, |dict| dict.values().map(count_values).sum::<usize>().max(1))
}

/// The cache does not say which of its values were decrypted, so any that we no longer serve may be a secret.
fn hide_unless_kept<'a>(arena: &'a Arena, old: Value<'a>, new: Option<Value<'a>>) -> Value<'a> {
    match (old, new) {
        (Value::None | Value::Bool(_), _) => old,
        (Value::List(old), Some(Value::List(new))) => {
            let kept: BTreeSet<_> = new.iter().map(|item| item.packed()).collect();
            arena.list(old.iter().map(|item| if kept.contains(&item.packed()) { item } else { MASK.into() }))
        }
        _ => MASK.into(),
    }
}
