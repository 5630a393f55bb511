//! Deploy hooks that call Python's `salt-run`, which fetches only into Python's own cache.

use crate::cluster::fetches::update_everywhere;
use crate::master::Master;
use crate::wire::event::Event;

/// What a deploy hook has asked to be fetched.
#[derive(Clone, Copy)]
pub enum Deploy {
    Pillar,
    Files,
}

impl Deploy {
    /// For an event from another program; the daemon's own runs have fetched already.
    pub fn announced_by(event: &Event) -> Option<Self> {
        event.tag().strip_prefix(b"salt/run/")?.strip_suffix(b"/new")?;
        match event.data().ok()?.str("fun")? {
            "runner.git_pillar.update" => Some(Deploy::Pillar),
            "runner.fileserver.update" => Some(Deploy::Files),
            _ => None,
        }
    }

    /// Blocks. Takes every remote of the kind, so one fetch can stand for many runs. The mirrors log what fails.
    pub fn fetch(self, master: &Master) {
        let config = &master.config;
        let all = config.git_remotes();
        let mut remotes: Vec<_> = match self {
            Deploy::Pillar => config.pillar.git_entries().map(|entry| &entry.remote).collect(),
            Deploy::Files => config.gitfs.remotes.iter().map(|entry| &entry.remote).collect(),
        };
        // gitfs may be configured and not among the backends.
        remotes.retain(|remote| all.contains(remote));
        update_everywhere(master, &remotes);
    }
}
