//! What makes a mirror serve other commits than its remote's newest: an operator's pin, or the gate of
//! `hold_failing_pillar`. Each ruling is a small file, which a cluster copies to every node.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::refs::{Commit, Refs, View};
use crate::model::pack::encode;
use crate::model::text::hex;

const FORMAT: i64 = 1;

/// The content of one file.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Ruling {
    Pin(Pin),
    Gate(Verdict),
}

/// One branch or tag of a repository, fixed at a commit.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Pin {
    /// Without credentials.
    pub url: String,
    pub reference: String,
    pub commit: String,
    pub user: String,
    /// Unix seconds.
    pub time: i64,
}

/// What the gate has decided for one mirror.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    /// The commit in service for each branch and tag.
    pub approved: BTreeMap<String, String>,
    pub held: BTreeMap<String, Held>,
}

/// Why the newest commit of a branch or tag is not served.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Held {
    /// `None` if it was deleted.
    pub commit: Option<String>,
    /// How many of the minions that were rendered would fail.
    pub failing: u64,
    pub rendered: u64,
    /// The most common, each in one line with some of its minions.
    pub errors: Vec<String>,
    /// Unix seconds.
    pub time: i64,
}

/// The rulings that apply to one mirror.
#[derive(Clone, Default, PartialEq)]
pub struct Rulings {
    pub pins: Vec<Pin>,
    /// `Some` while the gate is on. Before it has decided anything, this is empty.
    pub verdict: Option<Option<Verdict>>,
    /// The gate tries new branches and tags too, since a minion may have had another commit in their place.
    pub tries_new: bool,
    /// The branches and tags that the configuration names.
    pub named: Vec<String>,
    /// Whether others are served too, as environments.
    pub serves_others: bool,
    /// Why a file that may be one of them cannot be read.
    pub damage: Option<String>,
}

/// The folder of those files.
#[derive(Clone)]
pub struct RulingFiles(PathBuf);

#[derive(Serialize, Deserialize)]
struct Content {
    format: i64,
    ruling: Ruling,
}

impl Ruling {
    pub fn packed(self) -> Vec<u8> {
        encode(&Content { format: FORMAT, ruling: self })
    }
}

impl Pin {
    pub fn file_name(&self) -> String {
        format!("{}{}", Pin::start_of_names(&self.url), digest(&self.reference))
    }

    pub(super) fn start_of_names(url: &str) -> String {
        format!("pin-{}-", digest(url))
    }
}

impl RulingFiles {
    pub fn new(cachedir: &Path) -> Self {
        RulingFiles(cachedir.join(crate::config::git::RULINGS))
    }

    /// Each under its file's name, or why it cannot be read.
    pub fn read_all(&self) -> Result<BTreeMap<String, Result<Ruling, String>>, String> {
        let entries = match std::fs::read_dir(&self.0) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(BTreeMap::new()),
            entries => entries.and_then(Iterator::collect::<Result<Vec<_>, _>>),
        };
        let entries = entries.map_err(|error| format!("cannot list {}: {error}", self.0.display()))?;
        let names = entries.into_iter().filter_map(|entry| entry.file_name().into_string().ok());
        Ok(names
            .filter(|name| !name.starts_with('.'))
            .filter_map(|name| Some((name.clone(), self.read(&name)?)))
            .collect())
    }

    /// `None` if it has just been removed.
    fn read(&self, name: &str) -> Option<Result<Ruling, String>> {
        let path = self.0.join(name);
        let content = match std::fs::read(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return None,
            read => read.map_err(|error| error.to_string()),
        };
        let ruling = content.and_then(|content| match rmp_serde::from_slice(&content) {
            Ok(Content { format: FORMAT, ruling: Ruling::Pin(pin) }) => {
                Ok(Ruling::Pin(Pin { url: crate::config::git::without_credentials(&pin.url), ..pin }))
            }
            Ok(Content { format: FORMAT, ruling }) => Ok(ruling),
            _ => Err(format!("it is damaged, or its format is not {FORMAT}")),
        });
        Some(ruling.map_err(|cause| format!("cannot read {}: {cause}", path.display())))
    }
}

impl Rulings {
    /// Each branch or tag whose newest commit is held back, and not served by a pin all the same.
    pub fn held(&self) -> impl Iterator<Item = (&String, &Held)> {
        let is_pinned = |name: &str, held: &Held| {
            self.pins.iter().any(|pin| pin.reference == name && held.commit.as_ref() == Some(&pin.commit))
        };
        self.verdict
            .iter()
            .flatten()
            .flat_map(|verdict| &verdict.held)
            .filter(move |(name, held)| !is_pinned(name, held))
    }

    /// The refs to serve, given the remote's `newest`. An error if a pin cannot be obeyed, since nothing else will do.
    pub(super) fn apply(&self, newest: &View, served: Option<&View>) -> Result<Refs, String> {
        self.damage.clone().map_or(Ok(()), Err)?;
        let mut refs = newest.refs().clone();
        let still_served = |name: &str| newest.find(&served?.commit(name)?.to_string());
        match &self.verdict {
            Some(Some(verdict)) => {
                for (name, id) in &verdict.approved {
                    // Another node may have approved a commit that this one has yet to fetch.
                    refs.put(name, newest.named_or_found(name, id).or_else(|| still_served(name)));
                }
            }
            Some(None) => {
                served.iter().flat_map(|view| view.names()).for_each(|name| refs.put(name, still_served(name)))
            }
            None => {}
        }
        let is_untried = |name: &&str| match &self.verdict {
            _ if !self.tries_new || self.pins.iter().any(|pin| pin.reference == *name) => false,
            Some(Some(verdict)) => !verdict.approved.contains_key(*name),
            Some(None) => served.is_some_and(|served| served.commit(name).is_none()),
            None => false,
        };
        newest.names().filter(is_untried).for_each(|name| refs.remove(name));
        for Pin { url, reference, commit, .. } in &self.pins {
            let lack = || format!("{reference} of {url} is pinned to {commit}, which this master cannot fetch");
            refs.put(reference, Some(newest.find(commit).ok_or_else(lack)?));
        }
        Ok(refs)
    }

    /// The commits that must stay in the mirror, whatever becomes of the remote.
    pub(super) fn commits(&self) -> impl Iterator<Item = &str> {
        let approved = self.verdict.iter().flatten().flat_map(|verdict| verdict.approved.values());
        approved.chain(self.pins.iter().map(|pin| &pin.commit)).map(String::as_str)
    }

    /// Why this commit of a branch is served, if not as its newest.
    pub(super) fn reason(&self, name: &str) -> Option<String> {
        self.pins.iter().find(|pin| pin.reference == name).map(|pin| format!("pinned by {}", pin.user))
    }
}

impl View {
    /// Most rulings name a branch's newest commit, which needs no look into the repository.
    fn named_or_found(&self, name: &str, id: &str) -> Option<Commit> {
        self.commit(name).filter(|commit| commit.to_string() == id).or_else(|| self.find(id))
    }
}

fn digest(text: &str) -> String {
    hex(&openssl::sha::sha256(text.as_bytes())[..12])
}
