//! Which minions hold another pillar than they would get now.

use parking_lot::Mutex;

use super::{Inspector, Progress, Shared, Sharing};
use crate::keys;
use crate::model::MinionId;
use crate::pillar::holdings::Holdings;
use crate::sls::RenderOptions;

/// The result of `master pillar outdated`. Each list is sorted.
#[derive(Default)]
pub struct Outdated {
    pub current: usize,
    pub outdated: Vec<MinionId>,
    /// They have neither started nor refreshed under saltern, or may have taken another pillar since.
    pub unknown: Vec<MinionId>,
    /// A refresh would give them a failed pillar.
    pub failing: Shared,
}

impl Inspector {
    pub fn outdated(&self, options: &RenderOptions, progress: Progress<'_>) -> Result<Outdated, String> {
        let config = &self.evaluator.config;
        if !config.minion_data_cache {
            return Err("it needs the minions' cached grains, and minion_data_cache is off".into());
        }
        let key = keys::existing_master_key(config).map_err(|error| error.to_string())?;
        let holdings = Holdings::new(&key.ok_or("the master has never run")?).map_err(|error| error.to_string())?;
        let found = Mutex::new(Outdated::default());
        let failing = Sharing::default();
        let skipped = self.for_each(&self.known()?, progress, |arena, request| {
            let id = &request.id;
            let rendered = self.evaluator.render(arena, request, options);
            if !rendered.errors.is_empty() {
                return failing.add(id, rendered.errors);
            }
            match self.held_by(id) {
                Some((held, _)) if held != holdings.digest(id, &rendered.packed) => {
                    found.lock().outdated.push(id.clone())
                }
                Some((_, false)) => found.lock().current += 1,
                _ => found.lock().unknown.push(id.clone()),
            }
        })?;
        let mut found = Outdated { failing: failing.finish(), ..found.into_inner() };
        for (id, problem) in skipped {
            problem.map_or(Ok(()), Err)?;
            found.unknown.push(id);
        }
        found.outdated.sort();
        found.unknown.sort();
        Ok(found)
    }

    /// The digest of the pillar that a minion's daemon is known to have taken last, and whether it may have taken another.
    pub fn held_by(&self, id: &MinionId) -> Option<(String, bool)> {
        let known = self.records.data.read_last_request(id).ok()?;
        Some((known.held?, known.is_held_in_doubt))
    }
}
