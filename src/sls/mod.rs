//! Evaluates SLS files, for pillar, reactions and orchestrations alike: their variables, `salt[...]` functions and errors.

pub mod compilation;
mod direct;
pub mod environment;
pub mod fault;
mod fault_log;
pub mod functions;
pub mod location;
mod own_grains;
pub mod own_sls;
pub mod program;
mod python;
pub mod run;
pub mod scope;
pub mod swap;
pub mod trace;

use std::sync::{Arc, OnceLock};

pub use self::fault::place_of;
use self::fault::{Kind, SlsError};
pub use self::fault_log::FaultLog;
pub use self::functions::names as function_names;
use self::trace::Trace;
use crate::config::git::Remote;
use crate::config::{Config, Diagnostic};
use crate::fileserver::root_watch::RootWatch;
use crate::host::gpg_home::GpgHome;
use crate::model::pack::{Map, Pack};
use crate::model::{MinionId, Packed, PackedBuf};
use crate::python::Python;
use crate::render::{Failure, Renderers, Secrets};
use crate::source::git::{Mirrors, View};
use crate::store::pillar_errors::Report;
use crate::targeting::Selector;
use crate::util::metrics::RENDERS;

/// Runs a runner that only reads, by its name and its packed arguments. The runners are in a higher layer.
pub type ReadingRunners =
    Arc<dyn for<'c> Fn(&'c str, Packed<'c>, Packed<'c>) -> Result<PackedBuf, String> + Send + Sync>;

/// What all renders of one configuration share: the sources of files, the renderers, the key ring and Python.
pub struct Evaluator {
    pub config: Arc<Config>,
    pub mirrors: Arc<Mirrors>,
    pub root_watch: Arc<RootWatch>,
    pub python: Arc<Python>,
    pub selector: Arc<Selector>,
    pub gpg_home: GpgHome,
    pub renderers: Renderers,
    /// Set by whoever can reach the daemon's runners.
    pub reading_runners: OnceLock<ReadingRunners>,
    /// The built-in functions that no option bars.
    function_names: Vec<&'static str>,
    remotes: Vec<Remote>,
    pub log: FaultLog,
    /// Packed, from their first use on.
    own_grains: OnceLock<Vec<u8>>,
}

/// Whom a render is for, and what that minion asked for.
#[derive(Clone)]
pub struct Request<'r> {
    pub id: MinionId,
    pub grains: Packed<'r>,
    pub saltenv: Option<String>,
    pub pillarenv: Option<String>,
    pub overrides: Option<Packed<'r>>,
    /// `extra_minion_data`, which none of the built-in sources reads.
    pub extra: Option<Packed<'r>>,
}

/// A packed result, and the errors that it holds in `_errors`.
pub struct Compiled {
    pub packed: Vec<u8>,
    pub errors: Vec<Report>,
}

/// How a command wants a render to differ from a minion's.
#[derive(Default)]
pub struct RenderOptions {
    pub traced: bool,
    /// A trace has the exact line of each key, also in a large file. That is then loaded anew for each minion.
    pub locates_all_keys: bool,
    /// Leave plaintexts in the errors.
    pub show_secrets: bool,
    /// Refs to read in place of those that the daemon serves.
    pub views: Views,
    pub swap: Option<swap::Swap>,
    /// End the render, whose result is then of no use, rather than wait for Python.
    pub defers_python: bool,
}

/// For each remote, its refs or why they cannot be had.
pub type Views = Vec<(Remote, Result<Arc<View>, String>)>;

/// A minion's pillar, with all that was learnt while it rendered.
pub struct Rendered<'a> {
    /// The pillar as the minion is sent it.
    pub packed: Vec<u8>,
    pub errors: Vec<Report>,
    pub warnings: Vec<Report>,
    pub wanted_python: bool,
    pub secrets: Secrets,
    /// Empty unless the lens asks for it.
    pub trace: Trace<'a>,
}

impl Request<'_> {
    /// Of a minion without grains.
    pub fn bare(id: MinionId) -> Self {
        let grains = Packed::EMPTY_MAP;
        Request { id, grains, saltenv: None, pillarenv: None, overrides: None, extra: None }
    }
}

impl Evaluator {
    pub fn new(
        config: Arc<Config>,
        mirrors: Arc<Mirrors>,
        root_watch: Arc<RootWatch>,
        python: Arc<Python>,
        selector: Arc<Selector>,
    ) -> Result<Self, Diagnostic> {
        let renderers = Renderers::new(config.clone())?;
        Ok(Evaluator {
            mirrors,
            root_watch,
            python,
            selector,
            reading_runners: OnceLock::new(),
            function_names: functions::usable_names(&config),
            remotes: config.pillar.git_remotes(),
            gpg_home: GpgHome::of(&config),
            log: FaultLog::new(config.limits.error_log_cache_bytes),
            own_grains: OnceLock::new(),
            renderers,
            config,
        })
    }

    /// Logs what is wrong with the roots, the renderers and the key ring. Blocks while it reads the keys.
    pub fn report_problems(&self) {
        for doubt in self.root_watch.absent_roots(&self.config).iter() {
            tracing::warn!("{doubt}");
        }
        for warning in self.renderers.warnings.iter() {
            tracing::warn!("{warning}");
        }
        for problem in self.gpg_home.key_ring().problems().iter() {
            tracing::error!("{problem}");
        }
    }

    /// Waits, for a bounded time, until each remote has a mirror or has failed.
    pub async fn ready(&self) {
        self.mirrors.first_fetch_of(&self.remotes).await;
    }
}

/// The error of a request that got no render.
pub fn untried(reason: &str) -> Report {
    RENDERS.count("failed");
    let report = SlsError::new(Kind::Stopped, Failure::new("request", reason)).report(true);
    Report { message: reason.into(), ..report }
}

fn only_errors(messages: &[impl Pack]) -> Vec<u8> {
    Map::new().with("_errors", messages).finish()
}
