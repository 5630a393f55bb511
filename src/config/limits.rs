//! The limits under `saltern:`. Each has a line in `docs/limits.md`.

use std::time::Duration;

use super::reader::Reader;
use crate::model::budget::Budget;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

macro_rules! limits {
    ($($(#[$doc:meta])* $name:ident = $default:expr,)*) => {
        #[derive(Clone, Debug)]
        pub struct Limits {
            $($(#[$doc])* pub $name: usize,)*
        }

        impl Default for Limits {
            fn default() -> Self {
                Limits { $($name: $default,)* }
            }
        }

        impl Limits {
            pub const NAMES: &[&str] = &[$(stringify!($name)),*];

            pub(super) fn read(reader: &Reader<'_, '_>) -> Self {
                let read = |name, default| match reader.options.field(name) {
                    Some(_) => Some(reader.number(name, 1..=1 << 40)).filter(|&limit| limit > 0).unwrap_or(default),
                    None => default,
                };
                Limits { $($name: read(stringify!($name), $default),)* }
            }
        }
    };
}

limits! {
    /// Evaluation steps in one minion's render.
    render_steps = 200_000_000,
    render_seconds = 20,
    render_memory_bytes = 256 * MIB,
    /// One file's output, any single text, and the packed pillar.
    render_output_bytes = 32 * MIB,
    /// One file that a render reads.
    pillar_file_bytes = 32 * MIB,
    /// One decrypted and decompressed secret.
    secret_bytes = 16 * MIB,
    template_cache_bytes = 32 * MIB,
    plaintext_cache_bytes = 16 * MIB,
    /// Digests of served files.
    file_hash_cache_bytes = 4 * MIB,
    /// Served files of up to 64 KiB.
    file_cache_bytes = 8 * MIB,
    /// Lists of `file_roots`.
    file_list_cache_bytes = 8 * MIB,
    /// The version of its file that each download began with.
    file_download_cache_bytes = 4 * MIB,
    /// Copies on disk of larger files.
    file_spool_bytes = 4 << 30,
    /// The lists of gitfs, and where it found each file.
    gitfs_cache_bytes = 16 * MIB,
    /// The grains and pillar keys that targets have named.
    target_cache_bytes = 32 * MIB,
    /// Distinct render errors, kept so that each is logged in full only once.
    error_log_cache_bytes = 512 * KIB,
    /// Minions that are told to refresh their pillar once it renders again.
    heal_per_second = 50,
    /// Files and directories in one environment of `file_roots` or `pillar_roots`.
    tree_entries = 1_000_000,
    /// One request, or one event from a local program.
    frame_bytes = 100 * MIB,
    /// A handshake, or each 64 KiB of a frame in either direction.
    frame_seconds = 30,
    /// On both ports and the event sockets together.
    connections = 100_000,
    /// Frames that are arriving or not yet verified, beside one that may always finish.
    unverified_bytes = 64 * MIB,
    /// Long replies that their minions have not yet read.
    reply_bytes = 64 * MIB,
    /// How long a connection may be silent before its peer is probed, and then how long the probes may go unanswered.
    keepalive_seconds = 300,
    /// One minion's requests that are under way.
    minion_requests = 256,
    /// Each of one minion's events, returns and mine data.
    minion_bytes_per_second = MIB,
    /// The grains and `extra_minion_data` of a pillar request.
    grains_bytes = 8 * MIB,
    pending_keys = 50_000,
    /// How long after the first job under a new publish key the next rotation waits for sign-ins.
    rotation_hold_seconds = 5,
    /// Tokens of `external_auth` that have not expired.
    tokens = 20_000,
    /// The users and addresses whose logins are remembered, to slow those that fail.
    login_records = 30_000,
    /// The PAM helper, or each step with an LDAP server.
    login_seconds = 20,
    /// Logins that wait out a pause. Further ones are answered at once.
    login_waits = 256,
    login_slots = 8,
    login_queue_bytes = MIB,
    sign_in_slots = cores(),
    sign_in_queue_bytes = 32 * MIB,
    render_slots = cores(),
    render_queue_bytes = 128 * MIB,
    /// For all other requests, which mostly wait for the disk.
    request_slots = cores().max(4),
    request_queue_bytes = 256 * MIB,
    runner_slots = 8,
    runner_queue_bytes = 16 * MIB,
    /// The values that one runner builds.
    runner_memory_bytes = 1024 * MIB,
    orchestration_slots = 32,
    orchestration_queue_bytes = 16 * MIB,
    /// Orchestrations within one another, the outermost included.
    orchestration_depth = 8,
    /// Parallel steps and runners of one orchestration, with those nested in it.
    orchestration_parallel_steps = 64,
    /// Each of the reactor's queues: that of events, and the three of reactions that wait for a thread.
    reactor_queue_bytes = 64 * MIB,
    /// Renders and `master_tops` that are in Python at once.
    python_slots = cores().max(4),
    python_queue_bytes = 128 * MIB,
    /// One call, other than a runner or an engine.
    python_seconds = 15,
    python_runner_seconds = 3600,
    /// A worker is replaced after this many calls, or after a call that leaves it this much larger than its parent.
    python_calls = 10_000,
    python_memory_bytes = 96 * MIB,
    /// A worker that grows by this much is ended during its call.
    python_call_memory_bytes = 1024 * MIB,
    python_engine_memory_bytes = 256 * MIB,
    python_idle_seconds = 60,
    /// Trees from git that are written to disk for Python.
    python_checkout_bytes = 1024 * MIB,
    /// What waits for each of `event_return` and `master_job_cache`.
    returner_backlog_bytes = 64 * MIB,
    /// Connecting to PostgreSQL, and each statement, with a second more for each MiB.
    store_seconds = 5,
    /// Records that wait to be sent.
    store_queue_bytes = 64 * MIB,
    /// Jobs and returns that wait on disk while PostgreSQL is away.
    store_spool_bytes = 1024 * MIB,
    /// A request's wait for a slot. A minion gives up on its pillar after 60 s.
    queue_seconds = 45,
    /// How long a lane may start no waiting work, beyond what its own work may take, before it counts as stuck.
    stuck_seconds = 120,
    api_connections = 1024,
    /// A TLS handshake, a request's head, each 64 KiB of its body, a reply that is not read, and an idle connection.
    api_seconds = 20,
    /// The bodies of requests that are arriving or being served, beside one that may always finish.
    api_body_bytes = 32 * MIB,
    /// Requests that run something, until their reply is sent.
    api_calls = 512,
    api_streams = 256,
    api_slots = 2,
    api_queue_bytes = 32 * MIB,
    subscriber_backlog_bytes = 32 * MIB,
    subscriber_ping_seconds = 30,
    listener_backlog_bytes = 64 * MIB,
    /// Requests that made a job for a minion's own return.
    replay_cache_bytes = 2 * MIB,
    job_cache_bytes = 16 << 30,
    /// One minion's mine.
    mine_bytes = 4 * MIB,
    /// Files, directories and listings read from git.
    git_cache_bytes = 32 * MIB,
    /// Fetches that run at once.
    git_fetches = 4,
    git_fetch_seconds = 600,
    /// How long a remote may send nothing.
    git_silence_seconds = 60,
    /// How long a request waits for a remote that has no mirror yet.
    git_first_fetch_seconds = 20,
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, |cores| cores.get().min(16))
}

impl Limits {
    pub fn render_budget(&self) -> Budget {
        Budget {
            steps: self.render_steps as u64,
            memory_bytes: self.render_memory_bytes,
            output_bytes: self.render_output_bytes,
            time: Duration::from_secs(self.render_seconds as u64),
        }
    }
}
