//! What a simulated minion does from its start, as a real one would.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::time::sleep;

use super::minion::{Minion, random_bytes};
use super::tally::{Fault, Tally};
use super::workload::{Profile, Workload};
use crate::model::target::{Kind, Nodegroups, Subject};
use crate::model::{Arena, Fields, Packed, Value};

/// `recon_default` and `recon_max`: a minion draws its delay once.
const RECONNECT_MILLISECONDS: std::ops::Range<u64> = 1000..11_000;
const PING_INTERVAL: Duration = Duration::from_millis(20);
pub const PING: &str = "test.ping";
pub const HIGHSTATE: &str = "state.apply";

/// What minions do when the publish connection drops.
#[derive(Clone, Copy, PartialEq)]
pub enum Habit {
    /// Salt 3006: nothing.
    CarryOn,
    /// Salt 3007 and 3008: they sign in and fire their start event.
    SignIn,
}

/// The task of one simulated minion.
pub struct Life {
    pub minion: Minion,
    pub number: usize,
    pub workload: Arc<Workload>,
    pub tally: Arc<Tally>,
    /// `None` holds reconnections back, so that the listener is in place for all that follows.
    pub habit: watch::Receiver<Option<Habit>>,
}

impl Life {
    pub async fn lead(mut self) {
        let Err(fault) = self.live().await;
        self.tally.note_fault(fault);
        self.tally.note(|counts| counts.failed += 1);
    }

    async fn live(&mut self) -> Result<std::convert::Infallible, Fault> {
        let id = self.minion.id.clone();
        let span = RECONNECT_MILLISECONDS;
        let profile = Profile { id: &id, number: self.number, workload: &self.workload };
        let start_tag = format!("salt/minion/{id}/start");
        let delay = Duration::from_millis(span.start + u64::from_le_bytes(random_bytes()) % (span.end - span.start));
        self.minion.sign_in().await?;
        let mut publications = self.minion.subscribe().await?;
        profile.check(&self.minion.pillar(|| profile.grains()).await?)?;
        self.minion.fire(&start_tag).await?;
        self.tally.note(|counts| counts.served += 1);
        loop {
            while let Ok(message) = publications.receive().await {
                let job = self.minion.open_publication(&message).await?;
                match job_for(&profile, &job) {
                    Some((jid, PING)) => self.minion.return_ping(jid).await?,
                    Some((jid, function)) => {
                        self.minion.return_highstate(jid, function, self.workload.highstate()).await?;
                    }
                    None => continue,
                }
                self.tally.note(|counts| counts.served += 1);
            }
            drop(publications);
            sleep(delay).await;
            let habit = *self.habit.wait_for(Option::is_some).await?;
            self.minion.reconnect().await;
            publications = self.minion.subscribe().await?;
            if habit == Some(Habit::SignIn) {
                self.minion.sign_in().await?;
                self.minion.fire(&start_tag).await?;
            }
            self.tally.note(|counts| counts.served += 1);
        }
    }
}

/// Sends the event of Salt's `ping_interval` for ever, and notes how long each takes while the master is up.
pub async fn ping(mut minion: Minion, tally: &Tally, mut habit: watch::Receiver<Option<Habit>>) -> Result<(), Fault> {
    minion.sign_in().await?;
    // With no grains in the master's cache, it would be expected to answer every grain target.
    minion.pillar(|| Packed::EMPTY_MAP.raw().to_vec()).await?;
    loop {
        let started = Instant::now();
        minion.fire("minion_ping").await?;
        match habit.has_changed()? {
            false => {
                // The pings that a stall kept from being sent would each have waited for its end.
                let waits = std::iter::successors(Some(started.elapsed()), |wait| wait.checked_sub(PING_INTERVAL));
                tally.note(|counts| counts.pings.extend(waits));
            }
            true => {
                habit.wait_for(Option::is_some).await?;
                minion.reconnect().await;
            }
        }
        sleep(PING_INTERVAL).await;
    }
}

/// The id and function of a ping or a highstate that is meant for this minion. It runs nothing else.
fn job_for<'j>(profile: &Profile<'_>, job: &'j [u8]) -> Option<(&'j str, &'j str)> {
    let job = Fields::parse(job).ok()?;
    let function = job.str("fun").filter(|function| [PING, HIGHSTATE, "state.highstate"].contains(function))?;
    let kind = Kind::named(job.str("tgt_type").unwrap_or("glob")).ok()?;
    let target = job.get("tgt")?;
    let is_meant = match target.str() {
        None => target.items().any(|id| id.str() == Some(profile.id)),
        Some(text) => {
            let arena = Arena::default();
            let grains = (kind != Kind::Glob).then(|| profile.grains());
            let grains = grains.as_deref().and_then(|grains| Packed::parse(grains).ok());
            let grains = grains.map(|grains| grains.to_value(&arena)).into();
            let nodegroups = &Nodegroups::default();
            Subject { id: profile.id, grains, pillar: Value::None, nodegroups }.matches(kind, text, ":").ok()?
        }
    };
    is_meant.then_some((job.str("jid")?, function))
}
