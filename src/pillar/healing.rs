//! Marks each minion that is sent a failed pillar, and has it refresh once its pillar renders clean.
//!
//! A minion's daemon keeps the pillar it has until it is told to refresh. `pillar.items` and state
//! runs fetch their own, so only a clean answer to a refresh shows that the minion is mended.
//!
//! A minion becomes *marked* when it is sent errors or its request is turned away. It is *due* when a source changes,
//! and otherwise at doubling intervals. A due minion's pillar is rendered here, and if that is clean, the minion is
//! sent `saltutil.refresh_pillar`. The mark goes when a refresh gets a clean answer, or when the minion's key goes.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use tracing::{info, warn};

use super::records::Records;
use crate::config::roots::ANY_ENV;
use crate::exec::Owner;
use crate::exec::lane::Lane;
use crate::jobs::{Jobs, PublishRequest};
use crate::keys::Fleet;
use crate::model::pack::Pack;
use crate::model::target::Expanded;
use crate::model::{Arena, MinionId};
use crate::sls::{Evaluator, RenderOptions, Request};
use crate::source::Directory;
use crate::store::Stores;
use crate::store::pillar_errors::{Mark, Report};
use crate::store::replication::Replication;
use crate::util::metrics::LIMIT_HITS;

const ROUND: Duration = Duration::from_secs(1);
/// Without a change to go by, such as where a command failed, tries come at doubling intervals.
const FIRST_RETRY: Duration = Duration::from_secs(15);
const LAST_RETRY: Duration = Duration::from_secs(3600);

/// Keeps the minions whose last pillar had errors, and renders theirs again until it is clean.
pub struct Healer {
    evaluator: Arc<Evaluator>,
    records: Records,
    replication: Replication,
    marked: Arc<Mutex<HashMap<MinionId, RetryState>>>,
    reloads: u64,
}

/// What one round leaves for the next.
#[derive(Default)]
pub struct HealerState {
    sources: Option<u64>,
}

struct RetryState {
    due: Instant,
    wait: Duration,
    /// The errors of a refusal, which comes where nothing may wait for the disk.
    unsaved: Option<Vec<Report>>,
}

impl Healer {
    /// All that were marked before are due at once: the configuration may have changed.
    pub fn new(evaluator: Arc<Evaluator>, stores: &Stores) -> Result<Self, crate::store::Error> {
        let records = Records::new(stores);
        let retry = |id| (id, RetryState { due: Instant::now(), wait: FIRST_RETRY, unsaved: None });
        let marked = Mutex::new(records.marks.list()?.into_iter().map(retry).collect());
        Ok(Healer { evaluator, records, replication: stores.replication.clone(), marked: marked.into(), reloads: 0 })
    }

    pub fn successor(&self, evaluator: Arc<Evaluator>) -> Self {
        Healer {
            records: self.records.clone(),
            replication: self.replication.clone(),
            evaluator,
            marked: self.marked.clone(),
            reloads: self.reloads + 1,
        }
    }

    /// Call before the reply is sent, so that the mark is on disk by the time the minion holds the pillar.
    pub fn note_answer(&self, request: &Request<'_>, errors: &[Report], is_refresh: bool) {
        let id = &request.id;
        let mut marked = self.marked.lock();
        let stored = if !errors.is_empty() {
            marked.entry(id.clone()).or_insert_with(RetryState::new).unsaved = None;
            drop(marked);
            let mut mark = Mark { time: chrono::Utc::now().timestamp(), errors: errors.to_vec(), ..Mark::default() };
            if !self.evaluator.config.minion_data_cache {
                (mark.saltenv, mark.pillarenv) = (request.saltenv.clone(), request.pillarenv.clone());
                mark.grains = Some(request.grains.packed());
            }
            self.records.marks.write(id, &mark)
        } else if is_refresh && marked.remove(id).is_some() {
            info!("{id} has a clean pillar again");
            self.records.marks.remove(id)
        } else {
            // It is there and its pillar renders, so it need not wait out a long interval.
            if let Some(retry) = marked.get_mut(id) {
                retry.due = retry.due.min(Instant::now() + FIRST_RETRY);
            }
            Ok(())
        };
        stored.unwrap_or_else(|error| warn!("The pillar error mark of {id} is out of date: {error}"));
    }

    /// For a request that was turned away unread. Does not block.
    pub fn note_refusal(&self, id: &MinionId, errors: &[Report]) {
        self.marked.lock().entry(id.clone()).or_insert_with(RetryState::new).unsaved = Some(errors.to_vec());
    }

    /// For a mark that another node has made or removed.
    pub fn adopt(&self, id: MinionId, is_marked: bool) {
        match is_marked {
            true => _ = self.marked.lock().entry(id).or_insert_with(RetryState::new),
            false => _ = self.marked.lock().remove(&id),
        }
    }

    /// Gives the pause before the next round. Blocks while the renders run in `lane`.
    pub fn round(&self, fleet: &Fleet, jobs: &Jobs, lane: &Lane, healer_state: &mut HealerState) -> Duration {
        let started = Instant::now();
        self.bring_marks_up_to_date(fleet);
        if self.evaluator.config.heal_pillar && self.replication.is_leader() && !self.marked.lock().is_empty() {
            // With none to compare with, a change may have come since the first mark.
            let now = Some(self.state_of_sources());
            if std::mem::replace(&mut healer_state.sources, now) != now {
                for retry in self.marked.lock().values_mut() {
                    (retry.due, retry.wait) = (started, FIRST_RETRY);
                }
            }
            self.refresh(jobs, &self.take_healed(lane));
        } else {
            healer_state.sources = None;
        }
        // At most a fifth of one core, however slow the renders or large the roots.
        ROUND.max(started.elapsed() * 4)
    }

    pub fn marked_count(&self) -> usize {
        self.marked.lock().len()
    }

    fn bring_marks_up_to_date(&self, fleet: &Fleet) {
        let ids: Vec<_> = self.marked.lock().keys().cloned().collect();
        for id in ids {
            let mut marked = self.marked.lock();
            let stored = if !fleet.is_accepted(id.as_str()) {
                marked.remove(&id);
                self.records.marks.remove(&id)
            } else if let Some(errors) = marked.get_mut(&id).and_then(|retry| retry.unsaved.take()) {
                let earlier = self.records.marks.read(&id).ok().flatten().unwrap_or_default();
                self.records.marks.write(&id, &Mark { time: chrono::Utc::now().timestamp(), errors, ..earlier })
            } else {
                continue;
            };
            stored.unwrap_or_else(|error| warn!("The pillar error mark of {id} is out of date: {error}"));
        }
    }

    /// Differs whenever the configuration, a commit, the key ring or a file in the roots does.
    fn state_of_sources(&self) -> u64 {
        let config = &self.evaluator.config;
        let mut state = DefaultHasher::new();
        (self.reloads, self.evaluator.mirrors.generation(), self.evaluator.gpg_home.key_ring().generation())
            .hash(&mut state);
        for root in config.pillar.roots.all() {
            let root: std::path::PathBuf =
                root.iter().take_while(|part| !part.to_string_lossy().contains(ANY_ENV)).collect();
            let walked = Directory::new(root.clone(), true, &config.limits).walk(|entry| {
                let stamp =
                    root.join(entry.path).metadata().ok().map(|file| (file.ino(), file.ctime(), file.ctime_nsec()));
                let is_pillar = Path::new(entry.path).file_name().is_none_or(|name| name != ".git");
                (entry.path, stamp.filter(|_| is_pillar && !entry.is_dir)).hash(&mut state);
                Ok(is_pillar)
            });
            walked.is_ok().hash(&mut state);
        }
        state.finish()
    }

    /// Renders those that are due, for about one round's time, and gives the ones that came out clean.
    fn take_healed(&self, lane: &Lane) -> Vec<MinionId> {
        let started = Instant::now();
        let mut due: Vec<_> = self.marked.lock().iter().map(|(id, retry)| (retry.due, id.clone())).collect();
        due.retain(|(time, _)| *time <= started);
        due.sort();
        let most = self.evaluator.config.limits.heal_per_second;
        let mut curable = Vec::new();
        let mut due = due.into_iter().map(|(_, id)| id).peekable();
        while due.peek().is_some() && started.elapsed() <= ROUND / 4 {
            if curable.len() >= most {
                LIMIT_HITS.count("heal_per_second");
                break;
            }
            let batch = due.by_ref().take(most - curable.len()).collect();
            for (id, is_curable) in self.try_all(lane, batch, started + ROUND / 4) {
                if let Some(retry) = self.marked.lock().get_mut(&id) {
                    (retry.due, retry.wait) = (started + retry.wait, (retry.wait * 2).min(LAST_RETRY));
                }
                curable.extend(is_curable.then_some(id));
            }
        }
        curable
    }

    /// Renders that wait do so side by side. Those that have not begun by the `deadline` are left out.
    fn try_all(&self, lane: &Lane, ids: Vec<MinionId>, deadline: Instant) -> Vec<(MinionId, bool)> {
        let (sender, outcomes) = mpsc::sync_channel(ids.len());
        for id in ids {
            let sender = sender.clone();
            let evaluator = self.evaluator.clone();
            let records = self.records.clone();
            lane.spawn(Owner::Master, 0, move |arena| {
                if Instant::now() <= deadline {
                    let is_curable = is_curable(&evaluator, &records, arena, &id);
                    _ = sender.send((id, is_curable));
                }
            });
        }
        drop(sender);
        outcomes.into_iter().collect()
    }

    fn refresh(&self, jobs: &Jobs, ids: &[MinionId]) {
        if ids.is_empty() {
            return;
        }
        let target = Expanded::list(ids.iter().map(MinionId::to_string).collect());
        match jobs.publish(&PublishRequest::new(target, "saltutil.refresh_pillar", "saltern")) {
            Ok(_) => info!("The pillar of {} minion(s) renders again; sent saltutil.refresh_pillar", ids.len()),
            Err(error) => warn!("Cannot send saltutil.refresh_pillar: {error}"),
        }
    }
}

/// Whether a refresh would do the minion good.
fn is_curable(evaluator: &Evaluator, records: &Records, arena: &Arena, id: &MinionId) -> bool {
    match records.minion(id) {
        // Only its next request mends its cached data.
        Err(error) => {
            warn!("Cannot tell whether the pillar of {id} renders, so it is told to refresh: {error}");
            true
        }
        // Without grains it has never had a pillar, so a refresh can cost it nothing.
        Ok(minion) if minion.grains.is_none() => true,
        Ok(minion) => evaluator.render(arena, &minion.request(), &RenderOptions::default()).errors.is_empty(),
    }
}

impl RetryState {
    fn new() -> Self {
        RetryState { due: Instant::now() + FIRST_RETRY, wait: FIRST_RETRY, unsaved: None }
    }
}
