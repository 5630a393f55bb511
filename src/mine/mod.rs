//! The mine: what minions publish for each other, and who may read it.
//!
//! In Salt 3007: `salt.daemons.masterapi.RemoteFuncs._mine_get`.

use std::collections::HashSet;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::config::Config;
use crate::model::pack::{Pack, map_header};
use crate::model::regex::Regex;
use crate::model::target::Kind;
use crate::model::text::shorten;
use crate::model::{Arena, Fields, MinionId, Packed, Value};
use crate::store::minion_data::{MinionData, Part};
use crate::targeting;
use crate::targeting::target_text;
use crate::targeting::{Selector, Target};
use crate::util::metrics::LIMIT_HITS;

/// Marks an entry that holds its data beside who may read it.
const ACL_MARK: &str = "__saltmine_acl__";

/// Reads and changes mine data in the minion data cache.
pub struct Mine {
    config: Arc<Config>,
    data: Arc<MinionData>,
    /// Held from reading a mine until it is written back.
    changing: Arc<Mutex<()>>,
}

impl Mine {
    pub fn new(config: Arc<Config>, data: Arc<MinionData>) -> Self {
        Mine { config, data, changing: Arc::default() }
    }

    pub fn successor(&self, config: Arc<Config>) -> Self {
        Mine { config, data: self.data.clone(), changing: self.changing.clone() }
    }

    pub fn update(&self, id: &MinionId, load: &Fields<'_>) -> Result<(), String> {
        let new = load.get("data").filter(|data| data.is_map()).ok_or("its 'data' is not a map")?;
        // A mine that Salt has left may be over the limit, and can still be kept current.
        let held = || self.data.metadata(id, Part::Mine).map_or(0, |file| file.len());
        if new.raw().len() > self.config.limits.mine_bytes && new.raw().len() as u64 > held() {
            return Err(self.too_large());
        }
        let names: foldhash::HashSet<_> = new.entries().map(|(name, _)| name.bytes()).collect();
        let clears = load.flag("clear");
        self.rewrite(id, |name| !clears && !names.contains(&name.bytes()), new)
    }

    pub fn delete(&self, id: &MinionId, load: &Fields<'_>) -> Result<(), String> {
        let function = load.str("fun").ok_or("its 'fun' is not text")?;
        self.rewrite(id, |name| name.str() != Some(function), Packed::EMPTY_MAP)
    }

    pub fn flush(&self, id: &MinionId) -> Result<(), String> {
        let _changing = self.changing.lock();
        self.data.remove_mine(id).map_err(|error| error.to_string())
    }

    /// The packed answer to a `_mine_get`.
    pub fn get(&self, asker: &MinionId, load: &Fields<'_>) -> Result<Vec<u8>, String> {
        let arena = Arena::default();
        let answer = || {
            let field = |name| load.get(name).map(|value| value.to_value(&arena)).ok_or(format!("it has no '{name}'"));
            let kind = kind_named(load.str("tgt_type").or(load.str("expr_form")))?;
            Ok(read(&self.config, &arena, asker, kind, field("tgt")?, field("fun")?)?.packed())
        };
        self.config.limits.render_budget().run(answer).map_err(|abort| abort.to_string())?
    }

    fn too_large(&self) -> String {
        LIMIT_HITS.count("mine_bytes");
        format!("its mine would take over {} bytes (saltern: mine_bytes)", self.config.limits.mine_bytes)
    }

    fn rewrite(&self, id: &MinionId, stays: impl Fn(Packed<'_>) -> bool, new: Packed<'_>) -> Result<(), String> {
        if !self.config.keeps_mine {
            return Err(targeting::Error::NoCache.to_string());
        }
        let _changing = self.changing.lock();
        let old = match self.data.read(id, Part::Mine) {
            Err(error) if error.is_of_content() => {
                tracing::warn!("The mine of {id} starts anew: {error}");
                Vec::new()
            }
            old => old.map_err(|error| error.to_string())?.unwrap_or_default(),
        };
        let old = Packed::parse(&old).unwrap_or(Packed::EMPTY_MAP);
        let entries = || old.entries().filter(|(name, _)| stays(*name)).chain(new.entries());
        let mut content = Vec::new();
        let limit = self.config.limits.mine_bytes;
        map_header(&mut content, entries().count());
        for (name, value) in entries() {
            name.pack(&mut content);
            value.pack(&mut content);
        }
        if content.len() > limit.max(old.raw().len()) {
            return Err(self.too_large());
        }
        self.data.write_mine(id, &content).map_err(|error| error.to_string())
    }
}

/// `{id: value}`, or for several functions `{function: {id: value}}`, of what `asker` may read.
pub fn read<'a>(
    config: &Config,
    arena: &'a Arena,
    asker: &MinionId,
    kind: Kind,
    target: Value<'_>,
    wanted: Value<'a>,
) -> Result<Value<'a>, String> {
    let names = match wanted {
        Value::List(names) => names.iter().map(|name| name.as_str()).collect(),
        names => names.as_str().map(|names| names.split(',').collect()),
    };
    let mut functions: Vec<_> = names.ok_or("'fun' must be text, or a list of texts")?;
    functions.dedup();
    let by_function = functions.len() > 1 || matches!(wanted, Value::List(_));
    let functions = permitted(config, asker, functions)?;
    let selector = Selector::new(config);
    let found = arena.empty_dict();
    let text = target_text(kind, target)?;
    let owners = selector.select(Target { kind: targeting::exact(kind), text: &text, delimiter: ":" });
    for id in owners.map_err(|error| format!("{}: {error}", shorten(&text)))? {
        let Some(mine) = selector.cached(&id, Part::Mine).map_err(|error| error.to_string())? else { continue };
        let Ok(mine) = Packed::parse(&mine) else { continue };
        for &function in &functions {
            let entry = mine.entries().find(|(name, _)| name.str() == Some(function));
            let Some(entry) = entry.and_then(|(_, entry)| Packed::parse(arena.slice(entry.raw())).ok()) else {
                continue;
            };
            let Some(data) = readable(&selector, asker, entry.to_value(arena))? else { continue };
            let table = found.field(function).and_then(Value::as_dict).filter(|_| by_function);
            let table = table.unwrap_or_else(|| if by_function { arena.empty_dict() } else { found });
            table.insert(arena.str(id.as_str()), data);
            if by_function {
                found.insert(function, table.into());
            }
        }
    }
    Ok(found.into())
}

fn kind_named(name: Option<&str>) -> Result<Kind, String> {
    Kind::named(name.unwrap_or("glob")).map_err(|error| error.to_string())
}

/// Those that the master's option `mine_get` lets this minion read.
fn permitted<'a>(config: &Config, asker: &MinionId, functions: Vec<&'a str>) -> Result<Vec<&'a str>, String> {
    let Some(rules) = config.opts().get("mine_get") else { return Ok(functions) };
    if !rules.is_map() {
        return Err("the option mine_get must be a mapping".into());
    }
    let arena = Arena::default();
    let mut permitted = HashSet::new();
    for (minions, patterns) in rules.entries() {
        if Regex::matches_start(&minions.to_value(&arena).to_string(), asker.as_str())? {
            for pattern in patterns.items().map(|pattern| pattern.to_value(&arena).to_string()) {
                for &function in &functions {
                    permitted.extend(Regex::matches_start(&pattern, function)?.then_some(function));
                }
            }
        }
    }
    Ok(functions.into_iter().filter(|function| permitted.contains(function)).collect())
}

/// An entry's data, unless its owner's `allow_tgt` leaves the asker out.
fn readable<'a>(selector: &Selector<'_>, asker: &MinionId, entry: Value<'a>) -> Result<Option<Value<'a>>, String> {
    if entry.field(ACL_MARK).is_none() {
        return Ok(Some(entry));
    }
    let Some(allowed) = entry.field("allow_tgt") else { return Ok(entry.field("__data__")) };
    // Another minion wrote the target, so a bad one must deny and not break the asker's request.
    let kind = kind_named(entry.field("allow_tgt_type").and_then(|name| name.as_str()));
    let Ok((kind, text)) = kind.and_then(|kind| Ok((kind, target_text(kind, allowed)?))) else { return Ok(None) };
    match selector.includes(asker, Target { kind, text: &text, delimiter: ":" }) {
        Ok(true) => Ok(entry.field("__data__")),
        Ok(false) | Err(targeting::Error::Target(_)) => Ok(None),
        Err(error) => Err(error.to_string()),
    }
}
