//! All but keys, between records and the files in `cachedir`.

use std::sync::Arc;

use crate::config::Config;
use crate::model::budget;
use crate::model::pack::{Bin, Map, Verbatim};
use crate::model::{Fields, Jid, MinionId, Packed};
use crate::store::disk::Survives;
use crate::store::job_history::{JobHistory, PastJob};
use crate::store::jobs::JobCache;
use crate::store::minion_data::{LastRequest, MinionData, Part};
use crate::store::pillar_errors::PillarErrors;
use crate::store::replication::{Kind, Record, shared_job};
use crate::store::rulings::RulingStore;
use crate::store::tokens::TokenFiles;
use crate::store::work::WorkStore;
use crate::store::{Error, Stores};

/// Turns files into records, and records into files.
#[derive(Clone)]
pub struct FileCopy {
    config: Arc<Config>,
    data: Arc<MinionData>,
    jobs: Arc<JobCache>,
    errors: PillarErrors,
    pub tokens: TokenFiles,
    pub rulings: RulingStore,
    pub work: WorkStore,
}

impl FileCopy {
    pub const OF_MINION: [Kind; 3] = [Kind::Data, Kind::Mine, Kind::PillarErrors];

    pub fn new(config: Arc<Config>, stores: &Stores) -> Self {
        let local = stores.unreplicated();
        FileCopy {
            config,
            data: local.minion_data,
            jobs: local.jobs,
            errors: local.pillar_errors,
            tokens: local.tokens,
            rulings: local.rulings,
            work: local.work,
        }
    }

    /// What [`FileCopy::read`] takes to read the record again, if it can.
    pub fn name_of(record: &Record) -> Option<(Kind, String)> {
        let key = record.key.as_deref()?;
        match record.kind {
            Kind::Token | Kind::Data | Kind::Mine | Kind::PillarErrors | Kind::Job => Some((record.kind, key.into())),
            Kind::Return => Some((Kind::Return, format!("{key}/{}", record.part))),
            _ => None,
        }
    }

    /// Whether the job cache has a job or a return of this name.
    pub fn has(&self, record: &Record) -> bool {
        let jid = Jid::new(record.key.as_deref().unwrap_or_default());
        let Some(job) = jid.ok().and_then(|jid| self.jobs.job(&jid).ok()) else { return false };
        match (record.kind, MinionId::new(&record.part)) {
            (Kind::Job, _) => job.is_recorded(),
            (Kind::Return, Ok(id)) => job.directory().join(id.as_str()).join("return.p").exists(),
            _ => false,
        }
    }

    /// The record as the files have it now.
    pub fn read(&self, kind: Kind, key: &str) -> Result<Record, Error> {
        let body = match (kind, MinionId::new(key)) {
            (Kind::Job | Kind::Return, _) => return self.read_from_job_cache(key),
            (Kind::Token, _) => self.tokens.read(key)?,
            (Kind::Ruling, _) => self.rulings.read(key)?,
            (Kind::Work, _) => Jid::new(key).ok().map(|id| self.work.read_packed(&id)).transpose()?.flatten(),
            (Kind::Mine, Ok(id)) => self.data.read(&id, Part::Mine)?,
            (Kind::PillarErrors, Ok(id)) => self.errors.read_packed(&id)?,
            (Kind::Data, Ok(id)) => {
                let grains = self.data.read(&id, Part::Grains)?;
                let pillar = self.data.read(&id, Part::Pillar)?;
                let LastRequest { saltenv, pillarenv, extra, sub_proxies, held, is_held_in_doubt, is_of_daemon } =
                    self.data.read_last_request(&id)?;
                let body = Map::new()
                    .with("grains", grains.as_deref().map(Verbatim))
                    .with("pillar", pillar.as_deref().map(Verbatim));
                let body =
                    body.with("saltenv", saltenv).with("pillarenv", pillarenv).with("extra", extra.as_deref().map(Bin));
                let body = body.with("sub_proxies", &sub_proxies[..]).with("held", held);
                let body = body.with("is_held_in_doubt", is_held_in_doubt).with("is_of_daemon", is_of_daemon);
                (grains.is_some() || pillar.is_some()).then(|| body.finish())
            }
            _ => None,
        };
        Ok(Record::named(kind, key, body))
    }

    /// `name` is a job's id, with a slash and a minion's id for a return.
    fn read_from_job_cache(&self, name: &str) -> Result<Record, Error> {
        let gone = || Error::unusable(&self.config.cachedir, format!("its job cache no longer has {name}"));
        let (jid, id) = name.split_once('/').unwrap_or((name, ""));
        let jid = Jid::new(jid).map_err(|_| gone())?;
        let job = JobHistory::new(&self.config.cachedir, self.config.hash_type).job(&jid)?;
        let load = shared_job::without_credentials(&job.load()?.ok_or_else(gone)?, &[]).finish();
        if id.is_empty() {
            let keeps_returns = self.jobs.job(&jid)?.keeps_returns();
            return job_record(&jid, &job, &load, keeps_returns);
        }
        let outcome = job.return_of(MinionId::new(id).map_err(|_| gone())?.as_str())?.ok_or_else(gone)?;
        return_record(&jid, &job, &load, id, &outcome)
    }

    /// A panic is an error like any other, or the record would come again for ever.
    pub fn write(&self, record: &Record) -> Result<(), Error> {
        budget::catch(|| self.write_files(record)).map_err(|fault| Error::unusable(&self.config.cachedir, fault))?
    }

    /// Names are checked, since they become paths.
    fn write_files(&self, record: &Record) -> Result<(), Error> {
        let key = record.key.as_deref().unwrap_or_default();
        let body = record.body.as_deref();
        let malformed =
            || Error::unusable(&self.config.cachedir, format!("the store's {} is malformed", record.kind.name()));
        let fields = || Fields::parse(body.unwrap_or_default()).map_err(|_| malformed());
        let id = |id| MinionId::new(id).map_err(|_| malformed());
        let jid = || Jid::new(key).map_err(|_| malformed());
        match (record.kind, body) {
            (Kind::Token, Some(body)) => self.tokens.write(id(key)?.as_str(), body),
            (Kind::Token, None) => self.tokens.remove(id(key)?.as_str()),
            (Kind::Ruling, _) => self.rulings.put(id(key)?.as_str(), record.body.clone()),
            (Kind::Work, _) => self.work.write_packed(&jid()?, body, Survives::Kill),
            (Kind::Mine, Some(body)) => self.data.write_mine(&id(key)?, body),
            (Kind::Mine, None) => self.data.remove_mine(&id(key)?),
            (Kind::PillarErrors, Some(body)) => self.errors.write_packed(&id(key)?, body),
            (Kind::PillarErrors, None) => self.errors.remove(&id(key)?),
            (Kind::Data, Some(_)) => self.write_data(&id(key)?, &fields()?),
            (Kind::Data, None) => self.write_data(&id(key)?, &Fields::default()),
            (Kind::Job, Some(_)) => shared_job::write(&self.jobs.job(&jid()?)?, &fields()?),
            (Kind::Unsent, Some(body)) => {
                let cause = Packed::parse(body).ok().and_then(Packed::str).ok_or_else(malformed)?;
                shared_job::note_unsent(&self.jobs.job(&jid()?)?, &record.part, cause)
            }
            (Kind::Return, Some(_)) => self.jobs.job(&jid()?)?.add_return_in(&id(&record.part)?, &fields()?),
            _ => Ok(()),
        }
    }

    fn write_data(&self, id: &MinionId, data: &Fields<'_>) -> Result<(), Error> {
        let parts = [(Part::Grains, data.get("grains")), (Part::Pillar, data.get("pillar"))];
        if parts.iter().any(|(_, value)| value.is_some()) {
            let [grains, pillar] = parts.map(|(_, value)| value.unwrap_or(Packed::EMPTY_MAP).raw());
            self.data.write(id, grains, pillar, None)?;
        }
        parts.iter().filter(|(_, value)| value.is_none()).try_for_each(|(part, _)| self.data.clear(id, *part, None))?;
        let text = |name| data.str(name).map(str::to_owned);
        let extra = data.bytes("extra").map(<[u8]>::to_vec);
        let sub_proxies = data.get("sub_proxies").into_iter().flat_map(Packed::items).filter_map(Packed::str);
        let sub_proxies = sub_proxies.map(String::from).collect();
        self.data.write_last_request(
            id,
            &LastRequest {
                saltenv: text("saltenv"),
                pillarenv: text("pillarenv"),
                extra,
                sub_proxies,
                held: text("held"),
                is_held_in_doubt: data.flag("is_held_in_doubt"),
                is_of_daemon: data.flag("is_of_daemon"),
            },
        )
    }

    pub fn past_jobs(&self) -> Result<Vec<(Jid, PastJob)>, Error> {
        JobHistory::new(&self.config.cachedir, self.config.hash_type).all()
    }

    /// The job's own record, and then those of its returns, each read when it is asked for.
    pub fn records_of(jid: Jid, job: PastJob) -> Result<impl Iterator<Item = Result<Record, Error>>, Error> {
        let load = shared_job::without_credentials(&job.load()?.unwrap_or_default(), &[]).finish();
        let own = job_record(&jid, &job, &load, true)?;
        let returners = job.returners()?.into_iter();
        let returns =
            returners.map(move |id| return_record(&jid, &job, &load, &id, &job.return_of(&id)?.unwrap_or_default()));
        Ok([Ok(own)].into_iter().chain(returns))
    }
}

/// It does not replace one that the database has.
fn job_record(jid: &Jid, job: &PastJob, load: &[u8], keeps_returns: bool) -> Result<Record, Error> {
    let minions = Vec::from_iter(job.targeted()?);
    Ok(Record::job(jid.as_str(), load, Some(&minions[..]).filter(|ids| !ids.is_empty()), keeps_returns, true))
}

/// The job cache keeps only the `outcome` of a return, so the rest comes from the job's `load`.
fn return_record(jid: &Jid, job: &PastJob, load: &[u8], id: &str, outcome: &[u8]) -> Result<Record, Error> {
    let outputter = job.outputter_of(id)?;
    let load = Packed::parse(load).unwrap_or(Packed::EMPTY_MAP);
    let whole = Map::copy_of(&Fields::parse(outcome).unwrap_or_default(), &["id", "jid", "fun", "fun_args", "out"]);
    let whole =
        whole.with("id", id).with("jid", jid).with("fun", load.get("fun")).with_some("fun_args", load.get("arg"));
    Ok(Record::job_return(jid.as_str(), id, whole.with_some("out", outputter.as_deref().map(Verbatim)).finish()))
}
