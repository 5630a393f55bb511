//! The document of `master fleet export`: writing it, and making a master's records of it somewhere else.

use std::io::Write;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use tempfile::TempDir;

use super::{Inspector, Progress};
use crate::config::export::{Detached, Exported};
use crate::config::{Config, Errors};
use crate::model::budget::Budget;
use crate::model::pack::Pack;
use crate::model::text::without_bom;
use crate::model::{Arena, Dict, MinionId, Packed, Value, json};
use crate::store::disk;
use crate::store::keys::{KeyStore, Status};
use crate::store::minion_data::{LastRequest, Layout, MinionData, Part};

const FORMAT: i64 = 1;
const MOST_BYTES: u64 = 1 << 30;
/// Ends the name of the field that has a value in msgpack and base64, where JSON would change it.
const EXACT: &str = "_msgpack";

/// A master that is elsewhere, as far as a command can know it.
pub struct Fleet {
    pub config: Config,
    /// Of the keys that it decrypts with. `None` if any key may be one of them.
    pub key_ids: Option<Vec<String>>,
    /// Holds the configuration's `cachedir` and `pki_dir`.
    pub folder: TempDir,
}

/// What the operator wants exported beside the usual.
pub struct Extras<'e> {
    pub mine: bool,
    pub options: &'e [String],
}

impl Inspector {
    /// Each minion has one line, and only one is in memory at a time. Gives those whose grains are not known.
    pub fn export(
        &self,
        extras: &Extras<'_>,
        out: &mut dyn Write,
        progress: Progress<'_>,
    ) -> Result<Vec<MinionId>, String> {
        let mut write = |text: &str| out.write_all(text.as_bytes()).map_err(|error| format!("cannot print: {error}"));
        let ids = self.accepted()?;
        write(&self.head(extras)?)?;
        let mut arena = Arena::default();
        let mut unknown = Vec::new();
        for (done, id) in ids.iter().enumerate() {
            let minion = self.minion(id)?;
            let mine = extras.mine.then(|| self.records.data.read(id, Part::Mine)).transpose();
            let mine = mine.map_err(|error| error.to_string())?.flatten();
            let entry = arena.dict([
                ("saltenv", minion.saltenv.as_deref().into()),
                ("pillarenv", minion.pillarenv.as_deref().into()),
            ]);
            for (name, packed) in [("grains", &minion.grains), ("mine", &mine)] {
                if let Some(packed) = packed {
                    put(
                        &arena,
                        entry,
                        name,
                        Packed::parse(packed).map_err(|error| format!("{id}: {error}"))?.to_value(&arena),
                    );
                }
            }
            write(&format!(
                "{}\n  {}: {}",
                if done == 0 { "" } else { "," },
                dump(id.as_str().into())?,
                dump(entry.into())?
            ))?;
            unknown.extend(minion.grains.is_none().then(|| id.clone()));
            arena.reset();
            progress(done + 1, ids.len());
        }
        write("\n }\n}\n").map(|()| unknown)
    }

    /// The document up to its first minion.
    fn head(&self, extras: &Extras<'_>) -> Result<String, String> {
        let arena = Arena::default();
        let Exported { options, withheld, has_python } = self.evaluator.config.exported(&arena, extras.options)?;
        let head = arena.dict([
            ("format", Value::Int(FORMAT)),
            ("has_python", has_python.into()),
            ("has_mine", extras.mine.into()),
            ("key_ids", arena.strs(self.evaluator.gpg_home.key_ids()?)),
            ("withheld_options", arena.strs(withheld)),
        ]);
        put(&arena, head, "options", options.into());
        let lines = head.iter().map(|(name, value)| Ok(format!(" {}: {},\n", dump(name)?, dump(value)?)));
        Ok(format!("{{\n{} \"minions\": {{", lines.collect::<Result<String, String>>()?))
    }
}

impl Fleet {
    /// Of a master with Salt's defaults and no minions.
    pub fn unknown() -> Result<Fleet, String> {
        let arena = Arena::default();
        let roots = arena.dict([("base", arena.strs(["/srv/pillar"]))]);
        let exported =
            Exported { options: arena.dict([("pillar_roots", roots.into())]), withheld: Vec::new(), has_python: true };
        Fleet::new(&arena, &exported, Detached { has_mine: false, is_guess: true }, None)
    }

    pub fn read(path: &Path) -> Result<Fleet, String> {
        let content = disk::read_any(path, MOST_BYTES).map_err(|error| error.to_string())?;
        let read = || Fleet::parse(str::from_utf8(&content).map_err(|_| "it is not UTF-8; save it as UTF-8")?);
        let fleet = Budget::UNLIMITED.run(read).unwrap_or_else(|abort| Err(abort.to_string()));
        fleet.map_err(|cause| format!("cannot use {} as the output of `master fleet export`: {cause}", path.display()))
    }

    fn parse(text: &str) -> Result<Fleet, String> {
        let text = without_bom(text);
        let arena = Arena::default();
        let head = json::parse(&arena, text);
        let line_of = |error: &json::Error| text.bytes().take(error.offset).filter(|&byte| byte == b'\n').count() + 1;
        let head = head.map_err(|error| format!("it is not JSON: {error} on line {}", line_of(&error)))?;
        match head.field("format").and_then(Value::as_int) {
            Some(FORMAT) => {}
            Some(other) => return Err(format!("it has format {other}, and this release reads format {FORMAT}")),
            None => return Err("it has no format".into()),
        }
        let texts = |name| {
            let items = head.field(name).and_then(Value::as_items).ok_or_else(|| format!("it has no list '{name}'"))?;
            Ok::<_, String>(Vec::from_iter(items.iter().map(Value::to_string)))
        };
        let flag = |name| head.field(name).is_some_and(Value::is_truthy);
        let options = take(&arena, head, "options")?.ok_or("it has no options")?;
        let exported = Exported { options, withheld: texts("withheld_options")?, has_python: flag("has_python") };
        let detached = Detached { has_mine: flag("has_mine"), is_guess: false };
        let fleet = Fleet::new(&arena, &exported, detached, Some(texts("key_ids")?))?;
        for (id, entry) in head.field("minions").and_then(Value::as_dict).ok_or("it has no minions")?.iter() {
            let id = MinionId::new(&id.to_string()).map_err(|error| error.to_string())?;
            fleet.add(&arena, &id, entry).map_err(|cause| format!("{id}: {cause}"))?;
        }
        Ok(fleet)
    }

    fn new<'a>(
        arena: &'a Arena,
        exported: &Exported<'a>,
        detached: Detached,
        key_ids: Option<Vec<String>>,
    ) -> Result<Fleet, String> {
        let folder = tempfile::tempdir().map_err(|error| format!("cannot make a temporary directory: {error}"))?;
        let config =
            Config::of_export(arena, exported, detached, folder.path()).map_err(|faults: Errors| faults.to_string())?;
        KeyStore::new(&config.pki_dir).make_directories().map_err(|error| error.to_string())?;
        Ok(Fleet { config, key_ids, folder })
    }

    /// Writes what a master would have of the minion, so that targets and `mine.get` find it in their usual way.
    fn add<'a>(&self, arena: &'a Arena, id: &MinionId, entry: Value<'a>) -> Result<(), String> {
        entry.as_dict().ok_or("it is not a mapping")?;
        let env = |name| entry.field(name).and_then(Value::as_str).map(String::from);
        let last_request =
            LastRequest { saltenv: env("saltenv"), pillarenv: env("pillarenv"), ..LastRequest::default() };
        let [grains, mine] = ["grains", "mine"]
            .map(|name| Ok::<_, String>(take(arena, entry, name)?.map(|data| Value::Dict(data).packed())));
        let (grains, mine) = (grains?, mine?);
        let key = self.config.pki_dir.join(Status::Accepted.directory()).join(id.as_str());
        std::fs::write(&key, "").map_err(|error| format!("cannot write {}: {error}", key.display()))?;
        let data = MinionData::new(&self.config.cachedir, Layout::PerMinion);
        let write = || {
            grains.map(|grains| data.write(id, &grains, Packed::EMPTY_MAP.raw(), None)).transpose()?;
            mine.map(|mine| data.write_mine(id, &mine)).transpose()?;
            data.write_last_request(id, &last_request)
        };
        write().map_err(|error| error.to_string())
    }
}

fn dump(value: Value<'_>) -> Result<String, String> {
    json::dump(value, json::Style { lenient: true, ..json::Style::default() })
}

/// Adds the exact form too, if the value has bytes or keys that are not text.
fn put<'a>(arena: &'a Arena, record: &Dict<'a>, name: &'a str, value: Value<'a>) {
    let read_back = dump(value).ok().and_then(|text| json::parse(arena, &text).ok());
    record.insert(name, read_back.unwrap_or(arena.empty_dict().into()));
    if read_back.map(|back| back.packed()) != Some(value.packed()) {
        record.insert(arena.str([name, EXACT].concat()), arena.str(STANDARD.encode(value.packed())));
    }
}

fn take<'a>(arena: &'a Arena, record: Value<'a>, name: &str) -> Result<Option<&'a Dict<'a>>, String> {
    let value = match record.field(&[name, EXACT].concat()) {
        Some(exact) => {
            let packed = STANDARD.decode(exact.to_string()).map_err(|error| format!("{name}{EXACT}: {error}"))?;
            Packed::parse(arena.slice(&packed)).map_err(|error| format!("{name}{EXACT}: {error}"))?.to_value(arena)
        }
        None => record.field(name).into(),
    };
    if value.is_none() {
        Ok(None)
    } else {
        value.as_dict().map(Some).ok_or_else(|| format!("'{name}' is not a mapping"))
    }
}
