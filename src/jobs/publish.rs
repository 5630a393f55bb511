//! Publishing a job. The caller has already proved its right to.
//!
//! In Salt 3007: `salt.master.ClearFuncs.publish`.

use std::sync::Arc;
use std::time::Instant;

use tracing::warn;

use super::delivery::Delivery;
use super::forecast::Forecast;
use super::marks::Marks;
use super::{Jobs, commits};
use crate::config::Config;
use crate::events::audit;
use crate::keys;
use crate::model::budget::Abort;
use crate::model::pack::{Map, Pack, Verbatim};
use crate::model::target::{self, Expanded, Kind};
use crate::model::{Fields, Jid, MinionId, NameError, Packed};
use crate::store;
use crate::store::replication::{Record, Stored};
use crate::store::work::{Kind as WorkKind, Status};
use crate::util::metrics::JOBS;
use crate::wire::crypto::{self, Hash};
use crate::wire::reply;

/// The options of a request that travel on to the minions.
const PASSED_ON: [&str; 6] = ["id", "ret_config", "ret_kwargs", "metadata", "module_executors", "executor_opts"];

/// Why a job was not published.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the job's '{0}' is missing or malformed")]
    Field(&'static str),
    #[error(transparent)]
    Name(#[from] NameError),
    #[error(transparent)]
    Target(#[from] target::Error),
    #[error("the target cannot be matched: {0}")]
    Costly(Abort),
    /// The other nodes have sent it, so it must not simply be tried again.
    #[error("job {jid} was published, but some minions may not get it: {causes}")]
    Unsent { jid: Jid, causes: String },
    #[error("{0} has been cancelled")]
    Cancelled(Jid),
    #[error(transparent)]
    Keys(#[from] keys::Error),
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error(transparent)]
    Crypto(#[from] crypto::Error),
}

/// A `publish` request, checked for form.
pub struct PublishRequest<'a> {
    pub(super) target: Expanded,
    function: Function<'a>,
    arguments: Packed<'a>,
    user: &'a str,
    jid: Option<Jid>,
    options: Fields<'a>,
    /// The request as it was sent; `None` for a job of the master's own.
    load: Option<&'a Fields<'a>>,
}

/// A job's `fun`.
#[derive(Clone, Copy)]
enum Function<'a> {
    One(&'a str),
    /// The list of a compound command.
    Several(Packed<'a>),
}

/// A job that has been sent, with the minions that should answer.
pub struct Published {
    pub jid: Jid,
    pub minions: Vec<MinionId>,
    pub missing: Vec<String>,
    /// Its target is a list, so no syndic can add to `minions` and `missing`.
    pub is_listed: bool,
    /// Says that the job could not be stored, or that a node is down or behind.
    pub warning: Option<String>,
}

/// An encrypted job on its way to the subscribers.
pub struct Publication {
    /// Sealed and packed.
    pub message: Vec<u8>,
    /// With `zmq_filtering`, the sorted SHA-1 digests of the ids that it is for. `None` is for all.
    pub audience: Option<Vec<[u8; 20]>>,
    /// When it went into the store of several nodes.
    pub shared: Option<Instant>,
}

impl<'a> PublishRequest<'a> {
    /// A job of the master's own, without arguments or options.
    pub fn new(target: Expanded, function: &'a str, user: &'a str) -> Self {
        PublishRequest {
            target,
            function: Function::One(function),
            arguments: Packed::EMPTY_ARRAY,
            user,
            jid: None,
            options: Fields::default(),
            load: None,
        }
    }

    /// From the fields that Salt's `LocalClient` sends.
    pub fn read(load: &'a Fields<'a>, config: &Config) -> Result<Self, Error> {
        let field = |name, is_sound: fn(&Packed<'a>) -> bool| load.get(name).filter(is_sound).ok_or(Error::Field(name));
        let jid = load.get("jid").filter(|jid| jid.is_truthy()).map(|jid| jid.str().ok_or(Error::Field("jid")));
        let options = load.get("kwargs").unwrap_or(Packed::EMPTY_MAP);
        let target_type = load.str("tgt_type").unwrap_or("glob");
        Ok(PublishRequest {
            target: Expanded::read(target_type, field("tgt", |_| true)?, &config.nodegroups)?,
            function: load.get("fun").and_then(Function::read).ok_or(Error::Field("fun"))?,
            arguments: field("arg", |arguments| arguments.is_array())?,
            user: load.str("user").ok_or(Error::Field("user"))?,
            jid: jid.transpose()?.map(Jid::new).transpose()?,
            options: Fields::parse(options.raw()).map_err(|_| Error::Field("kwargs"))?,
            load: Some(load),
        })
    }

    pub(super) fn delimiter(&self) -> &'a str {
        self.options.str("delimiter").filter(|delimiter| !delimiter.is_empty()).unwrap_or(":")
    }

    /// A peer's job is published under the master's user, with the minion's id as an option.
    fn author(&self) -> String {
        self.options.str("id").map_or_else(|| self.user.into(), |id| format!("{} for minion {id}", self.user))
    }

    /// What the job and its announcement have in common.
    fn outline(&self, jid: &Jid) -> Map {
        let target = Map::new().with("jid", jid).with("tgt_type", self.target.type_name()).with("tgt", &self.target);
        target.with("user", self.user).with("fun", self.function).with("arg", self.arguments)
    }

    /// What the job cache keeps, but for the commits.
    fn record(&self, jid: &Jid) -> Map {
        let request = match self.load {
            Some(load) => Map::copy_of(load, &[commits::FIELD, "key", "jid", "tgt", "tgt_type"]),
            None => Map::new().with("fun", self.function).with("arg", self.arguments).with("user", self.user),
        };
        request.with("jid", jid).with("tgt", &self.target).with("tgt_type", self.target.type_name())
    }

    fn for_minions(&self, jid: &Jid, config: &Config) -> Map {
        let sent = |name| self.load?.get(name);
        let job = self.outline(jid).with_some("to", sent("to"));
        let job = job.with_some("delimiter", Some(self.delimiter()).filter(|delimiter| *delimiter != ":"));
        let job = match sent("ret") {
            Some(returners) => job.with("ret", returners),
            None => job.with("ret", ""),
        };
        let job = job.with_some("start_event", self.options.flag("start_event").then_some(true));
        let job = job.with_some("master_id", self.options.str("master_id").or(config.master_id.as_deref()));
        let rights = config.syndics.as_ref().map(|_| self.options.get("auth_list").unwrap_or(Packed::EMPTY_ARRAY));
        let job = job.with_some("auth_list", rights);
        PASSED_ON.iter().fold(job, |job, name| job.with_some(name, self.options.get(name)))
    }
}

impl Jobs {
    /// `None` if the target matches no minion, and none can be below a syndic. The job is in the cache before any minion hears of it.
    pub fn publish(&self, order: &PublishRequest<'_>) -> Result<Option<Published>, Error> {
        self.replication.sync_keys().map_err(keys::Error::Cluster)?;
        self.refuse_if_cancelled(order)?;
        self.fleet.rotate_if_due()?;
        let is_by_id = order.target.kind().is_by_id();
        if !is_by_id {
            self.replication.sync_minion_data();
        }
        let Forecast { minions, missing } = self.forecast(order)?;
        let is_listed = order.target.kind() == Kind::List;
        let may_reach_below = self.config.syndics.is_some() && !(is_listed && missing.is_empty());
        if minions.is_empty() && !may_reach_below {
            return Ok(None);
        }
        let jid = order.jid.clone().unwrap_or_else(|| self.new_jid());
        let served = commits::record(&self.commits(Some(order.arguments)));
        let record = order.record(&jid).with(commits::FIELD, served).finish();
        let keeps_returns = !order.options.flag("nocache");
        let stored = self.cache.job(&jid)?.record(&record, Some(&minions), keeps_returns);
        // The job cache is what tells, after a crash, who may have been sent it.
        let stored = if order.load.is_some_and(|load| Marks::of(load).is_sent_in_parts) { Ok(stored?) } else { stored };
        let warning = stored.err().map(|error| {
            warn!("Job {jid} is not stored: {error}");
            self.activity.count(|faults| &mut faults.jobs_not_stored);
            format!("the job was sent, but its history is not being kept: {error}")
        });
        self.copy_job(Verbatim(&record), &minions);
        self.await_returner();
        self.events.fire(jid.as_str(), || Map::new().with("minions", &minions[..]));
        let announcement = || order.outline(&jid).with("minions", &minions[..]).with("missing", &missing[..]);
        self.events.fire(&format!("salt/job/{jid}/new"), announcement);
        // For other targets the forecast may be wrong.
        let only_to = (self.config.zmq_filtering && is_by_id).then_some(&minions[..]);
        let job = order.for_minions(&jid, &self.config);
        let delivery = match self.replication.client() {
            Some(client) => {
                let record = Record::job(jid.as_str(), &record, Some(&minions[..]), keeps_returns, false);
                // A failed enquiry would end the wait for another job, which is still running.
                let is_enquiry = matches!(order.function, Function::One("saltutil.find_job"));
                self.send_through(client, &jid, record, job, only_to, !is_enquiry)?
            }
            None => self.send(job, only_to, None).map(|()| Delivery::default())?,
        };
        JOBS.count(if warning.is_none() { "ok" } else { "not_stored" });
        audit::published(
            &order.author(),
            &order.function.in_words(),
            order.target.expression(),
            order.target.type_name(),
            minions.len(),
            &jid,
        );
        if !delivery.failures.is_empty() {
            return Err(Error::Unsent { jid, causes: delivery.failures.join("; ") });
        }
        let doubt = || self.replication.doubt_of_minion_data().filter(|_| !is_by_id);
        let warning = warning.or(delivery.warning).or_else(doubt);
        Ok(Some(Published { jid, minions, missing, is_listed, warning }))
    }

    /// Whoever sends a batch run or an orchestration's jobs learns of a cancellation in this way.
    fn refuse_if_cancelled(&self, order: &PublishRequest<'_>) -> Result<(), Error> {
        if matches!(order.function, Function::One("saltutil.find_job" | "saltutil.kill_job")) {
            return Ok(());
        }
        let marks = order.load.map(Marks::of).unwrap_or_default();
        for id in marks.parents().flat_map(|id| Jid::new(id)) {
            let work = self.work.read(&id).ok().flatten();
            if work.is_some_and(|work| {
                work.status == Status::Cancelled && matches!(work.kind, WorkKind::Batch | WorkKind::Orchestration)
            }) {
                return Err(Error::Cancelled(id));
            }
        }
        Ok(())
    }

    pub(super) fn send(&self, job: Map, only_to: Option<&[MinionId]>, stored: Option<&Stored>) -> Result<(), Error> {
        let digest = |id: &MinionId| openssl::sha::sha1(id.as_str().as_bytes());
        let mut audience = only_to.map(|ids| ids.iter().map(digest).collect::<Vec<_>>());
        if let Some(digests) = audience.as_mut() {
            digests.sort_unstable();
        }
        let hash = Hash::for_signing(self.config.publish_signing_algorithm).filter(|_| self.config.sign_pub_messages);
        let _in_order = self.in_order.lock();
        let (key, own_serial) = self.fleet.next_publication();
        let (serial, shared) = stored.map_or((own_serial, None), |stored| (stored.seq as u64, Some(stored.written)));
        let message =
            reply::publication(&key, hash.map(|hash| (self.fleet.master(), hash)), job.with("serial", serial))?;
        let bytes = message.len() + audience.as_deref().map_or(0, size_of_val);
        self.publications.send(&Arc::new(Publication { message, audience, shared }), bytes);
        Ok(())
    }
}

impl<'a> Function<'a> {
    fn read(value: Packed<'a>) -> Option<Self> {
        if value.is_array() { Some(Function::Several(value)) } else { value.str().map(Function::One) }
    }

    /// The name, or the first few of several.
    fn in_words(self) -> String {
        const ENOUGH: usize = 100;
        match self {
            Function::One(name) => name.into(),
            Function::Several(list) => list.items().take(ENOUGH).filter_map(Packed::str).collect::<Vec<_>>().join(","),
        }
    }
}

impl Pack for Function<'_> {
    fn pack(&self, out: &mut Vec<u8>) {
        match self {
            Function::One(name) => name.pack(out),
            Function::Several(list) => list.pack(out),
        }
    }
}
