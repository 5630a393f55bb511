//! Salt's runners. They run in the daemon, so what they fetch or change is served at once.

mod admission;
mod batch;
mod cache;
pub mod deploy;
mod doc;
mod ending;
pub mod execute;
mod fetching;
mod fileserver;
mod git_pillar;
mod job_list;
mod job_results;
mod job_search;
mod launch;
mod manage;
mod pillar;
mod pins;
pub mod python;
mod reactor;
mod report;
mod small;
mod state;
mod sync;
mod work;

use self::admission::AUTHOR;
pub use self::admission::{authorize, checks_rights_itself, in_name_of};
pub use self::ending::Ending;
use self::ending::{Outline, Status};
pub use self::launch::launch;
use std::cell::{Cell, RefCell};
use std::time::Duration;

use crate::config::{Config, barred};
use crate::document::{Document, Part};
use crate::events::audit;
use crate::jobs::RunRequest;
use crate::jobs::follow::{Answers, Plan};
use crate::master::Master;
use crate::model::argument::duration;
use crate::model::budget::Budget;
use crate::model::pack::Verbatim;
use crate::model::target::{self, Expanded};
use crate::model::text::shorten;
use crate::model::{Arena, CallError, Fields, Jid, Packed, PackedBuf, Value};
use crate::python::{Kind, Purpose};
use crate::render::jinja::Args;
use crate::store::replication::Stream;

/// The one runner that the command line runs itself.
pub const STREAMING: &str = "state.event";

/// A result of up to this size is read whole when the runner ends. Only such a [`Work::Listing`] is stored.
const SHORT_BYTES: usize = 1 << 20;

type Outcome<'a> = Result<Value<'a>, CallError>;
type LargeOutcome = Result<Document, CallError>;
type LargeWork = for<'a> fn(&Context<'a>, Args<'a>) -> LargeOutcome;

/// A built-in runner: its help, and the function that does the work.
pub struct Runner {
    /// The name and parameters, such as `fileserver.file_list saltenv=base backend=None`.
    pub usage: &'static str,
    pub summary: &'static str,
    run: Work,
}

/// A runner's function, by the kind of its result. All but the first may be of any size.
#[derive(Clone, Copy)]
enum Work {
    Value(for<'a> fn(&Context<'a>, Args<'a>) -> Outcome<'a>),
    Document(LargeWork),
    /// What a cache holds. It can be read again, so only a short one is stored as the runner's result.
    Listing(LargeWork),
    /// A job's returns, which are neither stored again nor sent to other nodes.
    Lookup(LargeWork),
}

const MODULES: &[&[Runner]] = &[
    batch::RUNNERS,
    cache::RUNNERS,
    doc::RUNNERS,
    execute::RUNNERS,
    fileserver::RUNNERS,
    git_pillar::RUNNERS,
    job_list::RUNNERS,
    job_results::RUNNERS,
    manage::RUNNERS,
    pillar::RUNNERS,
    pins::RUNNERS,
    reactor::RUNNERS,
    report::RUNNERS,
    small::RUNNERS,
    state::RUNNERS,
    sync::RUNNERS,
    work::RUNNERS,
];

/// What a runner works with.
struct Context<'a> {
    master: &'a Master,
    config: &'a Config,
    arena: &'a Arena,
    name: &'a str,
    user: &'a str,
    /// As [`RunRequest::author`].
    author: &'a [u8],
    jid: Jid,
    /// How long to wait for minions.
    timeout: Duration,
    /// Faults that Salt's result has no room for; the caller's terminal shows them.
    warnings: RefCell<Vec<String>>,
    printed: RefCell<String>,
    /// For a runner that fails and still has a result.
    has_failed: Cell<bool>,
}

pub fn all() -> impl Iterator<Item = &'static Runner> {
    MODULES.iter().copied().flatten()
}

/// The built-in runner of that name.
pub fn named(name: &str) -> Result<&'static Runner, CallError> {
    let unknown = || CallError::not_built_in("runner", name, all().map(Runner::name));
    all().find(|runner| runner.name() == name).ok_or_else(unknown)
}

/// With Python, any name may be a runner's.
pub fn find(config: &Config, name: &str) -> Result<&'static Runner, String> {
    config.barred.check(barred::Kind::Runner, name).map_err(|cause| format!("the runner {cause}"))?;
    match named(name) {
        Ok(runner) => Ok(runner),
        Err(_) if config.python.is_some() => Ok(&python::ANY),
        Err(unknown) => Err(unknown.to_string()),
    }
}

impl Runner {
    /// The keyword by which a caller offers its saltenv. Python passes `__env__` on to a runner that takes one.
    pub fn saltenv_keyword(&self) -> Option<&'static str> {
        if self.usage.is_empty() { Some("__env__") } else { self.usage.contains(" saltenv").then_some("saltenv") }
    }

    pub fn name(&self) -> &'static str {
        self.usage.split(' ').next().unwrap_or(self.usage)
    }

    /// Such a runner may wait for hours and call other runners, so it must not take one of their slots.
    pub fn is_orchestration(&self) -> bool {
        state::ORCHESTRATING.contains(&self.name())
    }

    /// Python gets the call if the site has its own runner of that name, or this use of ours is not built in.
    fn perform<'a>(&self, context: &Context<'a>, args: Args<'a>) -> LargeOutcome {
        let Context { master, config, name, .. } = *context;
        let reads_returner = master.jobs.has_returner() && name.starts_with("jobs.") && name != "jobs.active";
        if reads_returner {
            master.jobs.await_returner();
        }
        let site = master.python.site();
        let is_replaced = || site.replaces(config, Kind::Runner, name).map_err(CallError::NotBuiltIn);
        if checks_rights_itself(name) || !reads_returner && !is_replaced()? {
            let outcome = match self.run {
                Work::Value(run) => run(context, args.clone()).map(Document::of),
                Work::Document(run) | Work::Listing(run) | Work::Lookup(run) => run(context, args.clone()),
            };
            match outcome {
                Err(error) if error.is_for_python() && config.python.is_some() => {}
                outcome => return outcome,
            }
        }
        let purpose = if self.is_orchestration() { Purpose::Orchestration } else { Purpose::Runner };
        python::run(context, purpose, args).map(Document::of)
    }

    /// Within `runner_memory_bytes`. A short result is read now, so a fault in it fails the runner.
    fn perform_within_limit<'a>(&self, context: &Context<'a>, args: impl FnOnce() -> Args<'a>) -> LargeOutcome {
        let memory_bytes = context.config.limits.runner_memory_bytes;
        let budget = Budget { memory_bytes, output_bytes: memory_bytes, ..Budget::UNLIMITED };
        let outcome = budget.run(|| self.perform(context, args()));
        let result = outcome.unwrap_or_else(|abort| Err(abort.for_option("runner_memory_bytes").into()))?;
        Ok(result.load_up_to(SHORT_BYTES)?.map_or(result, Document::from))
    }

    /// What stands for its result in the job cache, if that is not to be stored.
    fn stand_in(&self, ending: &Ending) -> Option<Part> {
        let is_stored = match self.run {
            _ if ending.status == Status::Raised => true,
            Work::Value(_) | Work::Document(_) => true,
            Work::Listing(_) => ending.result.at_hand(SHORT_BYTES).is_some(),
            Work::Lookup(_) => false,
        };
        (!is_stored).then(|| Part::of(format!("The result is not stored; run {} again to see it", self.name())))
    }
}

/// From the fields that Salt's clients send. It is an error if there is no such runner.
pub fn read_request(config: &Config, load: &Fields<'_>) -> Result<RunRequest, String> {
    let positional = load.get("arg").unwrap_or(Packed::EMPTY_ARRAY);
    let named = load.get("kwarg").unwrap_or(Packed::EMPTY_MAP);
    if !positional.is_array() || !named.is_map() {
        return Err("'arg' must be a list and 'kwarg' a map".into());
    }
    let name = load.str("fun").unwrap_or_default();
    let is_quiet =
        matches!(find(config, name)?.run, Work::Lookup(_)) && checks_rights_itself(name) && load.flag("wait");
    let author = load.bytes(AUTHOR).unwrap_or_default().to_vec();
    let timeout = load.int("timeout").map(|timeout| seconds(timeout.into())).transpose()?;
    let user = load.str("user").unwrap_or("UNKNOWN");
    Ok(RunRequest {
        timeout,
        author,
        is_quiet,
        ..RunRequest::new(name, user, Verbatim(positional.raw()), Verbatim(named.raw()))
    })
}

/// Blocks, between Salt's two events. An `Err` says that there is no such runner.
pub fn run(master: &Master, arena: &Arena, request: &RunRequest, jid: Jid) -> Result<Ending, String> {
    let config = &*master.config;
    let name = request.function.as_str();
    let user = request.user.as_str();
    let runner = find(config, name)?;
    let timeout = request.timeout.unwrap_or(config.timeout);
    let context = Context { user, timeout, author: &request.author, ..Context::new(master, arena, name, jid.clone()) };
    let outline = outline(runner, request, jid);
    let tag = tag(&outline.jid);
    if !request.is_quiet {
        audit::ran(user, name, &outline.jid);
        master.events.fire(&format!("{tag}/new"), || outline.event());
    }

    let awaited = context.await_other_nodes();
    let session = master.stores.replication.session(reads_jobs(name));
    let arguments = || Args::unpacked(arena, request.positional.get(), request.named.get());
    let (result, status) = match awaited.and_then(|()| runner.perform_within_limit(&context, arguments)) {
        Ok(result) => {
            let step_failed = runner.is_orchestration() && state::has_retcode(&result);
            (result, if context.has_failed.get() || step_failed { Status::Failed } else { Status::Succeeded })
        }
        Err(problem) => (Document::of(format!("Exception occurred in runner {name}: {problem}")), Status::Raised),
    };
    let mut ending =
        Ending { outline, result, status, warnings: context.warnings.take(), printed: context.printed.take() };
    if request.is_quiet {
        return Ok(ending);
    }
    let stand_in = runner.stand_in(&ending);
    if config.job_cache && config.runner_returns {
        let result = stand_in.clone().map_or_else(|| ending.result.clone(), Document::from);
        let record = ending.data(result).with("_stamp", Document::of(crate::events::stamp())).finish();
        if let Err(problem) = master.jobs.record_run(&ending.outline.jid, &ending.outline.function, user, &record) {
            ending.warnings.push(format!("this run is not kept in the job cache: {problem}"));
        }
    }
    let event = || ending.event(&ending.brief());
    match stand_in {
        Some(stand_in) => {
            master.events.fire_briefly_elsewhere(&format!("{tag}/ret"), event, || ending.event(&stand_in))
        }
        None => master.events.fire(&format!("{tag}/ret"), event),
    }
    drop(session);
    Ok(ending)
}

/// An orchestration's arguments are shown with its job id among them.
fn outline(runner: &Runner, request: &RunRequest, jid: Jid) -> Outline {
    let with_jid = runner.is_orchestration().then(|| state::with_jid(request.named.get(), &jid));
    let named = with_jid.as_ref().unwrap_or(&request.named).get();
    let shown: Vec<_> = request.positional.get().items().chain(named.is_truthy().then_some(named)).collect();
    let function = format!("runner.{}", request.function);
    Outline { function, jid, user: request.user.clone(), arguments: PackedBuf::of(&shown[..]) }
}

/// Runs a runner that only reads, without events or a record.
pub fn look<'a>(master: &'a Master, arena: &'a Arena, name: &'a str, arguments: &[&str]) -> Result<Document, String> {
    let positional = || arguments.iter().map(|word| arena.str(word)).collect();
    look_with(master, arena, name, || Args { positional: positional(), named: Vec::new() })
}

/// The same, with arguments of any kind.
pub fn look_with<'a>(
    master: &'a Master,
    arena: &'a Arena,
    name: &'a str,
    arguments: impl FnOnce() -> Args<'a>,
) -> Result<Document, String> {
    let runner = named(name).map_err(|error| error.to_string())?;
    let context = Context::new(master, arena, name, master.jobs.new_jid());
    context.await_other_nodes().map_err(|error| error.to_string())?;
    let _session = master.stores.replication.session(reads_jobs(name));
    runner.perform_within_limit(&context, arguments).map_err(|error| error.to_string())
}

/// One in Python may read anything.
fn reads_jobs(name: &str) -> bool {
    name.starts_with("jobs.") || checks_rights_itself(name) || all().all(|runner| runner.name() != name)
}

pub fn tag(jid: &Jid) -> String {
    format!("salt/run/{jid}")
}

impl<'a> Context<'a> {
    fn new(master: &'a Master, arena: &'a Arena, name: &'a str, jid: Jid) -> Self {
        let config = &*master.config;
        let user = &config.user;
        let timeout = config.timeout;
        let warnings = RefCell::default();
        let has_failed = false.into();
        let printed = RefCell::default();
        Context { master, config, arena, name, user, author: &[], jid, timeout, warnings, printed, has_failed }
    }

    /// Returns and minions' data that another node has taken count, though the database may not have them yet.
    fn await_other_nodes(&self) -> Result<(), CallError> {
        let stream = match self.name.split('.').next() {
            Some("jobs") if self.name != "jobs.active" => Stream::History,
            _ if ["saltern.report", "saltern.retry"].contains(&self.name) => Stream::History,
            Some("cache" | "mine" | "match") => Stream::MinionData,
            _ => return Ok(()),
        };
        self.warnings.borrow_mut().extend(self.master.stores.replication.await_senders(stream)?);
        Ok(())
    }

    fn unpack(&self, packed: &[u8]) -> Result<Value<'a>, String> {
        Packed::parse(self.arena.slice(packed))
            .map(|packed| packed.to_value(self.arena))
            .map_err(|error| error.to_string())
    }

    fn ask_all(&self, function: &str) -> Result<Answers, String> {
        let everyone = Expanded::new(target::Kind::Glob, "*", &self.config.nodegroups);
        self.master.jobs.ask(&everyone.map_err(|error| error.to_string())?, function, self.user, &self.plan())
    }

    /// How long to wait for minions.
    fn plan(&self) -> Plan {
        Plan { timeout: self.timeout, ..Plan::new(self.config) }
    }

    fn print(&self, text: &str) {
        self.printed.borrow_mut().push_str(text);
    }

    fn warn(&self, message: String) {
        self.warnings.borrow_mut().push(message);
    }
}

pub(super) fn seconds(argument: Value<'_>) -> Result<Duration, String> {
    duration(argument).ok_or_else(|| format!("'{}' is not a number of seconds", shorten(&argument.to_string())))
}
