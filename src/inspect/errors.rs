//! The minions that were sent a failed pillar, and whether theirs would render now.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use super::{Inspector, Progress};
use crate::model::MinionId;
use crate::sls::RenderOptions;
use crate::store::pillar_errors::Mark;
use crate::store::pillar_errors::Report;

/// A minion that was sent a failed pillar, with the errors then and now.
pub struct Failed {
    pub id: MinionId,
    pub mark: Mark,
    /// What a render gives now; `None` if the minion's grains are not known.
    pub now: Option<Vec<Report>>,
}

impl Inspector {
    pub fn failed(
        &self,
        only: Option<&MinionId>,
        stale: impl Fn(&str),
        progress: Progress<'_>,
    ) -> Result<Vec<Failed>, String> {
        let accepted = self.accepted()?;
        let mut ids = self.records.marks.list().map_err(|error| error.to_string())?;
        ids.retain(|id| only.is_none_or(|only| only == id) && accepted.binary_search(id).is_ok());
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        let render_options = RenderOptions {
            views: self.current_views(stale),
            show_secrets: self.show_secrets,
            ..RenderOptions::default()
        };
        let now = Mutex::new(BTreeMap::new());
        self.for_each(&ids, progress, |arena, request| {
            let errors = self.evaluator.render(arena, request, &render_options).errors;
            now.lock().insert(request.id.clone(), errors);
        })?;
        let mut failed = Vec::new();
        for id in ids {
            // The daemon may have healed it meanwhile.
            if let Some(mark) = self.records.marks.read(&id).map_err(|error| error.to_string())? {
                failed.push(Failed { now: now.lock().remove(&id), id, mark });
            }
        }
        Ok(failed)
    }
}
