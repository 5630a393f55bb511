//! Giving each mirror the rulings that are about it, and what the gate and `master git` ask of the mirrors.

use std::sync::Arc;

use super::mirror::Mirror;
use super::rulings::{Pin, Ruling, Rulings};
use super::{Mirrors, Served, View};
use crate::config::Config;
use crate::config::git::Remote;
use crate::config::roots::ANY_ENV;

/// How a configuration uses a remote.
#[derive(Clone, Default)]
pub(super) struct Use {
    named: Vec<String>,
    serves_others: bool,
    is_gated: bool,
}

impl Use {
    pub(super) fn of(remote: &Remote, config: &Config) -> Use {
        let mut used = Use::default();
        for entry in config.pillar.git_entries().filter(|entry| entry.remote == *remote) {
            used.named.push(entry.usual_reference().to_owned());
            used.serves_others |= entry.branch == ANY_ENV;
            used.is_gated = config.hold_failing_pillar.is_some();
        }
        for entry in config.gitfs.remotes.iter().filter(|entry| entry.remote == *remote) {
            let envs = ["base"].into_iter().chain(entry.configured_envs());
            used.named.extend(envs.filter_map(|env| entry.reference(env)).map(String::from));
            used.serves_others = true;
        }
        used
    }
}

impl Mirrors {
    /// Reads the rulings, and serves by them from now on. Only the daemon may call it.
    pub fn follow_rulings(&self) {
        let _alone = self.shared.ruling.lock();
        for (mirror, rulings) in self.mirrors.iter().zip(self.read_rulings()) {
            mirror.follow(rulings);
        }
    }

    /// The same, for only the mirrors that the configuration in force does not have.
    pub fn follow_rulings_beside(&self, running: &Mirrors) {
        let is_new = |mirror: &Arc<Mirror>| !running.mirrors.iter().any(|other| Arc::ptr_eq(mirror, other));
        let new = self.mirrors.iter().zip(self.read_rulings()).filter(|(mirror, _)| is_new(mirror));
        new.for_each(|(mirror, rulings)| mirror.follow(rulings));
    }

    /// As the files have them now, for each mirror.
    fn read_rulings(&self) -> Vec<Rulings> {
        let files = self.ruling_files.read_all();
        let of_mirror = |(mirror, used): (&Arc<Mirror>, &Use)| {
            let Use { named, serves_others, is_gated } = used.clone();
            let mut rulings = Rulings { named, serves_others, verdict: is_gated.then_some(None), ..Rulings::default() };
            rulings.damage = files.as_ref().err().cloned();
            let pins = Pin::start_of_names(&mirror.remote.to_string());
            for (name, ruling) in files.iter().flatten() {
                match ruling {
                    Ok(Ruling::Pin(pin)) if name.starts_with(&pins) => rulings.pins.push(pin.clone()),
                    Err(cause) if name.starts_with(&pins) => {
                        rulings.damage = Some(format!("{cause}; pin again, or run `master git unpin`"));
                    }
                    // Without it, the gate starts again from what is served.
                    Ok(Ruling::Gate(verdict)) if is_gated && *name == mirror.verdict_name() => {
                        rulings.verdict = Some(Some(verdict.clone()));
                    }
                    _ => {}
                }
            }
            rulings
        };
        self.mirrors.iter().zip(&self.uses).map(of_mirror).collect()
    }

    /// As the files have them now.
    pub fn rulings(&self, remote: &Remote) -> Rulings {
        let place = self.mirrors.iter().position(|mirror| mirror.remote == *remote);
        place.map(|place| self.read_rulings().swap_remove(place)).unwrap_or_default()
    }

    /// What the daemon would serve of a view that a command has fetched.
    pub fn as_ruled(&self, remote: &Remote, newest: &Arc<View>) -> Result<Arc<View>, String> {
        let refs = self.rulings(remote).apply(newest, self.view(remote).ok().as_deref())?;
        Ok(newest.with_refs(refs))
    }

    /// The remote's refs at its last good fetch, whatever is served.
    pub fn newest(&self, remote: &Remote) -> Result<Arc<View>, String> {
        self.mirror(remote)?.newest()
    }

    /// Whether a ruling names a commit that the mirror does not have.
    pub fn lacks_ruled_commit(&self, remote: &Remote) -> bool {
        self.mirror(remote).is_ok_and(|mirror| mirror.lacks_ruled_commit())
    }

    /// The name of the file with the gate's verdict.
    pub fn verdict_name(&self, remote: &Remote) -> Result<String, String> {
        Ok(self.mirror(remote)?.verdict_name())
    }

    /// Oldest first.
    pub fn journal(&self, remote: &Remote) -> Vec<Served> {
        self.mirror(remote).map(|mirror| mirror.folder.journal()).unwrap_or_default()
    }
}
