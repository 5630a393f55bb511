//! All but keys, between records and the files in `cachedir`.

use std::sync::Arc;

use crate::config::Config;
use crate::model::pack::{Bin, Map, Verbatim};
use crate::model::{CREDENTIALS, Fields, Jid, MinionId, Packed};
use crate::store::job_history::{JobHistory, PastJob};
use crate::store::jobs::JobCache;
use crate::store::minion_data::{LastRequest, MinionData, Part};
use crate::store::pillar_errors::PillarErrors;
use crate::store::replication::{Kind, Record};
use crate::store::tokens::TokenFiles;
use crate::store::{Error, Stores};

/// Turns files into records, and records into files.
pub struct FileCopy {
    config: Arc<Config>,
    data: Arc<MinionData>,
    jobs: Arc<JobCache>,
    errors: PillarErrors,
    pub tokens: TokenFiles,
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
        }
    }

    /// The record as the files have it now.
    pub fn read(&self, kind: Kind, key: &str) -> Result<Record, Error> {
        let body = match (kind, MinionId::new(key)) {
            (Kind::Token, _) => self.tokens.read(key)?,
            (Kind::Mine, Ok(id)) => self.data.read(&id, Part::Mine)?,
            (Kind::PillarErrors, Ok(id)) => self.errors.read_packed(&id)?,
            (Kind::Data, Ok(id)) => {
                let grains = self.data.read(&id, Part::Grains)?;
                let pillar = self.data.read(&id, Part::Pillar)?;
                let LastRequest { saltenv, pillarenv, extra, sub_proxies } = self.data.read_last_request(&id)?;
                let body = Map::new()
                    .with("grains", grains.as_deref().map(Verbatim))
                    .with("pillar", pillar.as_deref().map(Verbatim));
                let body =
                    body.with("saltenv", saltenv).with("pillarenv", pillarenv).with("extra", extra.as_deref().map(Bin));
                let body = body.with("sub_proxies", &sub_proxies[..]);
                (grains.is_some() || pillar.is_some()).then(|| body.finish())
            }
            _ => None,
        };
        Ok(Record::named(kind, key, body))
    }

    /// Names are checked, since they become paths.
    pub fn write(&self, record: &Record) -> Result<(), Error> {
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
            (Kind::Mine, Some(body)) => self.data.write_mine(&id(key)?, body),
            (Kind::Mine, None) => self.data.remove_mine(&id(key)?),
            (Kind::PillarErrors, Some(body)) => self.errors.write_packed(&id(key)?, body),
            (Kind::PillarErrors, None) => self.errors.remove(&id(key)?),
            (Kind::Data, Some(_)) => self.write_data(&id(key)?, &fields()?),
            (Kind::Data, None) => self.write_data(&id(key)?, &Fields::default()),
            (Kind::Job, Some(_)) => {
                let job = fields()?;
                let minions = job
                    .get("minions")
                    .map(|ids| Vec::from_iter(ids.items().filter_map(|id| MinionId::new(id.str()?).ok())));
                let load = job.get("load").ok_or_else(malformed)?;
                self.jobs.job(&jid()?)?.record(load.raw(), minions.as_deref(), job.flag("keeps_returns"))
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
            &LastRequest { saltenv: text("saltenv"), pillarenv: text("pillarenv"), extra, sub_proxies },
        )
    }

    pub fn past_jobs(&self) -> Result<Vec<(Jid, PastJob)>, Error> {
        JobHistory::new(&self.config.cachedir, self.config.hash_type).all()
    }

    /// The job's own record, and then those of its returns, each read when it is asked for.
    pub fn records_of(jid: Jid, job: PastJob) -> Result<impl Iterator<Item = Result<Record, Error>>, Error> {
        let load = without_credentials(&job.load()?.unwrap_or_default());
        let own = Record::job(jid.as_str(), &load, job.targeted()?.as_deref().map(Verbatim), true, true);
        let returns = job.returners()?.into_iter().map(move |id| {
            let outcome = job.return_of(&id)?.unwrap_or_default();
            let outputter = job.outputter_of(&id)?;
            let load = Packed::parse(&load).unwrap_or(Packed::EMPTY_MAP);
            let whole =
                Map::copy_of(&Fields::parse(&outcome).unwrap_or_default(), &["id", "jid", "fun", "fun_args", "out"]);
            let whole = whole
                .with("id", &id)
                .with("jid", &jid)
                .with("fun", load.get("fun"))
                .with_some("fun_args", load.get("arg"));
            Ok(Record::job_return(
                jid.as_str(),
                &id,
                whole.with_some("out", outputter.as_deref().map(Verbatim)).finish(),
            ))
        });
        Ok([Ok(own)].into_iter().chain(returns))
    }
}

/// Salt stores passwords, tokens and its root key with a job.
fn without_credentials(load: &[u8]) -> Vec<u8> {
    let load = Packed::parse(load).unwrap_or(Packed::EMPTY_MAP);
    let kept = load.entries().filter_map(|(name, value)| Some((name.str()?, value)));
    let kept = kept.filter(|(name, _)| !CREDENTIALS.contains(name) && *name != "tok");
    let add = |job: Map, (name, value): (&str, Packed<'_>)| match Fields::parse(value.raw()) {
        Ok(options) if name == "kwargs" => job.with(name, Map::copy_of(&options, &CREDENTIALS)),
        _ => job.with(name, value),
    };
    kept.fold(Map::new(), add).finish()
}
