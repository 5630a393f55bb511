//! Why a runner or wheel function failed, for the log: no caller sees the result of one that the master starts itself.

use crate::model::pack::Pack;
use crate::model::text::{sanitize, shorten};
use crate::model::{Jid, Packed};

const MOST_STEPS: usize = 5;

/// `result` is that of the failed job `jid`.
pub fn cause(result: Packed<'_>, jid: &Jid) -> String {
    let said = result.str().map(|said| sanitize(said).into_owned()).or_else(|| of_orchestration(result));
    format!("{} (job {jid})", said.as_deref().unwrap_or("see the job cache"))
}

/// Comments may quote what minions returned, so steps are only named.
fn of_orchestration(result: Packed<'_>) -> Option<String> {
    let (_, steps) = result.get("data")?.entries().next()?;
    if let Some(refusal) = steps.items().find_map(Packed::str) {
        return Some(sanitize(refusal.lines().next()?).into_owned());
    }
    let has_failed = |step: &Packed<'_>| step.get("result").is_some_and(|result| result.raw() == false.packed());
    let failed = steps.entries().map(|(_, step)| step).filter(has_failed);
    let ids: Vec<_> =
        failed.filter_map(|step| step.get("__id__")?.str()).map(|id| format!("'{}'", shorten(id))).collect();
    Some(match ids.len() {
        0 => "the orchestration has no steps".into(),
        1..=MOST_STEPS => format!("the orchestration failed at {}", ids.join(", ")),
        count => {
            format!("the orchestration failed at {} and {} more", ids[..MOST_STEPS].join(", "), count - MOST_STEPS)
        }
    })
}
