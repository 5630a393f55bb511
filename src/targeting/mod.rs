//! Which accepted minions a target means, judged by their cached grains and pillar. Jobs, rights, the mine and the
//! `cache.*` runners all ask here, and share one index of what is on disk.

mod excerpts;
mod index;
mod matching;
mod needs;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use parking_lot::Mutex;

use self::index::Index;
pub use self::index::{Column, Minion};
use self::matching::{Purpose, Verdicts};
pub use self::needs::{Needs, excerpt};
use crate::config::Config;
use crate::config::export::Detached;
use crate::model::budget::{self, Abort, Budget};
use crate::model::lookup::Pattern;
use crate::model::pack::Verbatim;
use crate::model::target::{self, Kind, Nodegroups};
use crate::model::text::{WITHOUT_MASTER, shorten};
use crate::model::{MinionId, PackedBuf, Value, glob, wrong_type};
use crate::store::minion_data::Part;
use crate::util::cache::Cache;

/// What reading one file costs of a budget. Its size and time are not counted: they are the fleet's, not the asker's.
const READ_STEPS: usize = 500;
/// Verdicts get one of so many shares of `target_cache_bytes`, and excerpts the others.
const CACHE_SHARES: usize = 8;

/// Matches targets against the keys and the cache on disk, under one configuration.
pub struct Selector {
    index: Arc<Index>,
    /// By target. The lock makes those who ask at once get the same entry.
    verdicts: Mutex<Cache<Arc<Mutex<Verdicts>>>>,
    nodegroups: Nodegroups,
    keeps_data: bool,
    keeps_mine: bool,
    detached: Option<Detached>,
    budget: Budget,
}

/// An expression, with its type and the delimiter of its keys.
#[derive(Clone, Copy, Debug)]
pub struct Target<'t> {
    pub kind: Kind,
    pub text: &'t str,
    pub delimiter: &'t str,
}

/// Why no minions could be selected.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Target(#[from] target::Error),
    #[error(transparent)]
    Store(#[from] crate::store::Error),
    #[error("it needs the minions' cached data, and minion_data_cache is off")]
    NoCache,
    #[error("the minions' cached pillar {WITHOUT_MASTER}")]
    PillarNotExported,
    #[error("the fleet's file has no mine; export it with `master fleet export --mine`")]
    MineNotExported,
    #[error(transparent)]
    Costly(Abort),
}

impl Selector {
    /// For a command. It learns of changes by looking at each file's metadata.
    pub fn new(config: &Config) -> Self {
        Selector::sharing(Arc::new(Index::new(config, excerpt_bytes(config))), config)
    }

    /// It has the kernel tell it of changes.
    pub fn of_daemon(config: &Config) -> Self {
        Selector::sharing(Arc::new(Index::new(config, excerpt_bytes(config)).watching()), config)
    }

    /// What was read carries over. Verdicts do not, since the nodegroups may differ.
    pub fn successor(&self, config: &Config) -> Self {
        Selector::sharing(self.index.clone(), config)
    }

    fn sharing(index: Arc<Index>, config: &Config) -> Self {
        Selector {
            index,
            verdicts: Cache::new("target_verdicts", config.limits.target_cache_bytes / CACHE_SHARES).into(),
            nodegroups: config.nodegroups.clone(),
            keeps_data: config.minion_data_cache,
            keeps_mine: config.keeps_mine,
            detached: config.detached,
            budget: config.limits.render_budget(),
        }
    }

    /// Call it about once a second. The kernel keeps only so many notices, and without them all is read again.
    pub fn take_notices(&self) {
        self.index.take_notices();
    }

    /// In Salt's order, which ignores case.
    pub fn accepted(&self) -> Result<Vec<MinionId>, Error> {
        Ok(ids(&self.index.view()?.roster.minions))
    }

    pub fn is_accepted(&self, id: &MinionId) -> Result<bool, Error> {
        budget::spend(100);
        Ok(self.index.has_key(id)?)
    }

    /// In the order of [`accepted`](Self::accepted), or for a list in its own.
    pub fn select(&self, target: Target<'_>) -> Result<Vec<MinionId>, Error> {
        Ok(ids(&self.minions(target)?))
    }

    /// Like [`select`](Self::select), for one who goes on to read a [`Column`].
    pub fn minions(&self, target: Target<'_>) -> Result<Vec<Arc<Minion>>, Error> {
        let view = self.index.view()?;
        let names = match target.kind {
            Kind::List => target.text.split(',').collect(),
            Kind::Glob if !glob::has_magic(target.text) => vec![target.text],
            _ => return self.matching(&view, target, Purpose::Selection),
        };
        let mut seen = foldhash::HashSet::default();
        let named = names.into_iter().filter_map(|name| view.roster.by_id.get(name));
        Ok(named.filter(|minion| seen.insert(&minion.id)).cloned().collect())
    }

    /// Those who should answer a job, in the order of [`accepted`](Self::accepted).
    pub fn forecast(&self, target: Target<'_>) -> Result<Vec<MinionId>, Error> {
        Ok(ids(&self.matching(&self.index.view()?, target, Purpose::Forecast)?))
    }

    /// What each minion's mine has under the name of `function`.
    pub fn mine_entries<'s>(&'s self, function: &'s str) -> Result<Column<'s>, Error> {
        self.check_is_kept(Part::Mine)?;
        Ok(self.index.mine_entries(function))
    }

    /// Whom `cache.grains`, `cache.pillar` or `cache.mine` lists: those that the target means, or without one those
    /// that have the part.
    pub fn listed_by_runner(&self, part: Part, kind: Kind, target: Option<Value<'_>>) -> Result<Vec<MinionId>, String> {
        if let Some(target) = target.filter(|target| target.is_truthy() || part == Part::Grains) {
            let text = target_text(kind, target)?;
            let selected = self.select(Target { kind, text: &text, delimiter: ":" });
            return selected.map_err(|error| format!("{}: {error}", shorten(&text)));
        }
        self.holders(part).map_err(|error| error.to_string())
    }

    /// The whole of a part. It is read from disk each time.
    pub fn cached(&self, id: &MinionId, part: Part) -> Result<Option<PackedBuf>, Error> {
        self.check_is_kept(part)?;
        budget::spend(READ_STEPS);
        Ok(self.index.data.read_with(id, part, |whole| PackedBuf::of(Verbatim(whole.raw())))?)
    }

    /// The accepted minions of whom this part is cached.
    pub fn holders(&self, part: Part) -> Result<Vec<MinionId>, Error> {
        let mut holders = Vec::new();
        for id in self.accepted()? {
            self.check_is_kept(part)?;
            budget::spend(READ_STEPS);
            if self.index.data.has(&id, part)? {
                holders.push(id);
            }
        }
        Ok(holders)
    }

    fn check_is_kept(&self, part: Part) -> Result<(), Error> {
        match (part, self.detached) {
            _ if !(self.keeps_data || part == Part::Mine && self.keeps_mine) => Err(Error::NoCache),
            (Part::Pillar, Some(_)) => Err(Error::PillarNotExported),
            (Part::Mine, Some(Detached { has_mine: false, .. })) => Err(Error::MineNotExported),
            _ => Ok(()),
        }
    }
}

fn excerpt_bytes(config: &Config) -> usize {
    config.limits.target_cache_bytes / CACHE_SHARES * (CACHE_SHARES - 1)
}

fn ids(minions: &[Arc<Minion>]) -> Vec<MinionId> {
    minions.iter().map(|minion| minion.id.clone()).collect()
}

/// For a minion's targets: with wildcards it could guess another's pillar.
pub fn exact(kind: Kind) -> Kind {
    match kind {
        Kind::Pillar(_) => Kind::Pillar(Pattern::Exact),
        Kind::Compound(_) => Kind::Compound(Pattern::Exact),
        other => other,
    }
}

/// A target that is given as a list, in the form that it has as text.
pub fn target_text(kind: Kind, target: Value<'_>) -> Result<String, String> {
    let joined =
        |items: Vec<Value<'_>>, separator| items.iter().map(Value::to_string).collect::<Vec<_>>().join(separator);
    match (target.as_str(), target.as_items(), kind) {
        (Some(text), ..) => Ok(text.to_owned()),
        (_, Some(ids), Kind::List) => Ok(joined(ids, ",")),
        (_, Some(words), Kind::Compound(_)) if !words.iter().any(|word| word.to_string().contains(' ')) => {
            Ok(joined(words, " "))
        }
        _ => Err(wrong_type("tgt", "text", target)),
    }
}
