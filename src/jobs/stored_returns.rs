//! The job cache as a second source of returns, for whoever waits for a job on the event bus.
//!
//! A return is stored before its event is fired. So the cache has what a listener has missed, what it has not got to
//! yet, and the whole of what `max_event_size` has trimmed.

use std::path::PathBuf;

use tokio::task::spawn_blocking;

use super::gather::{Gathering, return_tag};
use crate::config::Config;
use crate::model::pack::{Map, Verbatim};
use crate::model::text::sanitize;
use crate::model::{Fields, Jid};
use crate::store;
use crate::store::job_history::{JobHistory, PastJob};
use crate::wire::event::{Event, TRIMMED};

/// Reads the job cache, on threads that may block. To a user who may not read it, it seems empty.
pub struct StoredReturns {
    cachedir: PathBuf,
    hash_type: &'static str,
    is_on: bool,
}

impl StoredReturns {
    pub fn new(config: &Config) -> Self {
        StoredReturns { cachedir: config.cachedir.clone(), hash_type: config.hash_type, is_on: config.job_cache }
    }

    /// For a listener that has missed events and listens again. False if the cache cannot make up for that.
    pub async fn make_up_for_gap(&self, running: &mut [Gathering]) -> bool {
        for job in running {
            if !self.is_on || self.read(job.jid(), |job| Ok(job.keeps_returns())).await != Ok(true) {
                return false;
            }
            self.look_for(job).await;
        }
        true
    }

    /// Tells `job` of the stored returns that it has not had. Says whether there are any.
    pub async fn look_for(&self, job: &mut Gathering) -> bool {
        if job.has_syndics() {
            let targeted = self.read(job.jid(), PastJob::targeted).await.unwrap_or_default();
            job.expect(targeted.iter().map(String::as_str));
        }
        for jid in job.jobs_to_look_up() {
            let ids = self.read(&jid, PastJob::returners).await.unwrap_or_default();
            job.note_stored(&jid, ids);
        }
        job.has_stored()
    }

    /// One of those, as the event that announced it.
    pub async fn next(&self, running: &mut [Gathering]) -> Option<Event> {
        while let Some((jid, id)) = running.iter_mut().find_map(Gathering::next_stored) {
            let known = Map::new().with("id", &id).with("jid", &jid);
            match self.event(&jid, &id, known).await {
                Ok(Some(event)) => return Some(event),
                Ok(None) => {}
                Err(problem) => tracing::warn!("The stored return of {} is unreadable: {problem}", sanitize(&id)),
            }
        }
        None
    }

    /// If `event` is a return that `running` waits for, and was trimmed, the same with the whole return.
    pub async fn untrimmed(&self, running: &[Gathering], event: &Event) -> Option<Event> {
        let (jid, id) = return_tag(event).filter(|(jid, _)| running.iter().any(|job| job.jid() == *jid))?;
        memchr::memmem::find(event.body(), TRIMMED.as_bytes())?;
        let known = Map::copy_of(&event.data().ok()?, &["return", "retcode", "success", "out"]);
        self.event(jid, id, known).await.ok()?
    }

    async fn event(&self, jid: &str, id: &str, known: Map) -> Result<Option<Event>, String> {
        let tag = format!("salt/job/{jid}/ret/{id}");
        let id = id.to_owned();
        let read = move |job: &PastJob| {
            let Some(stored) = job.return_of(&id)? else { return Ok(None) };
            let stored = Fields::parse(&stored).unwrap_or_default();
            let data = stored.iter().fold(known, |data, (name, value)| data.with(name, Verbatim(value.raw())));
            let data = data.with_some("out", job.outputter_of(&id)?.as_deref().map(Verbatim));
            Ok(Event::new(&tag, data, usize::MAX))
        };
        self.read(jid, read).await
    }

    async fn read<T: Send + 'static>(
        &self,
        jid: &str,
        read: impl FnOnce(&PastJob) -> Result<T, store::Error> + Send + 'static,
    ) -> Result<T, String> {
        let jid = Jid::new(jid).map_err(|error| error.to_string())?;
        let job = JobHistory::new(&self.cachedir, self.hash_type).job(&jid);
        let outcome = spawn_blocking(move || read(&job?)).await.map_err(|error| error.to_string())?;
        outcome.map_err(|error| error.to_string())
    }
}
