//! Salt's reactor. Whoever fires an event only matches its tag and queues it. One thread renders the reactions and
//! publishes their jobs, in order; whatever may take long waits for threads of its own kind.

pub mod check;
mod fault_key;
mod reaction;
pub mod response;
mod spill;
mod waiting;

use std::sync::Arc;

use tracing::{debug, error, warn};

use self::fault_key::FaultKey;
pub use self::reaction::Action;
use self::response::{Response, about};
use self::waiting::Overflow;
use super::{failure, runners, wheel};
use crate::cluster::copies::Copies;
use crate::config::Severity;
use crate::config::reactor::Rule;
use crate::events::{Sending, Source, Tap};
use crate::exec::Owner;
use crate::exec::lane::Lane;
use crate::jobs::follow::block_on;
use crate::master::Master;
use crate::model::pack::{Map, Pack};
use crate::model::text::shorten;
use crate::model::{Arena, Packed};
use crate::sls::FaultLog;
use crate::store::pillar_errors::Report;
use crate::util::live::Live;
use crate::util::metrics::{LIMIT_HITS, REACTIONS, REACTOR_DROPS};
use crate::wire::event::Event;

/// The user of the runners and wheel functions that reactions start.
const USER: &str = "Reactor";
/// Salt's own `salt-run reactor.*` talks to the reactor in events with this in their tags, which hold the root key.
const MANAGEMENT: &str = "salt/reactors/manage/";

/// Reacts to the events that it is handed, in the lanes of `Lanes::reactor`.
pub struct Reactor {
    live: Arc<Live<Master>>,
    log: FaultLog,
    copies: Copies,
    overflow: Overflow,
}

/// What is kept of a reaction to tell of its failure.
struct Cause {
    tag: String,
    file: String,
    id: String,
    /// Has its place.
    report: Report,
}

impl Reactor {
    /// Reacts from now on. Has no thread while there is nothing to do.
    pub fn start(live: Arc<Live<Master>>) {
        let master = live.get();
        for kind in ["local", "runner", "wheel"] {
            for result in ["ok", "failed"].iter() {
                _ = REACTIONS.of(&[kind, result]);
            }
        }
        REACTIONS.of(&["unread", "failed"]);
        let log = FaultLog::new(master.config.limits.error_log_cache_bytes);
        let copies = Copies::new(&master.config.limits, master.stores.replication.clone());
        let reactor = Reactor { live, log, copies, overflow: Overflow::new(&master) };
        master.events.tap(Box::new(Arc::new(reactor)));
    }

    /// For when the daemon stops.
    pub fn report_unfinished(master: &Master) {
        let waiting: usize = master.lanes.reactor.all().iter().map(|lane| lane.load().waiting).sum();
        if waiting > 0 {
            warn!("The reactor drops the {waiting} events and reactions that still wait");
        }
    }

    fn react(self: &Arc<Self>, arena: &Arena, event: &Event, origin: &Owner, sending: Option<Sending>) {
        let master = self.live.get();
        let tag = String::from_utf8_lossy(event.tag());
        let Some(data) = event.packed_data().filter(|data| data.is_map()) else {
            return warn!("No reaction to '{}': its data is not a map", shorten(&tag));
        };
        if matches!(origin, Owner::Minion(id) if self.copies.is_copy(id, sending, &tag, data)) {
            return debug!("No reaction to '{}': another node has just had the same event", shorten(&tag));
        }
        let response = Response::to(&master, arena, &tag, data);
        for file in &response.files {
            for warning in file.warnings.iter() {
                self.note_warning(&tag, warning);
            }
            for fault in &file.errors {
                REACTIONS.of(&["unread", "failed"]).inc();
                self.note_fault(&master, &tag, &file.name, fault);
            }
            if file.errors.is_empty() {
                master.activity.note_reaction(&file.name, None);
            }
        }
        for reaction in response.reactions {
            let file = &response.files[reaction.file];
            let action = reaction.action;
            debug!("Reacting to '{}' with {}.{}", shorten(&tag), reaction.kind, shorten(reaction.function));
            let cause = || {
                let report = file.blame(reaction.id, "");
                Cause { tag: shorten(&tag), file: file.name.clone(), id: shorten(reaction.id), report }
            };
            let lane = match action {
                Action::Local { plan: None, .. } => {
                    self.run(&master, arena, action, cause);
                    continue;
                }
                Action::Local { .. } | Action::Orchestration(_) => &master.lanes.reactor.long,
                Action::Runner(_) => &master.lanes.reactor.runners,
                Action::Wheel(_) => &master.lanes.reactor.wheel,
            };
            let reactor = self.clone();
            let cause = cause();
            let (waiting, bytes) = self.overflow.hold_action(&master, lane, action);
            let work = move |arena: &Arena| match waiting.resume() {
                Ok(action) => reactor.run(&reactor.live.get(), arena, action, || cause),
                Err(error) => reactor.note_loss(&format!("a reaction to '{}'", cause.tag), &error),
            };
            self.queue(&master, lane, origin.clone(), bytes + 2 * size_of::<Cause>(), work);
        }
    }

    fn run(&self, master: &Master, arena: &Arena, action: Action, cause: impl FnOnce() -> Cause) {
        let kind = action.kind();
        let outcome = self.carry_out(master, arena, action);
        REACTIONS.of(&[kind, if outcome.is_ok() { "ok" } else { "failed" }]).inc();
        if let Err(problem) = outcome {
            let Cause { tag, file, id, report } = cause();
            let report = Report { cause: about(&id, &problem), stage: kind.into(), ..report };
            self.note_fault(master, &tag, &file, &report);
        }
    }

    fn carry_out(&self, master: &Master, arena: &Arena, action: Action) -> Result<(), String> {
        let jobs = &master.jobs;
        let ending = match action {
            Action::Local { load, plan: None } => return jobs.publish_packed(&load).map(drop),
            Action::Local { load, plan: Some(plan) } => return jobs.run(&load, &plan).map(drop),
            Action::Wheel(request) => {
                let ending = wheel::Call::new(&request)?.run(master, arena, &jobs.new_jid());
                return if ending.is_success { Ok(()) } else { Err(failure::cause(ending.result.get(), &ending.jid)) };
            }
            Action::Orchestration(request) => {
                block_on(runners::launch(self.live.clone(), request, jobs.new_jid(), Owner::Master))?
            }
            Action::Runner(request) => runners::run(master, arena, &request, jobs.new_jid())?,
        };
        if ending.is_success() { Ok(()) } else { Err(failure::cause(ending.brief().get(), &ending.outline.jid)) }
    }

    fn queue(
        &self,
        master: &Master,
        lane: &Lane,
        origin: Owner,
        bytes: usize,
        work: impl FnOnce(&Arena) + Send + 'static,
    ) {
        let is_event = std::ptr::eq(lane, &master.lanes.reactor.events);
        for loser in lane.spawn(origin, bytes, work) {
            REACTOR_DROPS.count(lane.name);
            LIMIT_HITS.count("reactor_queue_bytes");
            master.activity.count(|faults| &mut faults.reactions_dropped);
            if let Some(count) = self.log.recurrence(lane.name) {
                let what = if is_event { "an event" } else { "the reaction to an event" };
                warn!(
                    "The reactor dropped {what} of {loser}, {count} so far: its queue '{}' is full \
                     (saltern: reactor_queue_bytes, spill_bytes)",
                    lane.name
                );
            }
        }
    }

    fn note_loss(&self, what: &str, error: &std::io::Error) {
        self.live.get().activity.count(|faults| &mut faults.reactions_dropped);
        error!("The reactor dropped {what}, which it cannot read back from disk: {error}");
    }

    /// Counts the fault, and gives the count if it is time for a line in the log.
    fn recurrence(&self, severity: Severity, report: &Report) -> Option<u64> {
        self.log.recurrence(&format!("{:?}", FaultKey::of(severity, report)))
    }

    fn note_warning(&self, tag: &str, warning: &Report) {
        if self.recurrence(Severity::Warning, warning) == Some(1) {
            warn!("Reacting to '{}': {warning}", shorten(tag));
        }
    }

    fn note_fault(&self, master: &Master, tag: &str, file: &str, fault: &Report) {
        master.activity.note_reaction(file, Some((tag, fault)));
        match self.recurrence(Severity::Error, fault) {
            Some(1) => error!("Reacting to '{}' failed: {fault}", shorten(tag)),
            Some(count) => {
                let tag = shorten(tag);
                let cause = shorten(&fault.cause);
                error!("Reacting has failed {count} times at {}, now to '{tag}': {cause}", fault.place);
            }
            None => {}
        }
    }

    /// Answers Salt's own `salt-run reactor.list`.
    fn manage(master: &Master, command: &str) {
        match command {
            "list" => master.events.fire(&format!("{MANAGEMENT}list-results"), || {
                Map::new().with("reactors", &master.reactor.rules()[..])
            }),
            "add" | "delete" | "is_leader" | "set_leader" => {
                warn!("reactor.{command} is not supported from Salt's own salt-run; see 'master run --help'");
            }
            _ => {}
        }
    }
}

impl Tap for Arc<Reactor> {
    fn wants(&self, tag: &str) -> bool {
        self.live.get().reactor.reacts_to(tag) || tag.contains(MANAGEMENT)
    }

    fn take(&self, event: &Arc<Event>, source: Option<Source<'_>>) {
        let master = self.live.get();
        let tag = String::from_utf8_lossy(event.tag());
        if let Some((_, command)) = tag.split_once(MANAGEMENT) {
            if tag.starts_with("salt/run/") {
                Reactor::manage(&master, command);
            }
        } else if !event.packed_data().is_some_and(|data| is_own(&tag, data)) {
            let origin = owner_of(&tag, source);
            let sending = source.and_then(|source| source.sending);
            let reactor = self.clone();
            let sender = origin.clone();
            let (waiting, bytes) = self.overflow.hold_event(&master, event);
            self.queue(&master, &master.lanes.reactor.events, sender, bytes, move |arena| match waiting.resume() {
                Ok(event) => reactor.react(arena, &event, &origin, sending),
                Err(error) => reactor.note_loss(&format!("an event of {origin}"), &error),
            });
        }
    }
}

/// Whose turn an event takes, and its reactions after it. Anyone can cause sign-ins and webhooks.
fn owner_of(tag: &str, source: Option<Source<'_>>) -> Owner {
    match source {
        Some(source) => Owner::Minion(source.minion.id().clone()),
        None if tag == "salt/auth" => Owner::SignIns,
        None if tag.starts_with("salt/netapi/") => Owner::Webhooks,
        None => Owner::Master,
    }
}

/// Whether the event comes from a runner or wheel function that a reaction started. In Salt, the jobs that such a
/// runner publishes have another user, so they do cause reactions.
pub fn is_own(tag: &str, data: Packed<'_>) -> bool {
    !tag.starts_with("salt/job/") && data.get("user").and_then(Packed::str) == Some(USER)
}

impl Action {
    pub fn kind(&self) -> &'static str {
        match self {
            Action::Local { .. } => "local",
            Action::Runner(_) | Action::Orchestration(_) => "runner",
            Action::Wheel(_) => "wheel",
        }
    }

    /// What it counts for in a queue.
    fn bytes(&self) -> usize {
        match self {
            Action::Local { load, .. } => load.len(),
            Action::Runner(request) | Action::Orchestration(request) | Action::Wheel(request) => request.bytes(),
        }
    }
}

/// As the configuration has it.
impl Pack for Rule {
    fn pack(&self, out: &mut Vec<u8>) {
        Map::new().with(&self.tag, &self.files[..]).pack(out);
    }
}
