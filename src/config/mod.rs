//! Salt's configuration files as typed settings, and the one table of Salt's options.

pub mod acl;
pub mod api;
pub mod backends;
pub mod barred;
mod changes;
mod diagnostic;
pub mod display;
pub mod export;
pub mod external_auth;
mod files;
pub mod git;
pub mod gitfs;
pub mod host_name;
pub mod interpreter;
mod keys;
mod limits;
pub mod log;
mod options;
pub mod pillar;
pub mod places;
pub mod python;
pub mod reactor;
mod reader;
#[cfg(test)]
mod reference;
pub mod refspec;
pub mod roots;
pub mod schedule;
pub mod sdb;
pub mod sources;
pub mod store;
pub mod syndics;
mod tolerance;
pub mod webhooks;

use std::cell::RefCell;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use limits::{Hits, Limits};

use self::acl::PublisherAcl;
use self::backends::{Backend, MinionfsOptions};
use self::barred::Barred;
pub use self::diagnostic::{Diagnostic, Location, Severity};
use self::external_auth::ExternalAuth;
use self::files::Files;
use self::gitfs::Gitfs;
use self::keys::KeyOptions;
use self::pillar::PillarOptions;
use self::reader::{Findings, Reader};
use self::roots::{Ignored, Roots};
pub use self::tolerance::Tolerance;
use crate::model::budget::Budget;
use crate::model::pack::Pack;
use crate::model::target::Nodegroups;
use crate::model::text::normalize_path;
use crate::model::{Arena, Dict, Packed, Secret, Value, batch};

pub const LOG_LEVELS: [&str; 11] =
    ["all", "garbage", "trace", "debug", "profile", "info", "warning", "warn", "error", "critical", "quiet"];
const HASH_TYPES: [&str; 6] = ["md5", "sha1", "sha224", "sha256", "sha384", "sha512"];
/// Ours that are not limits.
const SETTINGS: &[&str] = &[
    "salt_config",
    "optional_remotes",
    "salt_version",
    "gpg_passphrase_file",
    "pam_helper",
    "ldap_ca_file",
    "heal_pillar",
    "hold_failing_pillar",
    "metrics",
    "log_format",
    "webhooks",
    "python",
    "store",
    "syndics",
];
const BUDGET: Budget = Budget { memory_bytes: 256 << 20, output_bytes: 64 << 20, ..Budget::UNLIMITED };

/// Fields have the names of Salt's options. Paths have `root_dir` applied where Salt applies it.
pub struct Config {
    pub id: String,
    pub user: String,
    pub interface: IpAddr,
    pub ret_port: u16,
    pub publish_port: u16,
    pub pki_dir: PathBuf,
    pub cachedir: PathBuf,
    pub sock_dir: PathBuf,
    pub pidfile: PathBuf,
    pub log: log::LogOptions,
    pub log_level: &'static str,
    pub log_level_logfile: Option<&'static str>,
    pub keysize: u32,
    pub hash_type: &'static str,
    pub auto_accept: bool,
    pub keys: KeyOptions,
    pub publisher_acl: PublisherAcl,
    pub external_auth: ExternalAuth,
    pub zmq_filtering: bool,
    pub ipv6: bool,
    pub api: api::ApiOptions,
    pub max_minions: usize,
    /// So many renders may always wait at once.
    pub worker_threads: usize,
    pub minimum_auth_version: u8,
    /// Zero turns the check off.
    pub request_server_ttl: Duration,
    pub publish_session: Duration,
    pub rotate_aes_key: bool,
    pub sign_pub_messages: bool,
    pub publish_signing_algorithm: &'static str,
    pub auth_events: bool,
    pub max_event_size: usize,
    pub minion_data_cache: bool,
    pub minion_data_cache_events: bool,
    pub preserve_minion_cache: bool,
    /// `minion_data_cache` or `enforce_mine_cache`.
    pub keeps_mine: bool,
    /// `loop_interval`, if `presence_events` is on.
    pub presence_interval: Option<Duration>,
    pub job_cache: bool,
    /// Zero keeps jobs for ever.
    pub keep_jobs_seconds: Duration,
    pub runner_returns: bool,
    pub timeout: Duration,
    pub gather_job_timeout: Duration,
    /// `None` unless `order_masters` is on.
    pub syndics: Option<syndics::SyndicOptions>,
    /// Goes out with each job, so that a syndic with several masters sends its returns to this one.
    pub master_id: Option<String>,
    pub batch_safe_limit: usize,
    pub batch_safe_size: batch::Size,
    pub nodegroups: Nodegroups,
    pub display: display::Display,
    pub fileserver_backend: Vec<Backend>,
    pub gitfs: Gitfs,
    pub minionfs: MinionfsOptions,
    /// `file_recv_max_size`, if `file_recv` is on.
    pub file_recv_bytes: Option<u64>,
    pub file_roots: Roots,
    pub file_buffer_size: usize,
    pub file_ignore: Ignored,
    pub fileserver_followsymlinks: bool,
    pub fileserver_ignoresymlinks: bool,
    pub pillar: PillarOptions,
    pub barred: Barred,
    pub reactor: reactor::ReactorOptions,
    pub python: Option<python::PythonOptions>,
    pub schedule: Vec<schedule::Job>,
    /// The Salt release whose cache layout and event framing to write, such as `3007` or `3006.29`.
    pub salt_version: Option<String>,
    pub gpg_passphrase_file: Option<PathBuf>,
    pub heal_pillar: bool,
    pub hold_failing_pillar: Option<Tolerance>,
    pub metrics: Option<SocketAddr>,
    pub logs_json: bool,
    /// `None` for the disk.
    pub store: Option<store::StoreOptions>,
    pub webhooks: Vec<webhooks::Webhook>,
    pub limits: Limits,
    pub files_read: Vec<PathBuf>,
    /// It has faults, so it may not be what the daemon runs with.
    pub is_doubtful: bool,
    /// Set if it was made of a fleet's export, away from the master.
    pub detached: Option<export::Detached>,
    pub places: places::Places,
    pub warnings: Vec<Diagnostic>,
    /// Options in use that work otherwise than in Salt, for `master check`.
    pub notes: Vec<Diagnostic>,
    pub unresolved: Vec<sdb::Unresolved>,
    /// Every option, packed. It may hold passwords.
    opts: Secret,
}

/// Every fault of a configuration, one on each line.
#[derive(Debug)]
pub struct Errors(pub Vec<Diagnostic>);

impl fmt::Display for Errors {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines: Vec<_> = self.0.iter().map(Diagnostic::to_string).collect();
        out.write_str(&lines.join("\n"))
    }
}

impl Config {
    /// For whoever renders nothing, and should not wait for sdb. An `sdb://` value in an option that we read is a fault.
    pub fn load(path: Option<&Path>) -> Result<Config, Errors> {
        Config::load_with(path, |_| Err("this command does not ask sdb".into()))
    }

    /// `path` is the main file or its directory.
    pub fn load_with(path: Option<&Path>, resolve: sdb::Resolver) -> Result<Config, Errors> {
        match Config::load_despite_faults(path, resolve) {
            (Some(config), faults) if faults.is_empty() => Ok(config),
            (_, faults) => Err(Errors(faults)),
        }
    }

    /// For a command that only talks to the daemon, which goes on without a change that it cannot read. As in Salt, an
    /// included file that is broken is left out. Gives the faults beside the rest.
    pub fn load_for_client(path: Option<&Path>) -> Option<(Config, Vec<Diagnostic>)> {
        let arena = Arena::default();
        let read = || {
            let files = Files::read(&arena, path).ok().filter(|files| files.has_main_file)?;
            let (config, faults) = Config::of_files(&arena, &files, &[]);
            Some((Config { is_doubtful: !faults.is_empty(), ..config }, faults))
        };
        BUDGET.run(read).ok()?
    }

    /// All its faults, and as much as can be made of it. That is nothing if a file cannot be read: it may name
    /// another `user` or `cachedir`.
    pub fn load_despite_faults(path: Option<&Path>, resolve: sdb::Resolver) -> (Option<Config>, Vec<Diagnostic>) {
        let arena = Arena::default();
        match BUDGET
            .run(|| Config::read(&arena, path, resolve))
            .unwrap_or_else(|abort| Err(Diagnostic::error(format!("configuration: {abort}"))))
        {
            Ok(read) => read,
            Err(fault) => (None, vec![fault]),
        }
    }

    /// Whether this machine has a configuration in one of the usual places.
    pub fn is_in_usual_place() -> bool {
        files::named_file(None).is_ok()
    }

    /// Every remote that needs a mirror.
    pub fn git_remotes(&self) -> Vec<git::Remote> {
        let of_gitfs = self.gitfs.remotes.iter().map(|entry| entry.remote.clone());
        self.pillar.git_remotes().into_iter().chain(of_gitfs).filter(|_| self.detached.is_none()).collect()
    }

    /// [`Config::opts`] as templates see them: to use an `sdb://` value that is unresolved is an error.
    pub fn usable_opts<'a>(&'a self, arena: &'a Arena) -> &'a Dict<'a> {
        let opts = self.opts().to_value(arena).as_dict().unwrap_or_else(|| arena.empty_dict());
        if !self.unresolved.is_empty() {
            sdb::spoil(arena, opts, &self.unresolved);
        }
        opts
    }

    /// All options with their defaults.
    pub fn opts(&self) -> Packed<'_> {
        Packed::parse(self.opts.expose()).expect("it was packed from a value")
    }

    fn read(
        arena: &Arena,
        path: Option<&Path>,
        resolve: sdb::Resolver,
    ) -> Result<(Option<Config>, Vec<Diagnostic>), Diagnostic> {
        let files = Files::read(arena, path)?;
        let mut unresolved = Vec::new();
        if sdb::are_in(files.options) {
            let (draft, _) = Config::of_files(arena, &files, &[]);
            unresolved = sdb::fill_in(arena, files.options, draft.python.is_some().then(|| resolve(&draft)));
        }
        let (config, faults) = Config::of_files(arena, &files, &unresolved);
        let config = Config { unresolved, files_read: files.read, places: files.places, ..config };
        Ok((files.is_whole.then_some(config), faults))
    }

    fn of_files<'a>(arena: &'a Arena, files: &Files<'a>, unresolved: &[sdb::Unresolved]) -> (Config, Vec<Diagnostic>) {
        let table = options::Table::new(arena);
        let options = arena.dict(table.defaults());
        options.update(files.options);
        let findings = RefCell::new(Findings {
            diagnostics: [&files.faults[..], &files.warnings].concat(),
            ..Findings::default()
        });
        let ours = options.field("saltern").and_then(reader::as_entries).unwrap_or_default();
        let setting = ours.into_iter().find(|(name, _)| name == "python").map_or(Value::None, |(_, value)| value);
        let python = &interpreter::Choice::of(setting, files.main.parent().unwrap_or(&files.main));
        let reader = Reader { options, prefix: "", places: &files.places, findings: &findings, python };
        table.fill_in_numbers(&reader);
        let config = Config::typed(arena, &reader, files.options, &files.main);
        git::review_optional(&reader, &config.git_remotes());
        table.review(files.options, unresolved, &reader);
        note_defaults(&config, files.options, &reader);
        let all = findings.into_inner().finish(&files.read);
        let only = |severity| all.iter().filter(|diagnostic| diagnostic.severity == severity).cloned().collect();
        (Config { warnings: only(Severity::Warning), notes: only(Severity::Note), ..config }, only(Severity::Error))
    }

    fn typed<'a>(arena: &'a Arena, reader: &Reader<'a, '_>, written: &Dict<'a>, main: &Path) -> Config {
        let config_dir = main.parent().unwrap_or(main);
        derive_paths(arena, reader, main);
        let ours = arena.dict(reader.entries("saltern").into_iter().map(|(key, value)| (arena.str(key), value)));
        let ours = reader.nested("saltern: ", ours);
        ours.allow_only(&[&Limits::names(), SETTINGS].concat());
        ours.optional_text("salt_config");
        if matches!(ours.value("python"), Value::List(_) | Value::Dict(_) | Value::Int(_)) {
            ours.refuse("python", "must be the path of an interpreter, or false");
        }
        review_peers(reader);
        let barred = Barred::read(reader);
        let fileserver_backend = Backend::read(reader, &barred);
        let file_roots = Roots::read(reader, "file_roots");
        let pillar = PillarOptions::read(arena, reader, &barred, config_dir);
        for (name, roots) in [("file_roots", &file_roots), ("pillar_roots", &pillar.roots)] {
            let as_list = |paths: &[PathBuf]| arena.strs(paths.iter().map(|path| path.to_string_lossy()));
            reader.options.insert(
                name,
                arena.dict(roots.by_env.iter().map(|(env, paths)| (arena.str(env), as_list(paths)))).into(),
            );
        }
        let hold_failing_pillar = Tolerance::read_for_gate(reader, &ours, &pillar);
        Config {
            id: reader.text("id"),
            user: reader.text("user"),
            interface: interface(reader),
            ret_port: reader.number("ret_port", 1..=u16::MAX),
            publish_port: reader.number("publish_port", 1..=u16::MAX),
            pki_dir: reader.text("pki_dir").into(),
            cachedir: reader.text("cachedir").into(),
            sock_dir: reader.text("sock_dir").into(),
            pidfile: reader.text("pidfile").into(),
            log: log::LogOptions::read(reader, |name| written.field(name).is_some()),
            log_level: reader.loose_choice("log_level", &LOG_LEVELS, "warning"),
            log_level_logfile: reader
                .optional_text("log_level_logfile")
                .map(|_| reader.loose_choice("log_level_logfile", &LOG_LEVELS, "warning")),
            keysize: reader
                .or_do_without("It counts as 2048", || reader.number("keysize", 2048..=16384))
                .unwrap_or(2048),
            hash_type: reader.choice("hash_type", &HASH_TYPES),
            auto_accept: reader.strict_flag("auto_accept"),
            keys: KeyOptions::read(reader),
            publisher_acl: PublisherAcl::read(reader),
            external_auth: ExternalAuth::read(arena, reader, &ours, config_dir),
            zmq_filtering: reader.flag("zmq_filtering"),
            ipv6: reader.flag("ipv6"),
            api: api::ApiOptions::read(arena, reader),
            max_minions: reader.number("max_minions", 0..=1 << 30),
            minimum_auth_version: reader.number("minimum_auth_version", 0..=3),
            request_server_ttl: reader.seconds("request_server_ttl"),
            publish_session: reader.seconds("publish_session"),
            rotate_aes_key: reader.flag("rotate_aes_key"),
            sign_pub_messages: reader.flag("sign_pub_messages"),
            publish_signing_algorithm: reader
                .choice("publish_signing_algorithm", &["PKCS1v15-SHA1", "PKCS1v15-SHA224"]),
            auth_events: reader.flag("auth_events"),
            max_event_size: reader.number("max_event_size", 1..=1 << 32),
            minion_data_cache: reader.flag("minion_data_cache"),
            minion_data_cache_events: reader.flag("minion_data_cache_events"),
            preserve_minion_cache: reader.flag("preserve_minion_cache"),
            keeps_mine: reader.flag("minion_data_cache") || reader.flag("enforce_mine_cache"),
            presence_interval: reader.flag("presence_events").then(|| reader.seconds("loop_interval")),
            job_cache: reader.flag("job_cache"),
            keep_jobs_seconds: keep_jobs(reader),
            runner_returns: reader.flag("runner_returns"),
            timeout: reader.seconds("timeout"),
            gather_job_timeout: reader.seconds("gather_job_timeout"),
            syndics: syndics::SyndicOptions::read(reader, &ours),
            master_id: reader.optional_text("master_id"),
            batch_safe_limit: match reader.value("batch_safe_limit").is_truthy() {
                true => reader.number("batch_safe_limit", 0..=1 << 30),
                false => 0,
            },
            batch_safe_size: batch_safe_size(reader),
            nodegroups: nodegroups(reader),
            display: display::Display::read(reader),
            gitfs: Gitfs::read(arena, reader, &fileserver_backend),
            minionfs: MinionfsOptions::read(reader),
            fileserver_backend,
            file_recv_bytes: reader
                .flag("file_recv")
                .then(|| reader.number("file_recv_max_size", 0..=1_u64 << 30) << 20),
            file_roots,
            worker_threads: worker_threads(reader),
            file_buffer_size: reader.number("file_buffer_size", 1..=1 << 30),
            file_ignore: Ignored::read(reader),
            fileserver_followsymlinks: reader.flag("fileserver_followsymlinks"),
            fileserver_ignoresymlinks: reader.flag("fileserver_ignoresymlinks"),
            pillar,
            barred,
            reactor: reactor::ReactorOptions::read(arena, reader),
            python: python::PythonOptions::read(arena, reader, written),
            schedule: schedule::read(reader),
            salt_version: salt_version(&ours),
            gpg_passphrase_file: ours.optional_text("gpg_passphrase_file").map(|path| config_dir.join(path)),
            heal_pillar: ours.value("heal_pillar").is_none() || ours.flag("heal_pillar"),
            hold_failing_pillar,
            metrics: metrics_address(&ours),
            logs_json: !ours.value("log_format").is_none() && ours.choice("log_format", &["text", "json"]) == "json",
            store: store::StoreOptions::read(&ours, config_dir),
            webhooks: webhooks::Webhook::read_all(arena, &ours, config_dir),
            limits: Limits::read(&ours),
            files_read: Vec::new(),
            is_doubtful: false,
            detached: None,
            places: places::Places::default(),
            warnings: Vec::new(),
            notes: Vec::new(),
            unresolved: Vec::new(),
            opts: Secret::new(Value::Dict(reader.options).packed()),
        }
    }
}

/// Fills in the options that Salt works out from others, so that templates see them too.
fn derive_paths<'a>(arena: &'a Arena, reader: &Reader<'a, '_>, main: &Path) {
    let options: &Dict<'a> = reader.options;
    let set = |name: &'a str, text: &str| _ = options.insert(name, arena.str(text));
    set("conf_file", &main.to_string_lossy());
    set("__role", "master");
    if reader.optional_text("id").is_none() {
        set("id", &host_name::default_id(Path::new(&reader.text("root_dir"))));
    }
    let cachedir = reader.text("cachedir");
    // Socket paths are short, and Salt's tools will look in the same other place.
    if reader.text("sock_dir").chars().count() > cachedir.chars().count() + 10 {
        set("sock_dir", &format!("{cachedir}/.salt-unix"));
    }
    if let (Some(folder), Some(file)) = (reader.optional_text("log_dir"), reader.optional_text("log_file")) {
        set(
            "log_file",
            &Path::new(&folder).join(file.strip_prefix("/var/log/salt/").unwrap_or(&file)).to_string_lossy(),
        );
    }
    let root = std::path::absolute(reader.text("root_dir")).unwrap_or_default();
    let root = normalize_path(&root.to_string_lossy());
    let own_files = ["pki_dir", "cachedir", "sock_dir", "pidfile", "log_file", "key_logfile", "extension_modules"];
    for name in own_files.into_iter().chain(["autosign_file", "autoreject_file", "autosign_grains_dir"]) {
        let is_outside = |path: &String| !Path::new(path).starts_with(&root) && !path.contains("://");
        if let Some(path) = reader.optional_text(name).filter(is_outside) {
            set(name, &normalize_path(&format!("{root}/{path}")));
        }
    }
}

/// Tells of the defaults that are not Salt's, where they matter.
fn note_defaults(config: &Config, set: &Dict<'_>, reader: &Reader<'_, '_>) {
    if set.field("git_pillar_update_interval").is_none() && config.pillar.git_entries().next().is_some() {
        let difference = "is fetched every 300 s, and by Salt every 60 s. Set `git_pillar_update_interval: 60` to keep \
                          that, or run `master run git_pillar.update` after each push.";
        reader.note("ext_pillar: git", difference);
    }
    if set.field("gpg_decrypt_must_succeed").is_none() && config.pillar.gpg_keydir.is_dir() {
        let difference = "is true by default, as from Salt 3007, so a secret that does not decrypt fails the pillar. \
                          Set it to false to serve the ciphertext instead, as Salt 3006 does.";
        reader.note("gpg_decrypt_must_succeed", difference);
    }
}

fn review_peers(reader: &Reader<'_, '_>) {
    for name in ["peer", "peer_run", "mine_get"].into_iter().filter(|name| reader.value(name).is_truthy()) {
        let rules = reader.value(name).as_dict();
        if !rules.is_some_and(|rules| rules.iter().all(|(_, granted)| matches!(granted, Value::List(_)))) {
            let expected = "a mapping from patterns for minions to lists of functions";
            reader.tolerate(name, expected, "As in Salt, anything else grants nothing");
        }
    }
}

fn interface(reader: &Reader<'_, '_>) -> IpAddr {
    let address = reader.text("interface").trim_matches(['[', ']']).parse().ok();
    if reader.flag("ipv6") && matches!(address, Some(IpAddr::V4(_))) {
        reader.warn("ipv6", "has no effect while interface is an IPv4 address; '::' serves both kinds");
    }
    address.or_else(|| reader.expected("interface", "an IP address")).unwrap_or(IpAddr::from([127, 0, 0, 1]))
}

/// The older `keep_jobs`, in hours, counts only while `keep_jobs_seconds` has its default.
fn keep_jobs(reader: &Reader<'_, '_>) -> Duration {
    const DAY: Duration = Duration::from_secs(86_400);
    match reader.seconds("keep_jobs_seconds") {
        DAY => reader.seconds("keep_jobs") * 3600,
        other => other,
    }
}

fn worker_threads(reader: &Reader<'_, '_>) -> usize {
    const SALTS_DEFAULT: usize = 5;
    match reader.value("worker_threads") {
        Value::None => SALTS_DEFAULT,
        given => given.to_string().trim().parse().unwrap_or_else(|_| {
            reader.tolerate("worker_threads", "a number", &format!("It counts as {SALTS_DEFAULT}"));
            SALTS_DEFAULT
        }),
    }
}

fn batch_safe_size(reader: &Reader<'_, '_>) -> batch::Size {
    const DEFAULT: batch::Size = batch::Size::Count(8);
    let Some(size) = reader.optional_text("batch_safe_size") else { return DEFAULT };
    let size = batch::Size::parse(&size).ok();
    size.unwrap_or_else(|| {
        reader.tolerate("batch_safe_size", "a number or a percentage above zero", "It counts as 8");
        DEFAULT
    })
}

fn nodegroups(reader: &Reader<'_, '_>) -> Nodegroups {
    let group = |(name, value): (String, Value<'_>)| {
        let words = match value {
            Value::Str(text) => Some(text.split_whitespace().map(str::to_owned).collect()),
            other => reader::as_texts(other),
        };
        if words.is_none() {
            reader.tolerate(&format!("nodegroups: {name}"), "a target or a list", "To use this group is an error");
        }
        Some((name, words?))
    };
    reader.entries("nodegroups").into_iter().filter_map(group).collect()
}

fn metrics_address(ours: &Reader<'_, '_>) -> Option<SocketAddr> {
    let address = ours.optional_text("metrics")?.replace("localhost:", "127.0.0.1:").parse().ok();
    address.or_else(|| ours.expected("metrics", "an IP address and a port, such as '127.0.0.1:9215'"))
}

fn salt_version(ours: &Reader<'_, '_>) -> Option<String> {
    let version = ours.optional_text("salt_version")?;
    let (major, minor) = version.split_once('.').unwrap_or((&version, "0"));
    let is_known = ["3006", "3007", "3008"].contains(&major) && minor.parse::<u16>().is_ok();
    if is_known {
        Some(version)
    } else {
        ours.expected("salt_version", "a release of 3006, 3007 or 3008, such as '3006.29'")
    }
}

#[cfg(test)]
pub mod tests;
