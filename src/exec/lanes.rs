//! The one registry of the places where the daemon runs work. Metrics, health checks and SIGUSR1 all read it.

use std::io;
use std::time::Duration;

use super::lane::{Lane, Priority, Size, WhenFull};
use super::orchestrations::Orchestrations;
use super::waiting_room::RoomSize;
use crate::config::{Config, Limits};

/// An LDAP login takes up to so many steps, each within `login_seconds`.
const LOGIN_STEPS: u32 = 8;
/// How long it may take to read a large file, or a file of each minion, from a slow disk.
const LONG_READ: Duration = Duration::from_secs(600);
/// For work that waits for as long as its minion does, which asks again after a time-out, but not after a refusal. It is
/// skipped once the connection has closed.
const PATIENCE: Duration = Duration::MAX;

/// Every lane. They last as long as the process, through any reload.
pub struct Lanes {
    pub sign_in: Lane,
    pub render: Lane,
    /// All other requests of minions.
    pub request: Lane,
    /// A publication may read each minion's grains, or wait for the database, which returns and files must not.
    publish: Lane,
    /// Minions' `mine.get`.
    pub mine: Lane,
    /// Hashing large files, and copying them to the spool.
    pub large_file: Lane,
    pub runner: Lane,
    /// A back end may take seconds, and anyone may ask.
    pub login: Lane,
    /// Renders that wait for Python, so that no other does.
    pub python: Lane,
    /// The renders that tell whether a failed pillar is mended. No minion awaits them.
    pub healing: Lane,
    /// Reading and writing the API's long documents, and its files.
    pub api: Lane,
    pub reactor: ReactorLanes,
    pub orchestrations: Orchestrations,
}

/// The reactor's queues. Nobody awaits their work, so they are never stuck, and they have metrics of their own.
pub struct ReactorLanes {
    /// Has one thread, so that jobs are published in the order of their events.
    pub events: Lane,
    pub runners: Lane,
    pub wheel: Lane,
    /// Orchestrations and batches, which wait for minions.
    pub long: Lane,
}

impl Lanes {
    pub fn start(config: &Config) -> io::Result<Self> {
        let limits = &config.limits;
        let lane = |name, slots, queue_bytes, priority| {
            Lane::new(name, Size { slots, queue_bytes }, limits.queue_seconds, priority)
        };
        let for_requests = |name| lane(name, limits.request_slots, limits.request_queue_bytes, Priority::Normal);
        let for_renders = |name, slots, queue_bytes, most, when_full| {
            let room = RoomSize { least: config.worker_threads, most, bytes: limits.render_wait_bytes };
            Lane::new(name, Size { slots, queue_bytes }, PATIENCE, Priority::Low).with_waiting_room(room, when_full)
        };
        let render =
            for_renders("render", limits.render_slots, limits.render_queue_bytes, limits.render_waits, WhenFull::Stop);
        let python = for_renders(
            "python",
            limits.python_slots,
            limits.python_queue_bytes,
            limits.python_waits,
            WhenFull::KeepSlot,
        );
        let healing = for_renders("healing", 1, limits.render_queue_bytes, limits.render_waits, WhenFull::KeepSlot);
        let patient = |name, slots, queue_bytes| Lane::new(name, Size { slots, queue_bytes }, PATIENCE, Priority::Low);
        let [events, runners, wheel, long] =
            ["events", "runners", "wheel", "long"].map(|name| lane(name, 0, 0, Priority::Normal));
        let reactor = ReactorLanes { events, runners, wheel, long };
        reactor.configure(config);
        Ok(Lanes {
            sign_in: lane("sign_in", limits.sign_in_slots, limits.sign_in_queue_bytes, Priority::Low)
                .start_threads()?,
            render: render.start_threads()?,
            request: for_requests("request").start_threads()?,
            publish: for_requests("publish").start_threads()?,
            mine: patient("mine", limits.mine_slots, limits.mine_queue_bytes).start_threads()?,
            large_file: patient("large_file", limits.large_file_slots, limits.large_file_queue_bytes)
                .start_threads()?,
            runner: lane("runner", limits.runner_slots, limits.runner_queue_bytes, Priority::Normal).start_threads()?,
            login: lane("login", limits.login_slots, limits.login_queue_bytes, Priority::Low),
            python,
            healing: healing.start_threads()?,
            api: lane("api", limits.api_slots, limits.api_queue_bytes, Priority::Low),
            reactor,
            orchestrations: Orchestrations::new(limits),
        })
    }

    pub fn publish(&self) -> &Lane {
        &self.publish
    }

    /// Those whose work somebody awaits.
    pub fn all(&self, limits: &Limits) -> Vec<&Lane> {
        self.with_work_times(limits).into_iter().map(|(lane, _)| lane).collect()
    }

    pub fn stuck(&self, limits: &Limits) -> Vec<&'static str> {
        let is_stuck = |(lane, work_time): &(&Lane, Duration)| lane.is_stuck(*work_time + limits.stuck_seconds);
        self.with_work_times(limits).into_iter().filter(is_stuck).map(|(lane, _)| lane.name).collect()
    }

    /// A stuck lane that a restart would mend. Runners do an operator's work, which may be long on purpose.
    pub fn reason_to_restart(&self, limits: &Limits) -> Option<&'static str> {
        self.stuck(limits).into_iter().find(|name| *name != self.runner.name)
    }

    /// What each is doing, line by line.
    pub fn describe(&self, limits: &Limits) -> Vec<String> {
        let mut lines = Vec::new();
        for lane in self.all(limits).into_iter().chain([&self.healing]) {
            lines.extend(lane.describe(&format!("The {} lane", lane.name)));
        }
        for lane in self.reactor.all() {
            lines.extend(lane.describe(&format!("The reactor's queue '{}'", lane.name)));
        }
        lines
    }

    /// Each with the time that one piece of its work may rightly take.
    fn with_work_times(&self, limits: &Limits) -> Vec<(&Lane, Duration)> {
        let Lanes {
            sign_in,
            render,
            request,
            publish,
            mine,
            large_file,
            runner,
            login,
            python,
            healing: _,
            api,
            reactor: _,
            orchestrations: _,
        } = self;
        vec![
            (sign_in, Duration::ZERO),
            (render, limits.render_seconds),
            (request, Duration::ZERO),
            (publish, limits.store_seconds),
            (mine, LONG_READ),
            (large_file, LONG_READ),
            (runner, limits.git_fetch_seconds),
            (login, (limits.login_seconds * LOGIN_STEPS).max(limits.python_seconds)),
            (python, limits.render_seconds.max(limits.python_seconds)),
            (api, Duration::ZERO),
        ]
    }
}

impl ReactorLanes {
    /// Unlike the others, these take their sizes from each new configuration.
    pub fn configure(&self, config: &Config) {
        let queue_bytes = config.limits.reactor_queue_bytes;
        self.events.resize(Size { slots: 1, queue_bytes });
        for lane in [&self.runners, &self.wheel, &self.long] {
            lane.resize(Size { slots: config.reactor.worker_threads, queue_bytes });
        }
    }

    pub fn all(&self) -> [&Lane; 4] {
        [&self.events, &self.runners, &self.wheel, &self.long]
    }
}
