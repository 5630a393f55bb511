//! A minion's `_pillar`: reading the request, and recording what it sent and got.

use std::sync::Arc;

use tracing::warn;

use super::events::Events;
use super::healing::Healer;
use super::keys::VerifiedMinion;
use super::pillar::{Compiled, Pillars, Request};
use crate::config::Config;
use crate::model::metrics::LIMIT_HITS;
use crate::model::pack::{Map, Pack, map_header};
use crate::model::{Arena, Fields, MinionId, Packed, SaltEnv};
use crate::store::minion_data::{MinionData, Usual};

pub struct PillarRequests {
    pub config: Arc<Config>,
    pub pillars: Arc<Pillars>,
    pub healer: Healer,
    pub minion_data: Arc<MinionData>,
    pub events: Arc<Events>,
}

impl PillarRequests {
    /// Blocks, and needs a render thread's stack. `None` if it needs Python, and `defers_python` forbids it to wait.
    pub fn answer(
        &self,
        arena: &Arena,
        minion: &VerifiedMinion,
        load: &Fields<'_>,
        defers_python: bool,
    ) -> Option<Compiled> {
        let id = minion.id();
        let (request, pillarenv) = match read(id, load) {
            Ok(read) => read,
            Err(problem) => {
                warn!("Refused the pillar request of {id}: {problem}");
                return Some(self.refuse(id, &format!("The pillar request is malformed: {problem}")));
            }
        };
        let limit = self.config.limits.grains_bytes;
        let bytes = request.grains.raw().len() + request.extra.map_or(0, |extra| extra.raw().len());
        if bytes > limit {
            LIMIT_HITS.count("grains_bytes");
            let problem = format!("its grains take {bytes} bytes, and the limit is {limit} (saltern: grains_bytes)");
            warn!("Refused the pillar request of {id}: {problem}");
            return Some(self.refuse(id, &format!("The pillar request is refused: {problem}")));
        }
        let compiled = self.pillars.compile(arena, &request, defers_python)?;
        if self.config.minion_data_cache && !request.ext {
            // Only these two carry the minion's own settings; `pillar.items` and state runs may name others.
            let is_usual = minion.take_start() || load.flag("clean_cache");
            let grains = with_id(request.grains, id);
            let stored = match request.overrides {
                Some(_) => self.minion_data.write_overridden(id, &grains, &compiled.packed),
                None => self.minion_data.write(id, &grains, &compiled.packed, pillarenv.as_ref()),
            };
            let stored = stored.and_then(|()| match is_usual {
                true => self.minion_data.write_usual(id, &usual(&request)),
                false => Ok(()),
            });
            match stored {
                Err(error) => warn!("The data of {id} is not cached: {error}"),
                Ok(()) if self.config.minion_data_cache_events => {
                    self.events
                        .fire(&format!("minion/refresh/{id}"), || Map::new().with("Minion data cache refresh", id));
                }
                Ok(()) => {}
            }
        }
        self.healer.note_answer(&request, &compiled.errors, load.flag("clean_cache"));
        Some(compiled)
    }

    /// A pillar that holds only this error.
    pub fn refuse(&self, id: &MinionId, message: &str) -> Compiled {
        let refusal = Compiled::refusal(message);
        self.healer.note_refusal(id, &refusal.errors);
        refusal
    }
}

pub fn read<'a>(id: &MinionId, load: &Fields<'a>) -> Result<(Request<'a>, Option<SaltEnv>), String> {
    let given = |name| load.get(name).filter(|value| value.is_truthy());
    let map = |name| match given(name) {
        Some(value) if !value.is_map() => Err(format!("its '{name}' is not a map")),
        other => Ok(other),
    };
    let environment = |name| {
        let Some(value) = given(name) else { return Ok(None) };
        // YAML makes a number of a branch such as `2024`.
        let text = value.str().map(str::to_owned).or(value.int().map(|number| number.to_string()));
        let text = text.ok_or_else(|| format!("its '{name}' is not text"))?;
        SaltEnv::new(&text).map(Some).map_err(|error| error.to_string())
    };
    let pillarenv = environment("pillarenv")?;
    let request = Request {
        id: id.clone(),
        grains: load.get("grains").filter(|grains| grains.is_map()).ok_or("its 'grains' is not a map")?,
        saltenv: environment("saltenv")?.as_ref().map(SaltEnv::to_string),
        pillarenv: pillarenv.as_ref().map(SaltEnv::to_string),
        overrides: map("pillar_override")?,
        extra: map("extra_minion_data")?,
        ext: given("ext").is_some(),
    };
    Ok((request, pillarenv))
}

fn usual(request: &Request<'_>) -> Usual {
    let (saltenv, pillarenv) = (request.saltenv.clone(), request.pillarenv.clone());
    Usual { saltenv, pillarenv, extra: request.extra.map(|extra| extra.packed()) }
}

/// The grains as Salt caches them, with the verified id in place of the minion's own word.
fn with_id(grains: Packed<'_>, id: &MinionId) -> Vec<u8> {
    let (mut entries, mut count) = (Vec::with_capacity(grains.raw().len() + 256), 1);
    "id".pack(&mut entries);
    id.pack(&mut entries);
    for (key, value) in grains.entries().filter(|(key, _)| key.bytes() != Some(b"id")) {
        key.pack(&mut entries);
        value.pack(&mut entries);
        count += 1;
    }
    let mut header = Vec::new();
    map_header(&mut header, count);
    entries.splice(..0, header);
    entries
}
