//! The process's counters, each described in `docs/monitoring.md`.
//! Labels are `&'static str`, so that nothing a minion sends can become one.

use std::sync::LazyLock;
use std::time::Duration;

use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry};

const REQUEST_SECONDS: [f64; 10] = [0.0002, 0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 30.0, 60.0];

static REGISTRY: LazyLock<Registry> = LazyLock::new(Registry::new);

/// A metric that only rises, with labels.
pub struct Counter(LazyLock<IntCounterVec>);
/// A metric that is set, with labels.
pub struct Gauge(LazyLock<IntGaugeVec>);
/// Keeps a gauge one higher until it is dropped.
pub struct Counted(IntGauge);

macro_rules! metrics {
    ($($kind:ident($vector:ident) $static:ident $name:literal [$($label:literal),*] $help:literal)*) => {
        $(pub static $static: $kind = $kind(LazyLock::new(|| {
            registered($vector::new(Opts::new(concat!("saltern_", $name), $help), &[$($label),*]))
        }));)*
    };
}

metrics! {
    Counter(IntCounterVec) SIGN_INS "sign_ins_total" ["result"] "Sign-ins, by what became of the key."
    Counter(IntCounterVec) LOGINS "logins_total" ["result"] "Passwords offered to external_auth."
    Counter(IntCounterVec) FAILED_REQUESTS "request_failures_total" ["command"] "Requests that could not be served."
    Counter(IntCounterVec) LANE_REFUSALS "lane_refusals_total" ["lane", "reason"] "Work that a lane did not start."
    Counter(IntCounterVec) LIMIT_HITS "limit_hits_total" ["limit"] "Times that a limit under saltern: was reached."
    Counter(IntCounterVec) RENDERS "pillar_renders_total" ["result"] "Pillars rendered for minions."
    Counter(IntCounterVec) JOBS "jobs_total" ["result"] "Jobs published."
    Counter(IntCounterVec) RETURNS "returns_total" ["result"] "Returns taken from minions."
    Counter(IntCounterVec) STATE_RUNS "state_runs_total" ["outcome"] "State runs that minions have returned."
    Counter(IntCounterVec) FETCHES "git_fetches_total" ["result"] "Fetches of the remotes that are served."
    Counter(IntCounterVec) RELOADS "reloads_total" ["result"] "Attempts to reload the configuration."
    Counter(IntCounterVec) REACTIONS "reactions_total" ["type", "result"] "Reactions that have run or failed."
    Counter(IntCounterVec) REACTOR_DROPS "reactor_drops_total" ["queue"] "Events and reactions dropped for want of room."
    Counter(IntCounterVec) PYTHON_CALLS "python_calls_total" ["result"] "Calls handed to Python."
    Counter(IntCounterVec) STORE_RECORDS "store_records_total" ["way"] "Records sent to PostgreSQL, received, and rejected."
    Counter(IntCounterVec) CACHE_HITS "cache_hits_total" ["cache"] "Look-ups that found their entry."
    Counter(IntCounterVec) CACHE_MISSES "cache_misses_total" ["cache"] "Look-ups that did not."
    Counter(IntCounterVec) CACHE_EVICTIONS "cache_evictions_total" ["cache"] "Entries dropped to make room."
    Counter(IntCounterVec) API_REQUESTS "api_requests_total" ["route", "result"] "Requests to the HTTP API."
    Gauge(IntGaugeVec) API_BUSY "api_open" ["kind"] "Calls and event streams that the HTTP API is serving."
    Gauge(IntGaugeVec) CACHE_BYTES "cache_bytes" ["cache"] "Bytes in a cache."
    Gauge(IntGaugeVec) CACHE_LIMIT "cache_limit_bytes" ["cache"] "The most that a cache may hold."
    Gauge(IntGaugeVec) SPILLED_BYTES "spilled_bytes" ["queue"] "Bytes that a queue keeps on disk."
    Gauge(IntGaugeVec) CONNECTIONS "connections" ["kind"] "Open connections."
    Gauge(IntGaugeVec) ORCHESTRATIONS "orchestrations" ["state"] "Orchestrations that are running or waiting."
    Gauge(IntGaugeVec) RELOAD_FAILED "last_reload_failed" [] "1 while the configuration on disk has been refused."
    Gauge(IntGaugeVec) AWAITING_RESTART "options_awaiting_restart" [] "Changed options that only a restart applies."
}

static REQUESTS: LazyLock<HistogramVec> = LazyLock::new(|| {
    let options = HistogramOpts::new("saltern_request_duration_seconds", "Time from a request's arrival to its reply.");
    registered(HistogramVec::new(options.buckets(REQUEST_SECONDS.into()), &["command"]))
});

impl Counter {
    /// Asking for a series makes it appear, at zero. Prometheus sees no increase in one that starts at 1.
    pub fn of(&self, labels: &[&'static str]) -> IntCounter {
        self.0.with_label_values(labels)
    }

    pub fn count(&self, label: &'static str) {
        self.of(&[label]).inc();
    }
}

impl Gauge {
    pub fn of(&self, labels: &[&'static str]) -> IntGauge {
        self.0.with_label_values(labels)
    }

    pub fn hold(&self, label: &'static str) -> Counted {
        let gauge = self.of(&[label]);
        gauge.inc();
        Counted(gauge)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.dec();
    }
}

pub fn time_request(command: &'static str, time: Duration) {
    REQUESTS.with_label_values(&[command]).observe(time.as_secs_f64());
}

pub fn gather() -> Vec<MetricFamily> {
    REGISTRY.gather()
}

fn registered<M: Collector + Clone + 'static>(metric: prometheus::Result<M>) -> M {
    let metric = metric.expect("its name and labels are valid");
    REGISTRY.register(Box::new(metric.clone())).expect("no other metric has its name");
    metric
}
