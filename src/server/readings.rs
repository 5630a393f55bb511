//! The metrics that are read off the daemon's state at each scrape.

use std::collections::BTreeMap;
use std::time::{SystemTime, UNIX_EPOCH};

use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};

use super::monitor::Monitor;
use crate::cluster;
use crate::config::{Hits, Limits};
use crate::exec::lane::Load;
use crate::host::python::roster::{self, Post};
use crate::host::usage::{self, Usage};
use crate::master::Master;
use crate::source::git::RemoteStatus;
use crate::store::replication::ClusterClient;
use crate::util::metrics;
use crate::util::metrics::{
    AWAITING_RESTART, CONNECTIONS, FAILED_REQUESTS, FETCHES, JOBS, LANE_REFUSALS, LIMIT_HITS, RELOAD_FAILED, RELOADS,
    RENDERS, RETURNS, SIGN_INS,
};

/// Those that are counted, though they are not options.
const FIXED_LIMITS: [&str; 11] = [
    "open_files",
    "msgpack_depth",
    "request_fields",
    "sign_in_bytes",
    "small_frame_bytes",
    "event_tag_bytes",
    "metrics_connections",
    "metrics_head_bytes",
    "metrics_seconds",
    "api_head_bytes",
    "max_request_body_size",
];

#[derive(Default)]
struct Readings(Vec<MetricFamily>);

impl Monitor {
    /// All metrics, in Prometheus's text format. Blocks on the disk.
    pub(super) fn exposition(&self) -> prometheus::Result<String> {
        let mut readings = Readings::default();
        let master = self.live.get();
        read_lanes(&master, &mut readings);
        read_fleet(&master, &mut readings);
        read_highstates(&master, &mut readings);
        read_remotes(&master, &mut readings);
        read_python(&mut readings);
        if let Some(client) = master.stores.replication.client() {
            read_store(client, &mut readings);
        }
        read_process(self.started, &mut readings);
        readings.one(
            "ready",
            "1 if /readyz passes.",
            (master.readiness_problems().is_empty() && self.health_problems().is_empty()).into(),
        );
        readings.one("max_connections", "The most connections that are admitted.", self.max_connections as f64);
        let mut families = [metrics::gather(), readings.0].concat();
        families.retain(|family| !family.get_metric().is_empty());
        prometheus::TextEncoder::new().encode_to_string(&families)
    }
}

fn read_lanes(master: &Master, readings: &mut Readings) {
    let loads: Vec<_> = master.lanes.all(&master.config.limits).iter().map(|lane| (lane.name, lane.load())).collect();
    let mut each = |name, help, read: fn(&Load) -> usize| {
        readings.each(name, help, "lane", loads.iter().map(|(lane, load)| (*lane, read(load) as f64)));
    };
    each("lane_waiting", "Requests in a lane's queue.", |load| load.waiting);
    each("lane_waiting_bytes", "Bytes in a lane's queue.", |load| load.waiting_bytes);
    each("lane_busy_slots", "Threads of a lane that are at work.", |load| load.busy);
    each("lane_slots", "Threads of a lane.", |load| load.slots);
    each("lane_seated", "Renders of a lane that hold a seat in its waiting room.", |load| load.seated);
    let stuck = master.lanes.stuck(&master.config.limits);
    let flags = loads.iter().map(|(lane, _)| (*lane, stuck.contains(lane).into()));
    readings.each("lane_stuck", "1 while a lane starts none of the work that waits.", "lane", flags);

    let loads = master.lanes.reactor.all().map(|lane| (lane.name, lane.load()));
    let waiting = loads.iter().map(|(queue, load)| (*queue, load.waiting as f64));
    readings.each("reactor_waiting", "Events or reactions in one of the reactor's queues.", "queue", waiting);
    let bytes = loads.iter().map(|(queue, load)| (*queue, load.waiting_bytes as f64));
    readings.each("reactor_waiting_bytes", "Bytes in one of the reactor's queues.", "queue", bytes);
}

/// So that the first fault of a kind shows as an increase.
pub(super) fn start_counters_at_zero(master: &Master) {
    let series: [(&metrics::Counter, &[&'static str]); 10] = [
        (&metrics::STATE_RUNS, &["unchanged", "changed", "failed", "test"]),
        (&SIGN_INS, &["accepted", "pending", "rejected", "denied", "full", "refused"]),
        (&metrics::LOGINS, &["ok", "denied", "slowed", "error"]),
        (&RENDERS, &["ok", "failed"]),
        (&metrics::PYTHON_CALLS, &["ok", "failed"]),
        (&FETCHES, &["ok", "failed"]),
        (&RELOADS, &["ok", "failed"]),
        (&JOBS, &["ok", "not_stored"]),
        (&RETURNS, &["ok", "not_stored"]),
        (&FAILED_REQUESTS, &["_auth", "_pillar", "_return", "_serve_file", "publish"]),
    ];
    for (counter, labels) in series {
        for label in labels {
            counter.of(&[label]);
        }
    }
    let counted = Limits::TABLE.iter().filter(|limit| limit.hits == Hits::Counted).map(|limit| limit.name);
    for name in counted.chain(FIXED_LIMITS) {
        LIMIT_HITS.of(&[name]);
    }
    for lane in master.lanes.all(&master.config.limits) {
        LANE_REFUSALS.of(&[lane.name, "full"]);
        LANE_REFUSALS.of(&[lane.name, "expired"]);
    }
    for lane in master.lanes.reactor.all() {
        metrics::REACTOR_DROPS.of(&[lane.name]);
    }
    for kind in ["request", "subscriber", "listener", "sender"] {
        CONNECTIONS.of(&[kind]);
    }
    metrics::ORCHESTRATIONS.of(&["running"]);
    metrics::ORCHESTRATIONS.of(&["waiting"]);
    RELOAD_FAILED.of(&[]);
    AWAITING_RESTART.of(&[]);
}

fn read_fleet(master: &Master, readings: &mut Readings) {
    let keys = master.fleet.key_counts().into_iter().map(|(state, count)| (state, count as f64));
    readings.each("keys", "Minions' keys.", "state", keys);
    readings.one(
        "minions_connected",
        "Accepted minions on the publish port.",
        master.presence.likely_connected().len() as f64,
    );
    readings.one(
        "minions_away",
        "Accepted keys beyond the subscribers of all nodes together.",
        master.fleet.accepted().len().saturating_sub(cluster::subscribers(master)) as f64,
    );
    let failed = master.pillar.healer.marked_count();
    readings.one(
        "minions_with_failed_pillar",
        "Minions that were sent _errors and have not refreshed since.",
        failed as f64,
    );
}

fn read_highstates(master: &Master, readings: &mut Readings) {
    let runs = master.activity.highstates();
    let count =
        |counts: &dyn Fn(u64, bool) -> bool| runs.iter().filter(|(age, is_ok)| counts(*age, *is_ok)).count() as f64;
    let never = master.fleet.accepted().len().saturating_sub(runs.len()) as f64;
    let outcomes = [("ok", count(&|_, is_ok| is_ok)), ("failed", count(&|_, is_ok| !is_ok)), ("none", never)];
    readings.each("minions_by_highstate", "Minions by the outcome of their last highstate.", "outcome", outcomes);
    let spans = [("1h", 1), ("6h", 6), ("24h", 24), ("7d", 168)];
    let older = spans.map(|(span, hours)| (span, count(&|age, _| age > hours * 3600)));
    readings.each("minions_with_older_highstate", "Minions whose last highstate is older than that.", "than", older);
    let oldest = runs.iter().map(|(age, _)| *age).max().unwrap_or_default();
    readings.one("oldest_highstate_age_seconds", "The greatest age of a minion's last highstate.", oldest as f64);
}

fn read_remotes(master: &Master, readings: &mut Readings) {
    // Remotes that differ only in their settings share a label, so the worst of them stands for all.
    let mut remotes: BTreeMap<String, Vec<RemoteStatus>> = BTreeMap::new();
    for remote in master.config.git_remotes() {
        remotes.entry(remote.to_string()).or_default().push(master.mirrors.status(&remote));
    }
    let mut each = |name, help, read: fn(&RemoteStatus) -> f64| {
        let worst = |statuses: &[RemoteStatus]| statuses.iter().map(read).fold(0.0, f64::max);
        readings.each(name, help, "remote", remotes.iter().map(|(url, statuses)| (url.as_str(), worst(statuses))));
    };
    each("git_age_seconds", "Time since a remote's last good fetch; +Inf if there was none.", |status| {
        status.last_success.map_or(f64::INFINITY, |time| time.elapsed().unwrap_or_default().as_secs() as f64)
    });
    each("git_failing", "1 if the last fetch of a remote failed.", |status| status.last_error.is_some().into());
    let mut ruled = BTreeMap::<String, [usize; 2]>::new();
    for remote in master.config.git_remotes() {
        let rulings = master.mirrors.rulings(&remote);
        let [pins, held] = ruled.entry(remote.to_string()).or_default();
        (*pins, *held) = (rulings.pins.len(), rulings.held().count().max(*held));
    }
    let each = |place: usize| ruled.iter().map(move |(url, counts)| (url.as_str(), counts[place] as f64));
    readings.each("git_pinned", "Branches and tags of a remote that are pinned.", "remote", each(0));
    readings.each("git_held", "Branches and tags of a remote whose newest commit is held back.", "remote", each(1));
}

fn read_store(client: &ClusterClient, readings: &mut Readings) {
    let status = client.status();
    readings.one("store_up", "1 while PostgreSQL can be used.", status.outage().is_none().into());
    readings.one("store_leader", "1 on the node that runs the schedule and heals.", client.is_leader().into());
    readings.one("store_nodes", "Nodes that are up.", status.nodes.iter().filter(|node| node.is_up).count() as f64);
    readings.one("store_spool_bytes", "Records that wait on disk for PostgreSQL.", client.spool_bytes() as f64);
    readings.one("store_behind_seconds", "How far this node is behind PostgreSQL.", status.lag().as_secs_f64());
    readings.one("store_rejected", "Files with records that PostgreSQL did not take.", client.rejects.files() as f64);
}

fn read_python(readings: &mut Readings) {
    let posts = roster::all();
    let each = |read: fn(&Post) -> f64| posts.iter().map(move |(name, post)| (name.as_str(), read(post)));
    readings.each(
        "python_processes",
        "Python children that are running.",
        "child",
        each(|post| post.pids.len() as f64),
    );
    let memory = each(|post| post.pids.iter().filter_map(|pid| usage::resident_bytes(*pid)).sum::<u64>() as f64);
    readings.each("python_resident_memory_bytes", "Memory in use by Python children.", "child", memory);
    let restarts = each(|post| post.restarts as f64).map(|(name, count)| labelled(counter(count), "child", name));
    readings.add(
        "python_restarts_total",
        "Python children that had to be replaced.",
        MetricType::COUNTER,
        restarts.collect(),
    );
}

fn read_process(started: SystemTime, readings: &mut Readings) {
    readings.each("build_info", "The version, as a label.", "version", [(env!("CARGO_PKG_VERSION"), 1.0)]);
    let started = started.duration_since(UNIX_EPOCH).unwrap_or_default();
    readings.one("start_time_seconds", "When the daemon started.", started.as_secs() as f64);
    for (name, help, value) in [
        ("resident_memory_bytes", "Memory in use.", Usage::of(std::process::id()).map(|usage| usage.resident_bytes)),
        ("open_descriptors", "Open files and sockets.", usage::open_descriptors().map(|count| count as u64)),
        ("max_descriptors", "The limit on open files.", usage::max_descriptors()),
    ] {
        if let Some(value) = value {
            readings.one(name, help, value as f64);
        }
    }
    readings.add(
        "cpu_seconds_total",
        "CPU time used.",
        MetricType::COUNTER,
        vec![counter(usage::cpu_time().as_secs_f64())],
    );
}

impl Readings {
    fn one(&mut self, name: &str, help: &str, value: f64) {
        self.add(name, help, MetricType::GAUGE, vec![gauge(value)]);
    }

    fn each<'v>(&mut self, name: &str, help: &str, label: &str, values: impl IntoIterator<Item = (&'v str, f64)>) {
        let metrics = values.into_iter().map(|(text, value)| labelled(gauge(value), label, text));
        self.add(name, help, MetricType::GAUGE, metrics.collect());
    }

    fn add(&mut self, name: &str, help: &str, kind: MetricType, metrics: Vec<Metric>) {
        let mut family = MetricFamily::default();
        family.set_name(format!("saltern_{name}"));
        family.set_help(help.into());
        family.set_field_type(kind);
        family.set_metric(metrics);
        self.0.push(family);
    }
}

fn labelled(mut metric: Metric, label: &str, text: &str) -> Metric {
    let mut pair = LabelPair::default();
    pair.set_name(label.into());
    pair.set_value(text.into());
    metric.set_label(vec![pair]);
    metric
}

fn counter(value: f64) -> Metric {
    let mut metric = Metric::default();
    let mut counter = Counter::default();
    counter.set_value(value);
    metric.set_counter(counter);
    metric
}

fn gauge(value: f64) -> Metric {
    let mut metric = Metric::default();
    let mut gauge = Gauge::default();
    gauge.set_value(value);
    metric.set_gauge(gauge);
    metric
}
