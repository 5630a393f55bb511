//! `hold_failing_pillar`: a new commit is rendered for the known minions before it is served.
//!
//! A gated mirror serves the commits that its verdict approves. Each branch or tag whose newest commit is another is
//! tried by itself, so a bad branch holds up no other. In a cluster the leader decides, and all follow its verdict.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::{error, warn};

use super::records::{Minion, Records};
use crate::config::git::Remote;
use crate::config::roots::ANY_ENV;
use crate::config::{Config, Tolerance};
use crate::events::Events;
use crate::exec::Owner;
use crate::exec::lane::Lane;
use crate::keys::Fleet;
use crate::model::pack::Map;
use crate::model::{Arena, MinionId};
use crate::remotes::pins::describe_hold;
use crate::sls::{Evaluator, RenderOptions};
use crate::source::git::{Held, Ruling, Rulings, Verdict, View};
use crate::store::Stores;
use crate::store::pillar_errors::Report;

const HELD_TAG: &str = "saltern/git/held";
const RELEASED_TAG: &str = "saltern/git/released";
/// A held commit is tried again this often, in case a command or a server was to blame after all.
const RETRY_PERIOD: Duration = Duration::from_secs(600);
/// So many renders are queued at once, which leaves healing its turns in the lane.
const BATCH: usize = 128;
const MOST_ERRORS: usize = 5;
const MOST_NAMES: usize = 3;

/// Decides which commits are served, under one configuration.
pub struct Gate {
    evaluator: Arc<Evaluator>,
    stores: Stores,
    fleet: Arc<Fleet>,
    events: Arc<Events>,
    /// What the last round saw. It is locked during a round, also against the gate of another configuration.
    last_round: Arc<Mutex<Option<Round>>>,
}

struct Round {
    /// The generations of the mirrors and of the key ring.
    sources: (u64, u64),
    /// When held commits were last tried.
    time: Instant,
}

impl Gate {
    pub fn new(evaluator: Arc<Evaluator>, stores: &Stores, fleet: Arc<Fleet>, events: Arc<Events>) -> Self {
        Gate { evaluator, stores: stores.clone(), fleet, events, last_round: Arc::default() }
    }

    pub fn successor(&self, evaluator: Arc<Evaluator>) -> Self {
        let gate = Gate::new(evaluator, &self.stores, self.fleet.clone(), self.events.clone());
        Gate { last_round: self.last_round.clone(), ..gate }
    }

    /// Blocks while the renders run in `lane`. With `insists`, held commits are tried again though nothing has changed.
    pub fn review(&self, lane: &Lane, insists: bool) -> Result<(), String> {
        let Evaluator { config, mirrors, gpg_home, .. } = &*self.evaluator;
        let Some(tolerance) = config.hold_failing_pillar.filter(|_| self.stores.replication.is_leader()) else {
            return Ok(());
        };
        let mut last_round = self.last_round.lock();
        let sources = (mirrors.generation(), gpg_home.key_ring().generation());
        let is_repeat =
            last_round.as_ref().is_some_and(|last| last.sources == sources && last.time.elapsed() < RETRY_PERIOD);
        let mut remotes = config.pillar.git_remotes();
        remotes.dedup();
        for remote in &remotes {
            self.review_remote(remote, tolerance, lane, insists || !is_repeat)?;
        }
        if !is_repeat {
            *last_round = Some(Round { sources, time: Instant::now() });
        }
        Ok(())
    }

    /// Removes the verdicts on mirrors that are not gated, which would be out of date if they were again.
    pub fn forget_others(&self) -> Result<(), String> {
        let Evaluator { config, mirrors, .. } = &*self.evaluator;
        let gated = config.pillar.git_entries().filter(|_| config.hold_failing_pillar.is_some());
        let kept: Vec<_> = gated.flat_map(|entry| mirrors.verdict_name(&entry.remote)).collect();
        let names = self.stores.rulings.names().map_err(text)?;
        let others = names.iter().filter(|name| name.starts_with("gate-") && !kept.contains(name));
        let mut others = others.filter(|_| self.stores.replication.is_leader());
        others.try_for_each(|name| self.stores.rulings.put(name, None).map_err(text))
    }

    /// Whether the verdict is about the commits that this node has fetched.
    pub fn has_decided(&self, remote: &Remote) -> bool {
        let mirrors = &self.evaluator.mirrors;
        let (Some(verdict), Ok(newest)) = (mirrors.rulings(remote).verdict, mirrors.newest(remote)) else {
            return true;
        };
        verdict.is_some_and(|verdict| changes(&verdict, &newest).iter().all(|(name, id)| is_held(&verdict, name, id)))
    }

    fn review_remote(&self, remote: &Remote, tolerance: Tolerance, lane: &Lane, retries: bool) -> Result<(), String> {
        let mirrors = &self.evaluator.mirrors;
        // A node that lacks an approved commit has fetched less than the last leader, and would go back.
        let (Ok(newest), false) = (mirrors.newest(remote), mirrors.lacks_ruled_commit(remote)) else { return Ok(()) };
        let served = mirrors.view(remote).unwrap_or_else(|_| newest.clone());
        let Rulings { verdict: known, tries_new, .. } = mirrors.rulings(remote);
        let known = known.flatten();
        let before = known.clone().unwrap_or_else(|| Verdict { approved: ids_of(&served), ..Verdict::default() });
        let changes = changes(&before, &newest);
        let mut verdict = before.clone();
        verdict.held.retain(|name, _| changes.iter().any(|(changed, _)| changed == name));
        for (name, id) in changes.into_iter().filter(|(name, id)| retries || !is_held(&before, name, id)) {
            // A pin may have a failing commit in service, which must not excuse the next.
            let approved = before.approved.get(&name).and_then(|id| newest.find(id));
            let trial = (approved.is_some() || tries_new).then(|| {
                let [old, new] = [approved, newest.commit(&name)].map(|commit| newest.with(&served, &name, commit));
                self.try_on_minions(remote, &name, [old, new], lane)
            });
            match trial.transpose()?.filter(|held| tolerance.is_exceeded(held.failing, held.rendered)) {
                Some(_) if is_held(&before, &name, &id) => {}
                Some(held) => _ = verdict.held.insert(name, Held { commit: id, ..held }),
                None => {
                    verdict.held.remove(&name);
                    _ = match id {
                        Some(id) => verdict.approved.insert(name, id),
                        None => verdict.approved.remove(&name),
                    };
                }
            }
        }
        if known.as_ref() != Some(&verdict) {
            let content = Ruling::Gate(verdict.clone()).packed();
            let stored = self.stores.rulings.put(&mirrors.verdict_name(remote)?, Some(content));
            stored.map_err(|error| format!("New commits of {remote} are not served yet: {error}"))?;
            mirrors.follow_rulings();
            self.announce(&remote.to_string(), &before, &verdict);
        }
        Ok(())
    }

    /// `views` are those with the approved commit of `name`, and with the new one.
    fn try_on_minions(&self, remote: &Remote, name: &str, views: [Arc<View>; 2], lane: &Lane) -> Result<Held, String> {
        let mut rendered = 0;
        let mut failing = 0;
        let mut by_error = BTreeMap::<String, Vec<MinionId>>::new();
        for batch in self.fleet.accepted().chunks(BATCH) {
            let (sender, outcomes) = mpsc::sync_channel(batch.len());
            for id in batch.iter().cloned() {
                let (sender, evaluator, records) = (sender.clone(), self.evaluator.clone(), Records::new(&self.stores));
                let (remote, name, views) = (remote.clone(), name.to_owned(), views.clone());
                lane.spawn(Owner::Master, 0, move |arena| {
                    let minion = records.minion(&id).ok().filter(|minion| minion.grains.is_some());
                    let minion = minion.filter(|minion| may_read(&evaluator.config, &remote, &name, minion));
                    _ = sender.send((id, minion.map(|minion| new_errors(&evaluator, arena, &minion, &remote, &views))));
                });
            }
            drop(sender);
            let outcomes = Vec::from_iter(outcomes);
            if outcomes.len() < batch.len() {
                return Err(format!("New commits of {remote} are not served yet: some trial renders did not run"));
            }
            for (id, errors) in outcomes.into_iter().filter_map(|(id, errors)| Some((id, errors?))) {
                rendered += 1;
                failing += u64::from(!errors.is_empty());
                for line in BTreeSet::from_iter(errors.iter().map(Report::headline)) {
                    by_error.entry(line).or_default().push(id.clone());
                }
            }
        }
        let mut by_error = Vec::from_iter(by_error);
        by_error.sort_by_key(|(_, ids)| std::cmp::Reverse(ids.len()));
        let errors = by_error.into_iter().take(MOST_ERRORS).map(|(line, mut ids)| {
            ids.sort();
            let named = Vec::from_iter(ids.iter().take(MOST_NAMES).map(MinionId::as_str)).join(", ");
            let more = ids.len().checked_sub(MOST_NAMES + 1).map(|count| format!(" and {} more", count + 1));
            format!("{line} (for {named}{})", more.unwrap_or_default())
        });
        Ok(Held { commit: None, failing, rendered, errors: errors.collect(), time: chrono::Utc::now().timestamp() })
    }

    fn announce(&self, url: &str, before: &Verdict, after: &Verdict) {
        let about =
            |name: &str| Map::new().with("remote", url).with("ref", name).with("served", after.approved.get(name));
        for (name, held) in after.held.iter().filter(|(name, held)| !is_held(before, name, &held.commit)) {
            error!("The {}", describe_hold(url, name, held));
            self.events.fire(HELD_TAG, || about(name).with_fields(held));
        }
        for name in before.held.keys().filter(|name| !after.held.contains_key(*name)) {
            warn!("Nothing of {name} in {url} is held back any more");
            self.events.fire(RELEASED_TAG, || about(name));
        }
    }
}

/// The errors that the new commit causes. One that does not come back after a clean render of the old is no such error.
/// The loss of a top file counts as one, since it takes a pillar away without any.
fn new_errors(
    evaluator: &Evaluator,
    arena: &Arena,
    minion: &Minion,
    remote: &Remote,
    views: &[Arc<View>; 2],
) -> Vec<Report> {
    let [old, new] = views.each_ref().map(|view| {
        move || {
            let options = RenderOptions { views: vec![(remote.clone(), Ok(view.clone()))], ..RenderOptions::default() };
            let request = minion.request();
            let rendered = evaluator.render(arena, &request, &options);
            let lacking = Vec::from_iter(rendered.warnings.into_iter().filter(Report::lacks_top_file));
            (rendered.errors, lacking, rendered.packed)
        }
    });
    let (errors, lacking, pillar) = new();
    if errors.is_empty() && lacking.is_empty() {
        return Vec::new();
    }
    match old() {
        (old_errors, ..) if !old_errors.is_empty() => Vec::new(),
        _ if !errors.is_empty() => new().0,
        (_, old_lacking, old_pillar) if lacking.len() > old_lacking.len() && pillar != old_pillar => lacking,
        _ => Vec::new(),
    }
}

/// Whether the minion's pillar can depend on this branch or tag.
fn may_read(config: &Config, remote: &Remote, name: &str, minion: &Minion) -> bool {
    let envs = [&minion.pillarenv, &minion.saltenv, &config.pillar.pillarenv, &config.pillar.saltenv];
    config.pillar.git_entries().filter(|entry| entry.remote == *remote).any(|entry| {
        let is_own_env = entry.branch == ANY_ENV && envs.iter().any(|env| env.as_deref() == Some(name));
        is_own_env || entry.usual_reference() == name || entry.fallback.as_deref() == Some(name)
    })
}

/// The branches and tags whose newest commit is not the approved one. `None` stands for one that was deleted.
fn changes(verdict: &Verdict, newest: &View) -> Vec<(String, Option<String>)> {
    let now = ids_of(newest);
    let names = BTreeSet::from_iter(now.keys().chain(verdict.approved.keys()));
    let changed = names.into_iter().filter(|name| now.get(*name) != verdict.approved.get(*name));
    changed.map(|name| (name.clone(), now.get(name).cloned())).collect()
}

fn is_held(verdict: &Verdict, name: &str, id: &Option<String>) -> bool {
    verdict.held.get(name).is_some_and(|held| held.commit == *id)
}

fn ids_of(view: &View) -> BTreeMap<String, String> {
    view.names().filter_map(|name| Some((name.to_owned(), view.commit(name)?.to_string()))).collect()
}

fn text(error: impl ToString) -> String {
    error.to_string()
}
