//! Finding work in the job cache and among the records, with the jobs that belong to each.

use std::collections::BTreeMap;

use super::text;
use crate::jobs::marks::Marks;
use crate::master::Master;
use crate::model::{Fields, Jid};
use crate::store::batch_runs::BatchState;
use crate::store::job_history::{JobHistory, PastJob};
use crate::store::work::{Kind, Work};

/// A job in the job cache.
pub struct Sent {
    pub jid: Jid,
    pub job: PastJob,
    pub load: Vec<u8>,
}

/// All that is known under one id.
pub struct Found {
    pub id: Jid,
    pub kind: Kind,
    pub work: Option<Work>,
    /// The job of that id. For a batch run it is the ping.
    pub own: Option<Sent>,
    /// The jobs of a batch run or an orchestration, oldest first.
    pub parts: Vec<Sent>,
    /// For a batch run of Salt 3008, whose batches share one id.
    pub batch_state: Option<BatchState>,
}

/// The work that jobs say they belong to. Anybody can mark a job, so a mark alone must not keep it off the list.
struct Parents<'p> {
    master: &'p Master,
    /// The kind, the user and the function of its check.
    known: BTreeMap<String, Option<(Kind, String, Option<String>)>>,
}

impl Parents<'_> {
    fn has_batch(&mut self, id: &str, sent: &Sent) -> bool {
        self.of(id, sent).is_some_and(|(kind, _)| kind == Kind::Batch)
    }

    fn has_part(&mut self, id: &str, sent: &Sent) -> bool {
        let function = sent.fields().str("fun").unwrap_or_default();
        let is_errand = ["test.ping", "saltutil.running", "saltutil.kill_job"].contains(&function);
        is_errand
            || function.starts_with("match.")
            || self.of(id, sent).is_some_and(|(kind, check)| kind == Kind::Orchestration || check == Some(function))
    }

    /// `None` unless it has the same user as `sent`.
    fn of(&mut self, id: &str, sent: &Sent) -> Option<(Kind, Option<&str>)> {
        let known = self.known.entry(id.into()).or_insert_with(|| {
            let found = one(self.master, &Jid::new(id).ok()?).ok()??;
            let check = found.work.as_ref().and_then(|work| work.rollout.check.first().cloned());
            Some((found.kind, found.user().into(), check))
        });
        let (kind, user, check) = known.as_ref()?;
        (sent.fields().str("user") == Some(user)).then_some((*kind, check.as_deref()))
    }
}

impl Sent {
    fn read(jid: Jid, job: PastJob) -> Option<Sent> {
        // One damaged job must not hide the rest.
        let load = job.load_without_return().inspect_err(|error| tracing::warn!("{error}")).ok()??;
        Some(Sent { jid, job, load })
    }

    pub fn fields(&self) -> Fields<'_> {
        Fields::parse(&self.load).unwrap_or_default()
    }

    /// A runner, or a question after another job.
    fn is_aside(&self) -> bool {
        let function = self.fields().str("fun").unwrap_or_default();
        function == "saltutil.find_job" || function.starts_with("runner.") || function.starts_with("wheel.")
    }
}

impl Found {
    fn new(master: &Master, id: &Jid, work: Option<Work>, own: Option<Sent>) -> Option<Found> {
        let batch_state = master.jobs.batch_runs.state(id).ok().flatten();
        let is_roll_call = |own: &Sent| Marks::of(&own.fields()).batch.is_some_and(|(id, _)| id.is_empty());
        let kind = match (&work, &own) {
            (Some(work), _) => work.kind,
            (None, Some(own)) if is_roll_call(own) || batch_state.is_some() => Kind::Batch,
            (None, Some(_)) => Kind::Job,
            (None, None) => return None,
        };
        Some(Found { id: id.clone(), kind, work, own, parts: Vec::new(), batch_state })
    }

    /// The request that says what is run and by whom. A batch run has none but its ping until its first batch.
    pub fn load(&self) -> Fields<'_> {
        let of_batch = self.parts.first().filter(|_| self.kind == Kind::Batch).map(|part| &part.load);
        let of_work = self.work.as_ref().map(|work| &work.load).filter(|load| !load.is_empty());
        let load = of_batch.or(of_work).or(self.own.as_ref().map(|own| &own.load));
        load.and_then(|load| Fields::parse(load).ok()).unwrap_or_default()
    }

    /// The request that has its whole target.
    pub fn aim(&self) -> Fields<'_> {
        self.own.as_ref().filter(|_| self.kind == Kind::Batch).map_or_else(|| self.load(), Sent::fields)
    }

    pub fn user(&self) -> &str {
        self.load().str("user").unwrap_or_default()
    }

    /// Anybody can mark a job, so only its user's own count.
    fn adopt(&mut self, mut parts: Vec<Sent>) {
        let user = self.user().to_owned();
        parts.retain(|part| part.fields().str("user") == Some(&user));
        parts.sort_by(|one, other| one.jid.cmp(&other.jid));
        self.parts = parts;
    }
}

pub fn one(master: &Master, id: &Jid) -> Result<Option<Found>, String> {
    let cache = JobHistory::new(&master.config.cachedir, master.config.hash_type);
    let own = Sent::read(id.clone(), cache.job(id).map_err(text)?).filter(|own| !own.is_aside());
    Ok(Found::new(master, id, master.stores.work.read(id).map_err(text)?, own))
}

/// Reads all later jobs, if it is of a kind that has parts.
pub fn with_parts(master: &Master, mut found: Found) -> Result<Found, String> {
    if !matches!(found.kind, Kind::Batch | Kind::Orchestration) || found.batch_state.is_some() {
        return Ok(found);
    }
    let mut parts = Vec::new();
    let is_part =
        |sent: &Sent| !sent.is_aside() && Marks::of(&sent.fields()).parents().any(|id| id == found.id.as_str());
    let keep = |jid: Jid, job| {
        parts.extend((jid > found.id).then(|| Sent::read(jid, job)).flatten().filter(is_part));
        Ok::<_, String>(())
    };
    JobHistory::new(&master.config.cachedir, master.config.hash_type).visit(keep).map_err(text)??;
    found.adopt(parts);
    Ok(found)
}

/// The latest `count` that are wanted, and all unfinished records that are. The latest come first.
pub fn latest(master: &Master, count: usize, is_wanted: impl Fn(&Found) -> bool) -> Result<Vec<Found>, String> {
    let mut all = BTreeMap::new();
    let ids = master.stores.work.ids().map_err(text)?;
    for id in ids.iter().rev() {
        let found = one(master, id).inspect_err(|problem| tracing::warn!("{problem}")).ok().flatten();
        all.extend(
            found.filter(|it| is_wanted(it) && (all.len() < count || is_unfinished(it))).map(|it| (id.clone(), it)),
        );
    }
    let mut parts = BTreeMap::<String, Vec<Sent>>::new();
    let mut parents = Parents { master, known: BTreeMap::new() };
    let mut jobs_found = 0;
    let jobs = if count > 0 {
        JobHistory::new(&master.config.cachedir, master.config.hash_type).all().map_err(text)?
    } else {
        Vec::new()
    };
    for (jid, job) in jobs.into_iter().rev() {
        // A batch run's ping is older than its batches.
        if jobs_found >= count && parts.keys().next().is_none_or(|oldest| jid.as_str() < oldest.as_str()) {
            break;
        }
        let Some(sent) = Sent::read(jid.clone(), job).filter(|sent| !sent.is_aside()) else { continue };
        let marks = Marks::of(&sent.fields());
        match marks.batch.filter(|(id, _)| parents.has_batch(id, &sent)) {
            // The jobs that minions start themselves are far too many.
            _ if sent.fields().str("cmd") == Some("_return") => {}
            _ if marks.within.iter().any(|id| parents.has_part(id, &sent)) => {}
            Some((id, _)) if jobs_found < count || parts.contains_key(&id) => parts.entry(id).or_default().push(sent),
            _ if ids.binary_search(&jid).is_ok() => {}
            None if jobs_found < count || parts.contains_key(jid.as_str()) => {
                let found = Found::new(master, &jid, None, Some(sent)).filter(&is_wanted);
                jobs_found += usize::from(found.is_some());
                all.extend(found.map(|found| (jid, found)));
            }
            _ => {}
        }
    }
    let mut latest = Vec::new();
    for (id, mut found) in all.into_iter().rev() {
        let own = parts.remove(id.as_str());
        if latest.len() < count || own.is_some() || is_unfinished(&found) {
            found.adopt(own.unwrap_or_default());
            latest.push(found);
        }
    }
    Ok(latest)
}

fn is_unfinished(found: &Found) -> bool {
    found.work.as_ref().is_some_and(|work| work.ended.is_none())
}
