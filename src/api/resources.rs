//! `/minions`, `/jobs`, `/keys` and `/stats`.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use hyper::StatusCode;
use hyper::header::{CACHE_CONTROL, CONTENT_DISPOSITION};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::exchange::Exchange;
use super::lowstate::{self, Chunk};
use super::reply::{ApiError, Body, Outcome, response, set};
use crate::automation::runners;
use crate::document::Document;
use crate::jobs::follow::return_in;
use crate::master::Master;
use crate::model::pack::Map;
use crate::model::{Arena, Jid, Packed};
use crate::util::metrics::{API_BUSY, CONNECTIONS};

const IN_FILE_NAMES: &AsciiSet = &CONTROLS.add(b'"').add(b'\\').add(b'%');

impl Exchange {
    pub async fn show_minions(self: &Arc<Self>, id: Option<String>) -> Outcome {
        self.session()?;
        let fields = [("client", "local"), ("fun", "grains.items"), ("tgt", id.as_deref().unwrap_or("*"))];
        let (results, place) = self.run_chunks(vec![self.chunk(&fields)?], true).await?;
        self.reply_in_full(StatusCode::OK, results.returned().finish(), place).await
    }

    pub async fn start_jobs(self: &Arc<Self>, body: Bytes) -> Outcome {
        self.session()?;
        let chunks = self.chunks(body, |low| _ = low.insert("client", "local_async".into())).await?;
        let (results, place) = self.run_chunks(chunks, true).await?;
        let prefix: String = self.endpoint.root_prefix.iter().map(|segment| format!("/{segment}")).collect();
        let jobs = results.packed();
        let jids = jobs.get().items().filter_map(|job| job.get("jid")?.str());
        let links: Vec<_> = jids.map(|jid| Map::new().with("href", format!("{prefix}/jobs/{jid}"))).collect();
        let document = results.returned().with("_links", Document::of(Map::new().with("jobs", &links[..])));
        self.reply_in_full(StatusCode::ACCEPTED, document.finish(), place).await
    }

    /// Those who may not see all jobs get their own. No runner's job is made, whose record would hold the rest.
    pub async fn show_jobs(&self, jid: Option<String>) -> Outcome {
        let principal = self.session()?;
        let master = self.master();
        lowstate::enabled("runner", &master.config)?;
        let jid = jid.as_deref().map(Jid::new).transpose().map_err(ApiError::bad)?;
        let only_of = (!master.access.sees_all_jobs(&principal)).then(|| principal.name.clone());
        let work = move |arena: &Arena| {
            let Some(jid) = jid else {
                return all_jobs(&master, arena, only_of.as_deref()).map_err(ApiError::internal);
            };
            if only_of.is_some_and(|name| !master.access.is_job_of(&jid, &name)) {
                return Err(ApiError::unauthorized(format!("there is no job {jid} that you may see")));
            }
            one_job(&master, arena, &jid).map_err(ApiError::internal)
        };
        let place = self.api().calls.take()?;
        let document = self.dispatcher().lanes.runner.run(self.owner(), 0, work).await??;
        self.reply_in_full(StatusCode::OK, document, place).await
    }

    pub async fn show_keys(self: &Arc<Self>, id: Option<String>) -> Outcome {
        self.session()?;
        let chunk = match &id {
            Some(id) => self.chunk(&[("client", "wheel"), ("fun", "key.finger"), ("match", id)]),
            None => self.chunk(&[("client", "wheel"), ("fun", "key.list_all")]),
        };
        let (results, place) = self.run_chunks(vec![chunk?], true).await?;
        let results = results.packed();
        let keys = results.get().items().find_map(|result| result.get("data")?.get("return"));
        Ok(self.reply(StatusCode::OK, Map::new().with("return", keys).finish()).await?.map(|body| body.keeping(place)))
    }

    /// A new, accepted pair of keys, as a tar file.
    pub async fn make_keys(self: &Arc<Self>, body: Bytes) -> Outcome {
        let mut chunks = self
            .chunks(body, |low| {
                low.insert("client", "wheel".into());
                low.insert("fun", "key.gen_accept".into());
                if let Some(id) = low.remove("mid") {
                    _ = low.insert("id_", id);
                }
            })
            .await?;
        let chunk =
            chunks.pop().filter(|_| chunks.is_empty()).ok_or_else(|| ApiError::bad("ask for one pair of keys"))?;
        let id = Packed::parse(&chunk.load).ok().and_then(|load| load.get("kwarg")?.get("id_")?.str());
        let id = utf8_percent_encode(id.ok_or_else(|| ApiError::bad("'mid' is missing"))?, IN_FILE_NAMES).to_string();
        let in_session = chunk.credentials.is_none();
        let (results, _place) = self.run_chunks(vec![chunk], in_session).await?;
        let results = results.packed();
        let pair = results.get().items().find_map(|result| result.get("data")?.get("return")).unwrap_or(Packed::NIL);
        let [Some(public), Some(private)] = ["pub", "priv"].map(|half| pair.get(half)?.bytes()) else {
            return Err(match pair.str() {
                Some(problem) => ApiError::bad(problem),
                None => ApiError::new(StatusCode::CONFLICT, "that minion has an accepted key; 'force' replaces it"),
            });
        };
        let archive = archive([("minion.pub", 0o644, public), ("minion.pem", 0o600, private)]);
        let mut response =
            response(StatusCode::OK, "application/x-tar", Body::of(archive.map_err(ApiError::internal)?));
        set(&mut response, CONTENT_DISPOSITION, &format!("attachment; filename=\"saltkeys-{id}.tar\""));
        set(&mut response, CACHE_CONTROL, "no-store");
        Ok(response)
    }

    /// Under CherryPy's names, where it has them.
    pub async fn show_stats(&self) -> Outcome {
        if !self.endpoint.stats_disable_auth {
            self.session()?;
        }
        let seconds = |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let start = seconds(self.api().started);
        let now = seconds(SystemTime::now());
        let figures = Map::new().with("Enabled", true).with("Start Time", start).with("Current Time", now);
        let figures = figures.with("Uptime", now.saturating_sub(start));
        let figures = figures.with("Total Requests", self.api().requests.load(Relaxed));
        let figures = figures.with("Current Requests", API_BUSY.of(&["call"]).get());
        let figures = figures.with("Event Streams", API_BUSY.of(&["stream"]).get());
        let figures = figures.with("Connections", CONNECTIONS.of(&["api"]).get()).with("Requests", Map::new());
        self.reply(StatusCode::OK, Map::new().with("CherryPy Applications", figures).finish()).await
    }

    fn chunk(&self, fields: &[(&str, &str)]) -> Outcome<Chunk> {
        let arena = Arena::default();
        let low = arena.dict(fields.iter().map(|(name, value)| (*name, (*value).into())));
        Chunk::read(&arena, low, &self.master().config)
    }
}

fn all_jobs(master: &Master, arena: &Arena, only_of: Option<&str>) -> Result<Document, String> {
    let mut jobs = runners::look(master, arena, "jobs.list_jobs", &[])?;
    if let Some(name) = only_of {
        let mut own = Vec::new();
        for (jid, job) in jobs.entries()?.unwrap_or_default().iter() {
            // A job without a user is listed as root's, so its record decides.
            if job.load()?.get().get("User").and_then(Packed::str) == Some(name)
                && Jid::new(jid.get().str().unwrap_or_default()).is_ok_and(|jid| master.access.is_job_of(&jid, name))
            {
                own.push((jid.clone(), job.clone()));
            }
        }
        jobs = Document::map(own);
    }
    Ok(Document::map([("return", Document::list([jobs]))]))
}

fn one_job(master: &Master, arena: &Arena, jid: &Jid) -> Result<Document, String> {
    let job = runners::look(master, arena, "jobs.list_job", &[jid.as_str()])?;
    let results = job.field("Result")?.unwrap_or_else(Document::nil).entries()?.unwrap_or_default();
    let returns = results.iter().map(|(id, result)| Ok((id, return_in(result)?)));
    let returns = Document::map(returns.collect::<Result<Vec<_>, String>>()?);
    Ok(Document::map([("info", Document::list([job])), ("return", Document::list([returns]))]))
}

fn archive(files: [(&str, u32, &[u8]); 2]) -> io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, mode, content) in files {
        let mut header = tar::Header::new_ustar();
        header.set_size(content.len() as u64);
        header.set_mode(mode);
        archive.append_data(&mut header, name, content)?;
    }
    archive.into_inner()
}
