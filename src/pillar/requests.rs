//! A minion's `_pillar`: reading the request, and recording what it sent and got.
//!
//! In Salt 3007: `salt.master.AESFuncs._pillar`.

use std::cell::LazyCell;
use std::sync::Arc;

use tracing::warn;

use super::healing::Healer;
use super::holdings::{Holdings, Offer};
use crate::config::Config;
use crate::events::Events;
use crate::keys::VerifiedMinion;
use crate::model::pack::{Map, Pack, map_header};
use crate::model::{Arena, Fields, MinionId, Packed, SaltEnv};
use crate::sls::{Compiled, Evaluator, Request, untried};
use crate::store;
use crate::store::minion_data::{LastRequest, MinionData, Part};
use crate::util::metrics::LIMIT_HITS;

/// Answers minions' requests for their pillar.
pub struct PillarRequests {
    pub config: Arc<Config>,
    pub evaluator: Arc<Evaluator>,
    pub healer: Healer,
    pub holdings: Arc<Holdings>,
    pub minion_data: Arc<MinionData>,
    pub events: Arc<Events>,
}

/// What shows that a request has the minion's own settings. `pillar.items` and state runs may name others.
#[derive(Clone, Copy, PartialEq)]
enum Sender {
    Refresh,
    /// That can only be a start.
    FirstEver,
    /// A start, or any job of a daemon that had to sign in again.
    AfterSignIn,
    Unknown,
}

impl PillarRequests {
    /// Blocks, and needs a render thread's stack. `None` if the render has to be repeated; see [`Evaluator::compile`].
    /// An `Err` says why no render was tried.
    pub fn answer(
        &self,
        arena: &Arena,
        minion: &VerifiedMinion,
        load: &Fields<'_>,
        defers_python: bool,
    ) -> Result<Option<Compiled>, String> {
        let id = minion.id();
        if let Some(sources) = load.get("ext").filter(|sources| sources.is_truthy()) {
            let allowed = self.config.opts().get("on_demand_ext_pillar").unwrap_or(Packed::NIL);
            // Minions have attacked Salt's master through `git`, so that is an error even where Salt leaves it out.
            let is_refused = |name: Option<&str>| name == Some("git") || allowed.items().any(|it| it.str() == name);
            if sources.entries().any(|(name, _)| is_refused(name.str())) {
                return Err("it names a source of its own, and on_demand_ext_pillar is not supported".into());
            }
            warn!("{id} names a source that on_demand_ext_pillar does not list; as in Salt, that is left out");
        }
        let (request, pillarenv) = read(id, load).map_err(|problem| self.turn_away(id, problem))?;
        let limit = self.config.limits.grains_bytes;
        let bytes = request.grains.raw().len() + request.extra.map_or(0, |extra| extra.raw().len());
        if bytes > limit {
            LIMIT_HITS.count("grains_bytes");
            let problem = format!("its grains take {bytes} bytes, and the limit is {limit} (saltern: grains_bytes)");
            return Err(self.turn_away(id, problem));
        }
        let Some(compiled) = self.evaluator.compile(arena, &request, defers_python) else { return Ok(None) };
        if self.config.minion_data_cache {
            let sender = match (minion.take_start(), load.flag("clean_cache")) {
                (_, true) => Sender::Refresh,
                (true, _) if self.minion_data.metadata(id, Part::Grains).is_none() => Sender::FirstEver,
                (true, _) => Sender::AfterSignIn,
                _ => Sender::Unknown,
            };
            let grains = with_id(request.grains, id);
            let stored = match request.overrides {
                Some(_) => self.minion_data.write_overridden(id, &grains, &compiled.packed),
                None => self.minion_data.write(id, &grains, &compiled.packed, pillarenv.as_ref()),
            };
            match stored.and_then(|()| self.note_request(&request, &compiled, sender)) {
                Err(error) => warn!("The data of {id} is not cached: {error}"),
                Ok(()) if self.config.minion_data_cache_events => {
                    self.events
                        .fire(&format!("minion/refresh/{id}"), || Map::new().with("Minion data cache refresh", id));
                }
                Ok(()) => {}
            }
        }
        self.healer.note_answer(&request, &compiled.errors, load.flag("clean_cache"));
        Ok(Some(compiled))
    }

    /// Marks a minion whose request gets no render, so that it is told to refresh later. Gives `reason` back.
    pub fn turn_away(&self, id: &MinionId, reason: String) -> String {
        self.healer.note_refusal(id, &[untried(&reason)]);
        reason
    }

    /// For a minion's event that it has started, which shows that its last request was its daemon's. Writes a file.
    pub fn note_start(&self, id: &MinionId) {
        let Some(Offer { digest, saltenv, pillarenv }) = self.holdings.take_offer(id) else { return };
        let stored = self.minion_data.read_last_request(id).and_then(|last_request| {
            let held = Some(digest);
            let known =
                LastRequest { saltenv, pillarenv, held, is_held_in_doubt: false, is_of_daemon: true, ..last_request };
            self.minion_data.write_last_request(id, &known)
        });
        stored.unwrap_or_else(|error| warn!("The pillar that {id} holds is not noted: {error}"));
    }

    /// Whether `other` is a sub-proxy of the control proxy `id`, whose connection then carries its events. Reads the disk.
    pub fn lists_sub_proxy(&self, id: &MinionId, other: &str) -> bool {
        self.minion_data
            .read_last_request(id)
            .is_ok_and(|last_request| last_request.sub_proxies.iter().any(|listed| listed == other))
    }

    fn note_request(&self, request: &Request<'_>, compiled: &Compiled, sender: Sender) -> Result<(), store::Error> {
        let id = &request.id;
        let earlier = self.minion_data.read_last_request(id).unwrap_or_default();
        let mut known = earlier.clone();
        let digest = LazyCell::new(|| request.overrides.is_none().then(|| self.holdings.digest(id, &compiled.packed)));
        let (saltenv, pillarenv) = (request.saltenv.clone(), request.pillarenv.clone());
        if sender != Sender::Unknown {
            known.extra = request.extra.map(|extra| extra.packed());
            // A minion writes its own `pillar_override`, so that pillar grants nothing.
            if request.overrides.is_none() && compiled.errors.is_empty() {
                known.sub_proxies = sub_proxies(&compiled.packed);
            }
            if sender == Sender::Refresh || !known.is_of_daemon {
                (known.saltenv, known.pillarenv) = (saltenv.clone(), pillarenv.clone());
            }
            known.is_of_daemon |= sender == Sender::Refresh;
        }
        let is_usual = (&saltenv, &pillarenv) == (&known.saltenv, &known.pillarenv);
        if matches!(sender, Sender::Refresh | Sender::FirstEver) && digest.is_some() {
            (known.held, known.is_held_in_doubt) = (digest.clone(), false);
        } else if is_usual && known.held.is_some() && !known.is_held_in_doubt {
            known.is_held_in_doubt = digest.is_some() && *digest != known.held;
        }
        if sender != Sender::Unknown {
            let offer = digest.clone().filter(|_| sender != Sender::Refresh);
            self.holdings.note_offer(id, offer.map(|digest| Offer { digest, saltenv, pillarenv }));
        }
        if known == earlier { Ok(()) } else { self.minion_data.write_last_request(id, &known) }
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
    };
    Ok((request, pillarenv))
}

/// Those that Salt's `metaproxy.deltaproxy` starts for this pillar.
fn sub_proxies(mut pillar: &[u8]) -> Vec<String> {
    let proxy = Packed::split_any_depth(&mut pillar).and_then(|pillar| pillar.get("proxy"));
    let ids = proxy.and_then(|proxy| proxy.get("ids")).into_iter().flat_map(Packed::items);
    ids.filter_map(Packed::str).map(String::from).collect()
}

/// The grains as Salt caches them, with the verified id in place of the minion's own word.
fn with_id(grains: Packed<'_>, id: &MinionId) -> Vec<u8> {
    let mut entries = Vec::with_capacity(grains.raw().len() + 256);
    let mut count = 1;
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
