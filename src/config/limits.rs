//! The one table of the limits under `saltern:`. Reading them, reloading, `limit_hits_total` and the reference in
//! `docs/options.md` all come from it, and a test holds `docs/limits.md` to it.

use std::time::Duration;

use self::DefaultValue::{Fixed, PerCore};
use super::reader::Reader;
use crate::model::budget::Budget;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
pub const MAX_CORES: usize = 16;

/// One row of the table.
pub struct Limit {
    pub name: &'static str,
    #[cfg_attr(not(test), expect(dead_code, reason = "only the reference page, which a test writes, shows it"))]
    pub unit: Unit,
    pub default: DefaultValue,
    pub applies: Applies,
    pub hits: Hits,
}

/// What a limit's number means. A limit in seconds is a `Duration` in [`Limits`], and any other a `usize`.
#[derive(Clone, Copy)]
pub enum Unit {
    Seconds,
    Bytes,
    Count,
}

/// A limit's value if the configuration does not set it.
#[derive(Clone, Copy)]
pub enum DefaultValue {
    Fixed(usize),
    /// One for each core up to [`MAX_CORES`], but at least this many.
    PerCore(usize),
}

/// When a changed value takes effect.
#[derive(Clone, Copy, PartialEq)]
pub enum Applies {
    Reload,
    Restart,
}

/// Whether `limit_hits_total` has a series for the limit from the start. Caches count their evictions instead, lanes
/// their refusals, and remotes their failed fetches.
#[derive(Clone, Copy, PartialEq)]
pub enum Hits {
    Counted,
    Uncounted,
}

macro_rules! limits {
    (@type Seconds) => { Duration };
    (@type $other:ident) => { usize };
    (@value Seconds $number:expr) => { Duration::from_secs($number as u64) };
    (@value $other:ident $number:expr) => { $number };
    ($($(#[$doc:meta])* $name:ident: $unit:ident = $default:expr, $applies:ident, $hits:ident;)*) => {
        /// The limits in force. Each field has the name of its option.
        #[derive(Clone, Debug)]
        pub struct Limits {
            $($(#[$doc])* pub $name: limits!(@type $unit),)*
        }

        impl Limits {
            pub const TABLE: &[Limit] = &[$(Limit {
                name: stringify!($name),
                unit: Unit::$unit,
                default: $default,
                applies: Applies::$applies,
                hits: Hits::$hits,
            }),*];

            fn from_numbers(number_for: impl Fn(&Limit) -> usize) -> Self {
                let mut numbers = Limits::TABLE.iter().map(number_for);
                Limits { $($name: limits!(@value $unit numbers.next().unwrap_or_default()),)* }
            }

            /// Takes from `running` each limit that only a restart applies. Names those that had changed.
            pub(super) fn keep_what_needs_restart(&mut self, running: &Limits) -> Vec<&'static str> {
                let mut rows = Limits::TABLE.iter();
                let mut names = Vec::new();
                $(if rows.next().is_some_and(|row| row.applies == Applies::Restart) && self.$name != running.$name {
                    self.$name = running.$name;
                    names.push(stringify!($name));
                })*
                names
            }
        }
    };
}

limits! {
    /// Evaluation steps in one minion's render.
    render_steps: Count = Fixed(200_000_000), Reload, Counted;
    /// A minion gives up on its pillar after 60 s.
    render_seconds: Seconds = Fixed(55), Reload, Counted;
    render_memory_bytes: Bytes = Fixed(256 * MIB), Reload, Counted;
    /// One file's output, any single text, and the packed pillar.
    render_output_bytes: Bytes = Fixed(32 * MIB), Reload, Counted;
    /// One file that a render reads.
    pillar_file_bytes: Bytes = Fixed(32 * MIB), Reload, Counted;
    /// One decrypted and decompressed secret.
    secret_bytes: Bytes = Fixed(16 * MIB), Reload, Counted;
    template_cache_bytes: Bytes = Fixed(32 * MIB), Reload, Uncounted;
    yaml_cache_bytes: Bytes = Fixed(32 * MIB), Reload, Uncounted;
    plaintext_cache_bytes: Bytes = Fixed(16 * MIB), Reload, Uncounted;
    /// Digests of served files.
    file_hash_cache_bytes: Bytes = Fixed(16 * MIB), Restart, Uncounted;
    /// Served files of up to 64 KiB.
    file_cache_bytes: Bytes = Fixed(8 * MIB), Restart, Uncounted;
    /// Lists of `file_roots`.
    file_list_cache_bytes: Bytes = Fixed(8 * MIB), Reload, Uncounted;
    /// The version of its file that each download began with.
    file_download_cache_bytes: Bytes = Fixed(16 * MIB), Restart, Uncounted;
    /// Copies on disk of larger files.
    file_spool_bytes: Bytes = Fixed(4 << 30), Restart, Counted;
    /// The lists of gitfs, and where it found each file.
    gitfs_cache_bytes: Bytes = Fixed(16 * MIB), Reload, Uncounted;
    /// The grains, pillar keys and mine entries that have been asked for, and whom each target means.
    target_cache_bytes: Bytes = Fixed(32 * MIB), Restart, Uncounted;
    /// Distinct render errors, kept so that each is logged in full only once.
    error_log_cache_bytes: Bytes = Fixed(512 * KIB), Reload, Uncounted;
    /// Minions that are told to refresh their pillar once it renders again.
    heal_per_second: Count = Fixed(50), Reload, Counted;
    /// Files and directories in one root or git tree.
    tree_entries: Count = Fixed(2_000_000), Restart, Counted;
    /// One request, or one event from a local program.
    frame_bytes: Bytes = Fixed(100 * MIB), Reload, Counted;
    /// One request from a syndic's address. It holds all the returns that have gathered since the last.
    syndic_frame_bytes: Bytes = Fixed(4 << 30), Reload, Counted;
    /// A handshake, or each 64 KiB of a frame in either direction.
    frame_seconds: Seconds = Fixed(30), Restart, Counted;
    /// On both ports and the event sockets together.
    connections: Count = Fixed(100_000), Restart, Counted;
    /// Frames that are arriving or not yet verified, beside one that may always finish.
    unverified_bytes: Bytes = Fixed(64 * MIB), Restart, Counted;
    /// Long replies that their minions have not yet read.
    reply_bytes: Bytes = Fixed(64 * MIB), Restart, Counted;
    /// How long a connection may be silent before its peer is probed, and then how long the probes may go unanswered.
    keepalive_seconds: Seconds = Fixed(300), Restart, Counted;
    /// One minion's requests that are under way.
    minion_requests: Count = Fixed(256), Reload, Counted;
    /// Each of one minion's events, returns and mine data.
    minion_bytes_per_second: Bytes = Fixed(MIB), Reload, Counted;
    /// The grains and `extra_minion_data` of a pillar request.
    grains_bytes: Bytes = Fixed(8 * MIB), Reload, Counted;
    pending_keys: Count = Fixed(50_000), Reload, Counted;
    /// How long after the first job under a new publish key the next rotation waits for sign-ins.
    rotation_hold_seconds: Seconds = Fixed(5), Reload, Counted;
    /// Tokens of `external_auth` that have not expired.
    tokens: Count = Fixed(20_000), Reload, Counted;
    /// The users and addresses whose logins are remembered, to slow those that fail.
    login_records: Count = Fixed(30_000), Reload, Counted;
    /// The PAM helper, or each step with an LDAP server.
    login_seconds: Seconds = Fixed(20), Reload, Counted;
    /// Logins that wait out a pause. Further ones are answered at once.
    login_waits: Count = Fixed(256), Reload, Counted;
    login_slots: Count = Fixed(8), Restart, Uncounted;
    login_queue_bytes: Bytes = Fixed(MIB), Restart, Uncounted;
    sign_in_slots: Count = PerCore(1), Restart, Uncounted;
    sign_in_queue_bytes: Bytes = Fixed(32 * MIB), Restart, Uncounted;
    render_slots: Count = PerCore(1), Restart, Uncounted;
    /// Most of them wait on disk.
    render_queue_bytes: Bytes = Fixed(4 << 30), Restart, Uncounted;
    /// Renders that wait for a command, HTTP or DNS at once, and their memory. `worker_threads` may wait in any case.
    render_waits: Count = Fixed(100), Restart, Uncounted;
    render_wait_bytes: Bytes = Fixed(64 * MIB), Restart, Uncounted;
    /// For all other requests, which mostly wait for the disk.
    request_slots: Count = PerCore(4), Restart, Uncounted;
    request_queue_bytes: Bytes = Fixed(256 * MIB), Restart, Uncounted;
    runner_slots: Count = Fixed(8), Restart, Uncounted;
    runner_queue_bytes: Bytes = Fixed(16 * MIB), Restart, Uncounted;
    /// The values that one runner builds.
    runner_memory_bytes: Bytes = Fixed(1024 * MIB), Reload, Uncounted;
    orchestration_slots: Count = Fixed(32), Restart, Counted;
    orchestration_queue_bytes: Bytes = Fixed(16 * MIB), Restart, Counted;
    /// Orchestrations within one another, the outermost included.
    orchestration_depth: Count = Fixed(8), Reload, Counted;
    /// Parallel steps and runners of one orchestration, with those nested in it.
    orchestration_parallel_steps: Count = Fixed(64), Reload, Counted;
    /// What waits on disk for each of the reactor, `event_return` and `master_job_cache`.
    spill_bytes: Bytes = Fixed(32 << 30), Reload, Uncounted;
    /// The memory of each of the reactor's queues: that of events, and the three of reactions that wait for a thread.
    reactor_queue_bytes: Bytes = Fixed(64 * MIB), Reload, Counted;
    /// Renders and `master_tops` that compute in Python at once, and further ones whose Python waits for something.
    python_slots: Count = PerCore(4), Restart, Uncounted;
    python_waits: Count = Fixed(32), Restart, Uncounted;
    python_queue_bytes: Bytes = Fixed(4 << 30), Restart, Uncounted;
    /// One call, other than a runner or an engine.
    python_seconds: Seconds = Fixed(50), Reload, Counted;
    python_runner_seconds: Seconds = Fixed(3600), Reload, Counted;
    /// A worker is replaced after this many calls, or after a call that leaves it this much larger than its parent.
    python_calls: Count = Fixed(10_000), Reload, Counted;
    python_memory_bytes: Bytes = Fixed(96 * MIB), Reload, Counted;
    /// A worker that grows by this much is ended during its call.
    python_call_memory_bytes: Bytes = Fixed(1024 * MIB), Reload, Counted;
    python_engine_memory_bytes: Bytes = Fixed(256 * MIB), Reload, Counted;
    python_idle_seconds: Seconds = Fixed(60), Reload, Counted;
    /// Trees from git that are written to disk for Python.
    python_checkout_bytes: Bytes = Fixed(1024 * MIB), Reload, Counted;
    /// What waits in memory for each of `event_return` and `master_job_cache`.
    returner_backlog_bytes: Bytes = Fixed(64 * MIB), Reload, Counted;
    /// Connecting to PostgreSQL, and each statement, with a second more for each MiB.
    store_seconds: Seconds = Fixed(5), Restart, Uncounted;
    /// Records that wait in memory to be sent.
    store_queue_bytes: Bytes = Fixed(16 * MIB), Restart, Counted;
    /// Records that wait on disk while PostgreSQL is away or too slow.
    store_spool_bytes: Bytes = Fixed(16 * 1024 * MIB), Restart, Counted;
    /// A request's wait for a slot, unless it is for a render, the mine or a large file.
    queue_seconds: Seconds = Fixed(45), Restart, Uncounted;
    /// How long a lane may start no waiting work, beyond what its own work may take, before it counts as stuck.
    stuck_seconds: Seconds = Fixed(120), Reload, Uncounted;
    api_connections: Count = Fixed(1024), Restart, Counted;
    /// A TLS handshake, a request's head, each 64 KiB of its body, a reply that is not read, and an idle connection.
    api_seconds: Seconds = Fixed(20), Restart, Counted;
    /// The bodies of requests that are arriving or being served, beside one that may always finish.
    api_body_bytes: Bytes = Fixed(32 * MIB), Restart, Counted;
    /// Requests that run something, until their reply is sent.
    api_calls: Count = Fixed(512), Restart, Counted;
    api_streams: Count = Fixed(256), Restart, Counted;
    api_slots: Count = Fixed(2), Restart, Uncounted;
    api_queue_bytes: Bytes = Fixed(32 * MIB), Restart, Uncounted;
    subscriber_backlog_bytes: Bytes = Fixed(32 * MIB), Restart, Counted;
    subscriber_ping_seconds: Seconds = Fixed(30), Restart, Counted;
    /// Events that a listener has not read, nearly all of them on disk.
    listener_backlog_bytes: Bytes = Fixed(32 << 30), Restart, Counted;
    /// How long a listener may read nothing while its events are kept on disk.
    listener_seconds: Seconds = Fixed(600), Restart, Counted;
    /// Requests that made a job for a minion's own return.
    replay_cache_bytes: Bytes = Fixed(8 * MIB), Restart, Uncounted;
    job_cache_bytes: Bytes = Fixed(1 << 40), Reload, Counted;
    /// For how long, and in how much room, the summaries of state runs are kept.
    history_days: Count = Fixed(30), Reload, Uncounted;
    history_bytes: Bytes = Fixed(2048 * MIB), Reload, Counted;
    /// Rollouts and queued jobs that have not ended.
    unfinished_work: Count = Fixed(2000), Reload, Counted;
    /// One minion's mine.
    mine_bytes: Bytes = Fixed(4 * MIB), Reload, Counted;
    /// The answer to one minion's `mine.get`.
    mine_answer_bytes: Bytes = Fixed(1024 * MIB), Reload, Counted;
    /// Long answers of the mine that are being made or sent, beside one that may always finish.
    mine_reply_bytes: Bytes = Fixed(32 * MIB), Restart, Counted;
    mine_slots: Count = PerCore(4), Restart, Uncounted;
    mine_queue_bytes: Bytes = Fixed(128 * MIB), Restart, Uncounted;
    /// Files that are hashed or copied to the spool at once.
    large_file_slots: Count = Fixed(4), Restart, Uncounted;
    large_file_queue_bytes: Bytes = Fixed(32 * MIB), Restart, Uncounted;
    /// Files, directories and listings read from git.
    git_cache_bytes: Bytes = Fixed(32 * MIB), Restart, Uncounted;
    /// Fetches that run at once.
    git_fetches: Count = Fixed(4), Reload, Uncounted;
    git_fetch_seconds: Seconds = Fixed(600), Restart, Counted;
    /// How long a remote may send nothing.
    git_silence_seconds: Seconds = Fixed(60), Restart, Uncounted;
    /// How long a request waits for a remote that has no mirror yet.
    git_first_fetch_seconds: Seconds = Fixed(20), Reload, Counted;
}

impl DefaultValue {
    fn number(self) -> usize {
        match self {
            Fixed(number) => number,
            PerCore(least) => std::thread::available_parallelism().map_or(1, usize::from).clamp(least, MAX_CORES),
        }
    }
}

impl Default for Limits {
    fn default() -> Self {
        Limits::from_numbers(|limit| limit.default.number())
    }
}

impl Limits {
    pub fn names() -> Vec<&'static str> {
        Limits::TABLE.iter().map(|limit| limit.name).collect()
    }

    pub(super) fn read(reader: &Reader<'_, '_>) -> Self {
        Limits::from_numbers(|limit| {
            // The reader gives 0 for a value that it has refused.
            let given = reader.options.field(limit.name).map(|_| reader.number(limit.name, 1..=1 << 40));
            given.filter(|number| *number > 0).unwrap_or_else(|| limit.default.number())
        })
    }

    pub fn render_budget(&self) -> Budget {
        Budget {
            steps: self.render_steps as u64,
            memory_bytes: self.render_memory_bytes,
            output_bytes: self.render_output_bytes,
            time: self.render_seconds,
        }
    }
}
