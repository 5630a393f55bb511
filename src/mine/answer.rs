//! What one asker may read of the mine. Each entry stays packed until somebody needs its value.
//!
//! In Salt 3007: `salt.daemons.masterapi.RemoteFuncs._mine_get`.

use std::cell::RefCell;
use std::collections::HashSet;
use std::sync::Arc;

use crate::config::Config;
use crate::document::{Document, Part, Spool};
use crate::model::pack::{Pack, Verbatim, map_header};
use crate::model::regex::Regex;
use crate::model::target::Kind;
use crate::model::text::shorten;
use crate::model::{Arena, MinionId, Packed, PackedBuf, Value, budget};
use crate::store;
use crate::targeting::{self, Column, Minion, Selector, Target, target_text};
use crate::wire::crypto::sha256;

/// Marks an entry that holds its data beside who may read it.
const ACL_MARK: &str = "__saltmine_acl__";
/// The start of a map whose length follows in four bytes.
const MAP_32: u8 = 0xdf;

/// `{id: value}`, or for several functions `{function: {id: value}}`. The entries are read as they are asked for.
pub struct Answer<'a> {
    selector: &'a Selector,
    asker: &'a MinionId,
    owners: Vec<Arc<Minion>>,
    /// In the order of the answer. If it is by function, each has an entry.
    functions: Vec<(&'a str, Column<'a>)>,
    is_by_function: bool,
    /// Whether the asker is in an `allow_tgt`, by its digest. Most owners have the same one.
    admissions: RefCell<foldhash::HashMap<[u8; 32], bool>>,
}

impl<'a> Answer<'a> {
    /// `wanted` names the functions.
    pub fn find<'v: 'a>(
        config: &Config,
        selector: &'a Selector,
        asker: &'a MinionId,
        kind: Kind,
        target: Value<'_>,
        wanted: Value<'v>,
    ) -> Result<Self, String> {
        let names = match wanted {
            Value::List(names) => names.iter().map(|name| name.as_str()).collect(),
            names => names.as_str().map(|names| names.split(',').collect()),
        };
        let mut names: Vec<_> = names.ok_or("'fun' must be text, or a list of texts")?;
        let mut seen = HashSet::new();
        names.retain(|name| seen.insert(*name));
        let is_by_function = names.len() > 1 || matches!(wanted, Value::List(_));
        let names = permitted(config, asker, names)?;
        let text = target_text(kind, target)?;
        let owners = selector.minions(Target { kind: targeting::exact(kind), text: &text, delimiter: ":" });
        let owners = owners.map_err(|error| format!("{}: {error}", shorten(&text)))?;
        let admissions = RefCell::default();
        let mut answer = Answer { selector, asker, owners, functions: Vec::new(), is_by_function, admissions };
        if !answer.owners.is_empty() {
            answer.functions = answer.in_order(names)?;
        }
        Ok(answer)
    }

    /// The answer for a template.
    pub fn to_value<'v>(&self, arena: &'v Arena) -> Result<Value<'v>, String> {
        let found = arena.empty_dict();
        for (function, column) in &self.functions {
            let table = if self.is_by_function { arena.empty_dict() } else { found };
            for entry in self.entries(column) {
                let (id, data) = entry?;
                table.push_new(arena.str(id.as_str()), data.to_value(arena));
            }
            if self.is_by_function {
                found.push_new(arena.str(function), table.into());
            }
        }
        Ok(found.into())
    }

    /// The answer for a runner.
    pub fn to_document(&self, spool: &mut Spool) -> Result<Document, String> {
        let mut tables = Vec::new();
        for (function, column) in &self.functions {
            let mut table = Vec::new();
            for entry in self.entries(column) {
                let (id, data) = entry?;
                table.push((id, spool.keep(Part::of(Verbatim(data.get().raw())))?));
            }
            if !self.is_by_function {
                return Ok(Document::map(table));
            }
            tables.push((function, Document::map(table)));
        }
        Ok(Document::map(tables))
    }

    /// Adds it to `out`. Says whether that stayed within `max_bytes`; if not, `out` is of no use.
    pub fn pack_within(&self, out: &mut Vec<u8>, max_bytes: usize) -> Result<bool, String> {
        if self.is_by_function || self.functions.is_empty() {
            map_header(out, self.functions.len());
        }
        for (function, column) in &self.functions {
            if self.is_by_function {
                function.pack(out);
            }
            out.extend([MAP_32, 0, 0, 0, 0]);
            let start = out.len();
            let mut count = 0_u32;
            for entry in self.entries(column) {
                let (id, data) = entry?;
                id.pack(out);
                if out.len() + data.get().raw().len() > max_bytes {
                    return Ok(false);
                }
                out.extend_from_slice(data.get().raw());
                count += 1;
            }
            out[start - 4..start].copy_from_slice(&count.to_be_bytes());
        }
        Ok(true)
    }

    /// About the most that it can take when packed. It reads no file.
    pub fn bytes_at_most(&self) -> usize {
        let mut bytes = 0;
        for (function, column) in &self.functions {
            let entry_bytes = |owner: &Arc<Minion>| 2 + owner.id.as_str().len() + column.bytes_at_most(owner);
            bytes += 16 + function.len() + self.owners.iter().map(entry_bytes).sum::<usize>();
        }
        bytes
    }

    /// Salt goes through the minions, and lists each function when it first meets it.
    fn in_order(&self, names: Vec<&'a str>) -> Result<Vec<(&'a str, Column<'a>)>, String> {
        let mut met = Vec::new();
        for name in names {
            let column = self.selector.mine_entries(name).map_err(|error| error.to_string())?;
            for (position, owner) in self.owners.iter().enumerate() {
                if !self.is_by_function || self.readable(column.of(owner))?.is_some() {
                    met.push((position, (name, column)));
                    break;
                }
            }
        }
        met.sort_by_key(|(position, _)| *position);
        Ok(met.into_iter().map(|(_, function)| function).collect())
    }

    fn entries(&self, column: &Column<'_>) -> impl Iterator<Item = Result<(&MinionId, Arc<PackedBuf>), String>> {
        let entries = self.owners.iter().zip(column.of_each(&self.owners));
        entries.filter_map(|(owner, entry)| Some(self.readable(entry).transpose()?.map(|data| (&owner.id, data))))
    }

    /// The data of an owner's entry, unless it has none or its `allow_tgt` leaves the asker out.
    fn readable(&self, read: Result<Option<Arc<PackedBuf>>, store::Error>) -> Result<Option<Arc<PackedBuf>>, String> {
        budget::spend(4);
        let Some(kept) = read.map_err(|error| error.to_string())? else { return Ok(None) };
        let entry = kept.get();
        if entry.get(ACL_MARK).is_none() {
            return Ok(Some(kept));
        }
        if let Some(allowed) = entry.get("allow_tgt")
            && !self.admits(allowed, entry.get("allow_tgt_type").and_then(Packed::str).unwrap_or("glob"))?
        {
            return Ok(None);
        }
        Ok(entry.get("__data__").map(|data| PackedBuf::of(data).into()))
    }

    fn admits(&self, allowed: Packed<'_>, type_name: &str) -> Result<bool, String> {
        let key = sha256(&[allowed.raw(), type_name.as_bytes()].concat());
        if let Some(&known) = self.admissions.borrow().get(&key) {
            return Ok(known);
        }
        // Another minion wrote the target, so a bad one must deny and not break the asker's request.
        let Ok(kind) = Kind::named(type_name) else { return Ok(false) };
        let Ok(text) = budget::lend(|| target_text(kind, allowed.to_value(&Arena::default()))) else {
            return Ok(false);
        };
        let is_admitted = match self.selector.includes(self.asker, Target { kind, text: &text, delimiter: ":" }) {
            Err(targeting::Error::Target(_)) => false,
            outcome => outcome.map_err(|error| error.to_string())?,
        };
        self.admissions.borrow_mut().insert(key, is_admitted);
        Ok(is_admitted)
    }
}

/// Those that the master's option `mine_get` lets this minion read.
fn permitted<'a>(config: &Config, asker: &MinionId, functions: Vec<&'a str>) -> Result<Vec<&'a str>, String> {
    let Some(rules) = config.opts().get("mine_get") else { return Ok(functions) };
    if !rules.is_map() {
        return Ok(Vec::new());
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
