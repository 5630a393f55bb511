//! The course of a simulation.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::estate::Estate;
use super::key::{Key, Primes};
use super::life::{self, HIGHSTATE, Habit, Life, PING};
use super::minion::{Minion, random_bytes};
use super::tally::Tally;
use super::workload::{Profile, Workload};
use super::{News, Plan, Stage};
use crate::client::Proof;
use crate::client::block_on;
use crate::client::events::Listener;
use crate::client::jobs::{self, Job};
use crate::host::usage::{self, Usage};
use crate::model::Packed;
use crate::model::pack::{Map, Pack};
use crate::model::target::{Expanded, Kind, Nodegroups};
use crate::model::text::hex;
use crate::wire::event::Event;

const GLANCE: Duration = Duration::from_millis(10);
/// The master keeps 256 from its connections, and the simulation has a few of its own.
const SPARE_DESCRIPTORS: usize = 272;
/// Once no event has come for this long, those that are missing are lost.
const EVENT_PATIENCE: Duration = Duration::from_secs(5);

struct Simulation<'s> {
    plan: &'s Plan,
    tell: &'s mut dyn FnMut(News<'_>),
    /// What all the minions' ids start with.
    prefix: String,
    workload: Arc<Workload>,
    tally: Arc<Tally>,
    habit: watch::Sender<Option<Habit>>,
    tasks: JoinSet<()>,
    estate: Option<Estate>,
    cpu_before: Duration,
}

/// Ends early after a stage that does not pass.
pub async fn run(plan: &Plan, tell: &mut dyn FnMut(News<'_>)) -> Result<(), String> {
    let limit = usage::raise_descriptor_limit();
    let most = limit.saturating_sub(SPARE_DESCRIPTORS) / 2;
    if plan.minions > most {
        return Err(format!("the limit of {limit} open files allows {most} minions; raise it with ulimit -n"));
    }
    let mut simulation = Simulation {
        plan,
        tell,
        prefix: format!("sim-{}-", hex(&random_bytes::<2>())),
        workload: Arc::new(Workload::new(plan)),
        tally: Arc::default(),
        habit: watch::Sender::new(Some(Habit::SignIn)),
        tasks: JoinSet::new(),
        estate: None,
        cpu_before: Duration::ZERO,
    };
    match plan.master {
        Some(address) => simulation.visit(address).await,
        None => simulation.exercise_own_master().await,
    }
}

impl Simulation<'_> {
    async fn visit(&mut self, address: SocketAddr) -> Result<(), String> {
        let key = Arc::new(Key::strong().map_err(text)?);
        (self.tell)(News::Visiting(&format!("{}*", self.prefix)));
        let started = Instant::now();
        self.start_pinger(address, key.clone())?;
        self.start_fleet(address, vec![key; self.plan.minions]);
        if self.conclude("start", started, self.plan.minions, None).await? {
            self.linger().await?;
        }
        Ok(())
    }

    async fn exercise_own_master(&mut self) -> Result<(), String> {
        let estate = Estate::make(&self.workload)?;
        let all = self.plan.minions;
        let primes = Primes::generate().map_err(text)?;
        let address = estate.address();
        let mut keys = Vec::new();
        for number in 0..=all {
            let key = primes.key(number).map_err(text)?;
            estate.accept(&self.id(number), &key.public_pem)?;
            keys.push(Arc::new(key));
            (self.tell)(News::Progress { doing: "making keys", done: number, all });
            tokio::task::coop::consume_budget().await;
        }
        self.estate = Some(estate);
        let started = self.start_master().await?;
        keys.pop().map(|key| self.start_pinger(address, key)).transpose()?;
        while self.tally.note(|counts| counts.pings.is_empty() && counts.faults.is_empty()) {
            sleep(GLANCE).await;
        }
        self.start_fleet(address, keys);
        let workload = &*self.workload;
        let webs = (0..all).filter(|&number| Profile { id: "", number, workload }.role() == "web").count();
        let mut goes_on = self.conclude("start", started, all, None).await?
            && self.publish("job", PING, "glob", "*", all).await?
            && self.publish("highstate", HIGHSTATE, "glob", "*", all).await?
            && self.publish("match", PING, "grain", "roles:none", 0).await?
            && self.publish("grain_job", PING, "grain", "roles:web", webs).await?
            && self.publish("match_again", PING, "grain", "roles:other", 0).await?;
        for (habit, names) in
            [(Habit::CarryOn, ["restart_3006", "job_3006"]), (Habit::SignIn, ["restart_3007", "job_3007"])]
        {
            goes_on = goes_on
                && (!self.plan.restarts
                    || self.restart(names[0], habit).await? && self.publish(names[1], PING, "glob", "*", all).await?);
        }
        if goes_on { self.linger().await } else { Ok(()) }
    }

    async fn restart(&mut self, name: &'static str, habit: Habit) -> Result<bool, String> {
        self.habit.send_replace(None);
        self.own_master()?.stop().await;
        let started = self.start_master().await?;
        self.habit.send_replace(Some(habit));
        self.conclude(name, started, self.plan.minions, None).await
    }

    async fn publish(
        &mut self,
        name: &'static str,
        function: &str,
        kind: &'static str,
        target: &str,
        expected: usize,
    ) -> Result<bool, String> {
        let arguments = Packed::EMPTY_ARRAY.packed();
        let options = Map::new().finish();
        let target = Kind::named(kind).and_then(|kind| Expanded::new(kind, target, &Nodegroups::new()));
        let target = target.map_err(|error| error.to_string())?;
        let function = function.packed();
        let delimiter = ":".into();
        let job = Job { target, delimiter, function, arguments, returners: String::new(), options };
        let config = &self.own_master()?.config;
        let started = Instant::now();
        // On a thread of its own, so that the time is not that of the simulated minions, which are at work by then.
        let publish = || block_on(jobs::publish(config, &Proof::Key, &job, None)).map(|job| (job, started.elapsed()));
        let published = std::thread::scope(|scope| scope.spawn(publish).join());
        let (job, publishing) = published.map_err(|_| "publishing failed")??;
        // The pinger has a key, but does not listen.
        let named = job.map_or(0, |job| job.minions.len()).saturating_sub(usize::from(kind == "glob"));
        if named != expected {
            self.tally.note_fault(format!("the master expects {named} returns, not {expected}").into());
        }
        self.conclude(name, started, expected, Some(publishing)).await
    }

    async fn linger(&mut self) -> Result<(), String> {
        let started = Instant::now();
        let all = self.plan.linger.as_secs() as usize;
        while started.elapsed() < self.plan.linger {
            (self.tell)(News::Progress { doing: "idle", done: started.elapsed().as_secs() as usize, all });
            sleep(10 * GLANCE).await;
            self.estate.as_mut().map(Estate::check_alive).transpose()?;
        }
        // Whatever others had the fleet do meanwhile was not asked of it here.
        let served = self.tally.note(|counts| counts.served);
        self.report("idle", started.elapsed(), served, 0, None);
        Ok(())
    }

    /// Waits for the stage's end and reports it. Says whether it passed.
    async fn conclude(
        &mut self,
        name: &'static str,
        started: Instant,
        expected: usize,
        publishing: Option<Duration>,
    ) -> Result<bool, String> {
        let mut latest = (0, 0);
        let mut moved = Instant::now();
        let mut has_warned = false;
        while latest.0 < expected && moved.elapsed() < self.plan.time_limit {
            sleep(GLANCE).await;
            self.estate.as_mut().map(Estate::check_alive).transpose()?;
            let now = self.tally.note(|counts| (counts.served + counts.failed, counts.sign_ins));
            if std::mem::replace(&mut latest, now) != now {
                moved = Instant::now();
            }
            if self.tally.note(|counts| counts.kept_waiting > 0) && !std::mem::replace(&mut has_warned, true) {
                (self.tell)(News::Pending(&format!("{}*", self.prefix)));
            }
            (self.tell)(News::Progress { doing: name, done: latest.0, all: expected });
        }
        let time = started.elapsed();
        let has_events = self.estate.is_some() && (publishing.is_some() || *self.habit.borrow() == Some(Habit::SignIn));
        let missing =
            || self.tally.note(|counts| counts.served.saturating_sub(counts.events)) * usize::from(has_events);
        let mut events_lost = missing();
        moved = Instant::now();
        while events_lost > 0 && moved.elapsed() < EVENT_PATIENCE {
            sleep(GLANCE).await;
            if std::mem::replace(&mut events_lost, missing()) != events_lost {
                moved = Instant::now();
            }
        }
        Ok(self.report(name, time, expected, events_lost, publishing))
    }

    fn report(
        &mut self,
        name: &'static str,
        time: Duration,
        expected: usize,
        events_lost: usize,
        publishing: Option<Duration>,
    ) -> bool {
        let usage = self.estate.as_ref().and_then(Estate::usage).map(|total| Usage {
            cpu: total.cpu.saturating_sub(std::mem::replace(&mut self.cpu_before, total.cpu)),
            ..total
        });
        let counts = self.tally.note(std::mem::take);
        let disk_bytes = self.estate.as_ref().map(Estate::disk_bytes);
        let stage = Stage { name, time, counts, expected, events_lost, publishing, usage, disk_bytes };
        let has_passed = stage.has_passed();
        (self.tell)(News::Ended(stage));
        has_passed
    }

    /// With a listener that counts start events and returns. Gives the time of the start.
    async fn start_master(&mut self) -> Result<Instant, String> {
        let started = Instant::now();
        let tally = self.tally.clone();
        let workload = self.workload.clone();
        let estate = self.own_master()?;
        estate.start().await?;
        let mut listener = Listener::connect(&estate.config).await?;
        self.cpu_before = Duration::ZERO;
        self.tasks.spawn(async move {
            // A request that is repeated after a time-out must not make up for another minion's lost event.
            let mut seen = foldhash::HashSet::default();
            while let Ok(event) = listener.next(Instant::now() + Duration::from_secs(3600)).await {
                let tag = event.as_ref().and_then(|event| str::from_utf8(event.tag()).ok()).unwrap_or_default();
                let is_counted = (tag.ends_with("/start") || tag.contains("/ret/")) && seen.insert(tag.to_owned());
                if event.as_ref().is_some_and(|event| tag.contains("/ret/") && !has_right_result(event, &workload)) {
                    tally.note_fault("a return's event has the wrong content".into());
                }
                tally.note(|counts| counts.events += usize::from(is_counted));
            }
        });
        Ok(started)
    }

    fn start_fleet(&mut self, address: SocketAddr, keys: Vec<Arc<Key>>) {
        for (number, key) in keys.into_iter().enumerate() {
            let minion = Minion::new(self.id(number), key, address, self.tally.clone());
            let workload = self.workload.clone();
            let life = Life { minion, number, workload, tally: self.tally.clone(), habit: self.habit.subscribe() };
            self.tasks.spawn(life.lead());
        }
    }

    /// It has a thread of its own, so that it times the master and not the other minions.
    fn start_pinger(&self, address: SocketAddr, key: Arc<Key>) -> Result<(), String> {
        let tally = self.tally.clone();
        let habit = self.habit.subscribe();
        let minion = Minion::new(self.id(self.plan.minions), key, address, Arc::default());
        let work = move || {
            let ended = block_on(async { life::ping(minion, &tally, habit).await.map_err(|fault| fault.0) });
            ended.unwrap_or_else(|problem| tally.note_fault(problem.into()));
        };
        std::thread::Builder::new().spawn(work).map(drop).map_err(text)
    }

    fn id(&self, number: usize) -> String {
        format!("{}{number:05}", self.prefix)
    }

    fn own_master(&mut self) -> Result<&mut Estate, String> {
        self.estate.as_mut().ok_or_else(|| "the master is not the simulation's own".into())
    }
}

fn has_right_result(event: &Event, workload: &Workload) -> bool {
    let Ok(data) = event.data() else { return false };
    let Some(result) = data.get("return") else { return false };
    if data.str("fun") == Some(PING) { result.raw() == true.packed() } else { result.raw() == workload.highstate() }
}

fn text(error: impl ToString) -> String {
    error.to_string()
}
