//! Which scheduled jobs are due. It reads no clock. Intervals go by the steady one, and the calendar by the one on the
//! wall, which may step: as in cron, a small step neither repeats nor loses a run, and a large one starts afresh.
//!
//! In Salt 3007: `salt.utils.schedule.Schedule.eval`.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::{NaiveDateTime, TimeDelta};
use tracing::warn;

use crate::config::schedule::{Job, Timing};

const HOUR: TimeDelta = TimeDelta::hours(1);
/// A step of the clock that is larger than this is a correction, and no change of summer time.
const LARGE_STEP: TimeDelta = TimeDelta::hours(3);
/// From a step back of this size on, jobs that run at least hourly go by the new time and do not pause.
const SUMMER_TIME_STEP: TimeDelta = TimeDelta::minutes(20);
/// As in Salt, a `when` or `once` that has only just passed when its job is read still counts.
const GRACE: TimeDelta = TimeDelta::seconds(60);

/// The time by both clocks, read once by the caller.
#[derive(Clone, Copy)]
pub struct Now {
    pub steady: Instant,
    pub local: NaiveDateTime,
}

/// The scheduled jobs, each with when it is next due.
#[derive(Default)]
pub struct Timetable(Vec<Entry>);

/// Counts towards its job's `maxrunning` until it is dropped.
pub struct Run {
    pub job: Arc<Job>,
    _ticket: Arc<()>,
}

struct Entry {
    job: Arc<Job>,
    /// When it last came due, or was read.
    since: Now,
    /// By the calendar.
    next: Option<NaiveDateTime>,
    /// It is due, and waits for its splay.
    held_until: Option<Instant>,
    is_starting: bool,
    tickets: Arc<()>,
}

impl Timetable {
    /// A job whose times are as before keeps its place, so reloads neither put it off nor repeat it.
    pub fn configure(&mut self, jobs: &[Job], now: Now, is_like_3008: bool) {
        let mut old = std::mem::take(&mut self.0);
        for job in jobs.iter().cloned().map(Arc::new) {
            let earlier = old.extract_if(.., |entry| entry.job.key == job.key).next();
            let is_starting = job.run_on_start.unwrap_or(is_like_3008 && matches!(job.timing, Timing::Every(_)));
            self.0.push(match earlier {
                Some(entry) if entry.job.timing == job.timing => Entry { job, ..entry },
                Some(entry) => Entry { tickets: entry.tickets, ..Entry::new(job, now, now.local) },
                None if matches!(job.timing, Timing::At(_)) => {
                    Entry { is_starting, ..Entry::new(job, now, now.local - GRACE) }
                }
                None => Entry { is_starting, ..Entry::new(job, now, now.local) },
            });
        }
    }

    pub fn due(&mut self, now: Now) -> Vec<Run> {
        self.0.iter_mut().filter_map(|entry| entry.run_if_due(now)).collect()
    }
}

impl Entry {
    fn new(job: Arc<Job>, now: Now, from: NaiveDateTime) -> Self {
        let next = after(&job.timing, from);
        Entry { job, since: now, next, held_until: None, is_starting: false, tickets: Arc::default() }
    }

    fn run_if_due(&mut self, now: Now) -> Option<Run> {
        if !std::mem::take(&mut self.is_starting) {
            self.follow_the_clock(now);
            if self.held_until.is_none() && self.has_come(now) {
                self.held_until = Some(now.steady + self.splay());
            }
            self.held_until.filter(|until| *until <= now.steady)?;
            let is_in_range = self.job.range.is_none_or(|range| range.contains(now.local));
            // As in Salt, a job with an interval runs as soon as its range opens.
            if !is_in_range && matches!(self.job.timing, Timing::Every(_)) {
                return None;
            }
            self.held_until = None;
            self.count_from(now);
            if !is_in_range || self.is_skipped(now.local) {
                return None;
            }
        }
        if Arc::strong_count(&self.tickets) > self.job.maxrunning {
            tracing::info!("The scheduled job {} is skipped: it is still running (maxrunning)", self.job.name);
            return None;
        }
        Some(Run { job: self.job.clone(), _ticket: self.tickets.clone() })
    }

    fn follow_the_clock(&mut self, now: Now) {
        let passed = TimeDelta::from_std(now.steady - self.since.steady);
        let timing = &self.job.timing;
        let back = passed.unwrap_or_default() - (now.local - self.since.local);
        let is_frequent = || {
            let times =
                std::iter::successors(self.next, |time| after(timing, *time).filter(|next| *next - *time <= HOUR));
            times.take(61).count() == 61
        };
        if let Some(missed) = self.next.filter(|next| now.local - *next > LARGE_STEP && self.held_until.is_none()) {
            warn!("The scheduled job {} is not run for {missed}: the clock has jumped past that", self.job.name);
            self.count_from(now);
        } else if !matches!(timing, Timing::Every(_)) && (back > LARGE_STEP || back > SUMMER_TIME_STEP && is_frequent())
        {
            self.count_from(now);
        }
    }

    fn count_from(&mut self, now: Now) {
        (self.since, self.next) = (now, after(&self.job.timing, now.local));
    }

    fn has_come(&self, now: Now) -> bool {
        // The caller looks once a second, and not always at the same point in it.
        const SLACK: Duration = Duration::from_millis(500);
        match self.job.timing {
            Timing::Every(interval) => now.steady + SLACK >= self.since.steady + interval,
            _ => self.next.is_some_and(|next| next <= now.local),
        }
    }

    fn splay(&self) -> Duration {
        let Some((least, most)) = self.job.splay.clone().map(|bounds| bounds.into_inner()) else {
            return Duration::ZERO;
        };
        Duration::from_secs(least + RandomState::new().hash_one(&self.job.key) % (most - least + 1))
    }

    fn is_skipped(&self, time: NaiveDateTime) -> bool {
        self.job.skip_during_range.is_some_and(|range| range.contains(time))
            || self.job.after.is_some_and(|after| time <= after.on(time.date()))
            || self.job.until.is_some_and(|until| time >= until.on(time.date()))
    }
}

fn after(timing: &Timing, time: NaiveDateTime) -> Option<NaiveDateTime> {
    match timing {
        Timing::Every(_) => None,
        Timing::Cron(line) => line.after(time),
        Timing::At(moments) => moments.iter().filter_map(|moment| moment.after(time)).min(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::tests::load;

    /// With whether it stands in for Salt 3008.
    struct Clock(Timetable, Now, bool);

    impl Clock {
        fn with(job: &str) -> Self {
            Clock::of_release(job, false)
        }

        /// At 01:00 on a Wednesday.
        fn of_release(job: &str, is_like_3008: bool) -> Self {
            let now = Now { steady: Instant::now(), local: "2030-01-30T01:00:00".parse().unwrap() };
            let mut clock = Clock(Timetable::default(), now, is_like_3008);
            clock.read(job);
            clock
        }

        fn read(&mut self, job: &str) {
            let folder = tempfile::tempdir().unwrap();
            let main = format!("schedule: {{a: {{function: test.arg, {job}}}}}");
            self.0.configure(&load(folder.path(), &[("master", &main)]).unwrap().schedule, self.1, self.2);
        }

        fn tick(&mut self) -> Vec<Run> {
            self.1 =
                Now { steady: self.1.steady + Duration::from_secs(60), local: self.1.local + TimeDelta::minutes(1) };
            self.0.due(self.1)
        }

        /// The times of the runs in the next minutes.
        fn runs(&mut self, minutes: usize) -> Vec<String> {
            (0..minutes).filter_map(|_| self.tick().pop().map(|_| self.1.local.format("%H:%M").to_string())).collect()
        }

        fn step(&mut self, minutes: i64) {
            self.1.local += TimeDelta::minutes(minutes);
        }
    }

    #[test]
    fn each_option_decides_when_a_job_runs() {
        for (job, expected) in [
            ("hours: 1, minutes: 10", "02:10 03:20"),
            ("hours: 2, run_on_start: true", "01:01 03:00"),
            ("hours: 1, run_on_start: true, enabled: false", ""),
            ("hours: 1, splay: {start: 600, end: 600}", "02:10 03:20"),
            ("cron: '45 1,3 * * *'", "01:45 03:45"),
            ("when: [2am, 'Wednesday 3:15am', 'Thursday 1:30am']", "02:00 03:15"),
            ("once: '2030-01-30T02:22:00'", "02:22"),
            ("once: '2030-01-30T00:22:00'", ""),
            ("once: '30.1.2030 2:22', once_fmt: '%d.%m.%Y %H:%M'", "02:22"),
            ("minutes: 30, range: {start: '2:10', end: '3:00'}", "02:10 02:40"),
            ("cron: '0 * * * *', range: {start: '2:10', end: '3:10', invert: true}", "02:00 04:00"),
            ("hours: 1, skip_during_range: {start: '2:30', end: '3:30'}", "02:00 04:00"),
            ("minutes: 30, after: '2:00', until: '2030-01-30 3:30'", "02:30 03:00"),
        ] {
            assert_eq!(Clock::with(job).runs(180).join(" "), expected, "{job}");
        }
    }

    #[test]
    fn as_3008_an_interval_begins_with_a_run() {
        for (job, expected) in
            [("hours: 2", "01:01 03:00"), ("hours: 2, run_on_start: false", "03:00"), ("cron: '0 3 * * *'", "03:00")]
        {
            assert_eq!(Clock::of_release(job, true).runs(180).join(" "), expected, "{job}");
        }
    }

    #[test]
    fn a_step_of_the_clock_neither_repeats_nor_loses_a_run() {
        let mut daily = Clock::with("cron: '30 1 * * *'");
        assert_eq!(daily.runs(60), ["01:30"]);
        daily.step(-60);
        assert_eq!(daily.runs(24 * 60), [""; 0]);
        daily.step(60);
        assert_eq!(daily.runs(60), ["02:01"]);
        daily.step(100 * 24 * 60);
        assert_eq!(daily.runs(24 * 60), ["01:30"]);
        daily.step(-1000 * 24 * 60);
        assert_eq!(daily.runs(24 * 60), ["01:30"]);
        for job in ["cron: '*/30 * * * *'", "minutes: 30"] {
            let mut frequent = Clock::with(job);
            assert_eq!(frequent.runs(60), ["01:30", "02:00"]);
            frequent.step(-60);
            assert_eq!(frequent.runs(60), ["01:30", "02:00"]);
        }
    }

    #[test]
    fn a_reload_keeps_a_jobs_place_and_its_count_of_runs() {
        let mut clock = Clock::with("minutes: 2, maxrunning: 2");
        assert!(clock.tick().is_empty());
        clock.read("minutes: 2, maxrunning: 2, args: [changed]");
        let first = clock.tick();
        clock.read("minutes: 1, maxrunning: 2, run_on_start: true");
        let second = clock.tick();
        assert_eq!((first.len(), second.len(), clock.tick().len()), (1, 1, 0));
        drop(first);
        assert_eq!(clock.tick().len(), 1);
    }
}
