//! Giving each mirror the rulings that are about it, and what the gate and `master git` ask of the mirrors.

use std::cmp::Reverse;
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
    tries_new: bool,
}

impl Use {
    pub(super) fn of(remote: &Remote, config: &Config) -> Use {
        let mut used = Use::default();
        for entry in config.pillar.git_entries().filter(|entry| entry.remote == *remote) {
            used.named.push(entry.usual_reference().to_owned());
            used.serves_others |= entry.branch == ANY_ENV;
            used.is_gated = config.hold_failing_pillar.is_some();
            used.tries_new |= used.is_gated && (entry.branch == ANY_ENV || entry.fallback.is_some());
        }
        for entry in config.gitfs.remotes.iter().filter(|entry| entry.remote == *remote) {
            let envs = ["base"].into_iter().chain(entry.configured_envs());
            used.named.extend(envs.filter_map(|env| entry.reference(env)).map(String::from));
            used.serves_others = true;
        }
        used
    }
}

/// All that tells whose pin a damaged file was.
fn is_named_after(file: &str, remote: &Remote) -> bool {
    [remote.to_string(), remote.without_login()].iter().any(|url| file.starts_with(&Pin::start_of_names(url)))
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
            let Use { named, serves_others, is_gated, tries_new } = used.clone();
            let verdict = is_gated.then_some(None);
            let mut rulings = Rulings { named, serves_others, tries_new, verdict, ..Rulings::default() };
            rulings.damage = files.as_ref().err().cloned();
            for (name, ruling) in files.iter().flatten() {
                match ruling {
                    Ok(Ruling::Pin(pin)) if self.is_about(pin, &mirror.remote) => rulings.pins.push(pin.clone()),
                    Err(cause) if is_named_after(name, &mirror.remote) => {
                        rulings.damage = Some(format!("{cause}; pin again, or run `master git unpin`"));
                    }
                    // Without it, the gate starts again from what is served.
                    Ok(Ruling::Gate(verdict)) if is_gated && *name == mirror.verdict_name() => {
                        rulings.verdict = Some(Some(verdict.clone()));
                    }
                    _ => {}
                }
            }
            // A branch may have a pin under each spelling of the URL. The last one counts.
            let url = mirror.remote.to_string();
            rulings.pins.sort_by_key(|pin| (pin.reference.clone(), Reverse((pin.time, pin.url == url))));
            rulings.pins.dedup_by(|later, first| later.reference == first.reference);
            rulings
        };
        self.mirrors.iter().zip(&self.uses).map(of_mirror).collect()
    }

    /// A pin follows its repository to another spelling of the URL, once no remote has the old one.
    fn is_about(&self, pin: &Pin, remote: &Remote) -> bool {
        let has_url = |remote: &Remote| remote.to_string() == pin.url;
        has_url(remote) || remote.is_respelled(&pin.url) && !self.mirrors.iter().any(|other| has_url(&other.remote))
    }

    /// A sentence for each pin that is about none of the remotes.
    pub fn stray_pins(&self) -> Vec<String> {
        let remotes = || self.mirrors.iter().map(|mirror| &mirror.remote);
        let files = self.ruling_files.read_all().unwrap_or_default();
        let strays = files.iter().filter_map(|(name, ruling)| match ruling {
            Ok(Ruling::Pin(pin)) if !remotes().any(|remote| self.is_about(pin, remote)) => Some(format!(
                "{} of {} is pinned to {:.8}, but the configuration has no such remote",
                pin.reference, pin.url, pin.commit
            )),
            Err(cause) if name.starts_with("pin-") && !remotes().any(|it| is_named_after(name, it)) => {
                Some(cause.clone())
            }
            _ => None,
        });
        strays.map(|stray| format!("{stray}; run `master git unpin`, and pin again what must stay")).collect()
    }

    /// What would come into service unasked, if these mirrors took the place of those that are `running`.
    pub fn rulings_lost_from(&self, running: &Mirrors) -> Vec<String> {
        let known = running.stray_pins();
        let mut lost = Vec::from_iter(self.stray_pins().into_iter().filter(|stray| !known.contains(stray)));
        let gated = || self.mirrors.iter().zip(&self.uses).filter(|(_, used)| used.is_gated).map(|(mirror, _)| mirror);
        for (old, rulings) in running.mirrors.iter().zip(running.read_rulings()) {
            let is_moved = gated().all(|new| new.folder.0 != old.folder.0)
                && gated().any(|new| new.remote.is_respelled(&old.remote.url));
            lost.extend(rulings.held().filter(|_| is_moved).map(|(name, _)| {
                format!(
                    "a commit of {name} in {} is held back, and a new mirror would serve it; mend that first",
                    old.remote
                )
            }));
        }
        lost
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
