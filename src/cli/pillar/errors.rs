//! `master pillar errors`.

use crate::cli::inspecting::{Out, counted, labelled, naming, show_progress, utc, warn};
use crate::inspect::Inspector;
use crate::inspect::errors::Failed;
use crate::model::MinionId;
use crate::model::pack::Map;

pub fn run(inspector: &Inspector, only: Option<&MinionId>, out: Out) -> Result<u8, String> {
    let failed = inspector.failed(only, warn, &show_progress)?;
    out.print(|| as_text(only, &failed), || as_json(&failed))?;
    Ok((!failed.is_empty()).into())
}

/// Minions that have the same errors, then and now, are shown together.
fn as_text(only: Option<&MinionId>, failed: &[Failed]) -> String {
    if failed.is_empty() {
        return only
            .map_or("No minion holds a failed pillar.\n".into(), |id| format!("{id} holds no failed pillar.\n"));
    }
    let mut stories: Vec<_> = failed.iter().map(|failed| (story(failed), failed)).collect();
    stories.sort_by(|a, b| a.0.cmp(&b.0));
    let mut out = String::new();
    for group in stories.chunk_by(|a, b| a.0 == b.0) {
        let ids: Vec<_> = group.iter().map(|(_, failed)| failed.id.clone()).collect();
        let latest = group.iter().map(|(_, failed)| failed.mark.time).max().unwrap_or_default();
        out += &format!("{}\nfailed last at {}\n{}\n", naming(&ids), time(latest), group[0].0);
    }
    out + &format!("{} with a failed pillar.\n", counted(failed.len(), "minion"))
}

fn story(failed: &Failed) -> String {
    let listed = |reports: &[_]| reports.iter().map(|report| labelled("error", report)).collect::<String>();
    let now = match &failed.now {
        None => "Its grains are not cached, so whether it renders now is not known.\n".into(),
        Some(now) if now.is_empty() => "It would render now; saltutil.refresh_pillar delivers it.\n".into(),
        Some(now) if *now == failed.mark.errors => "It still fails.\n".into(),
        Some(now) => format!("It still fails, now with:\n{}", listed(now)),
    };
    listed(&failed.mark.errors) + &now
}

fn as_json(failed: &[Failed]) -> Map {
    failed.iter().fold(Map::new(), |all, Failed { id, mark, now }| {
        let then = Map::new().with("time", time(mark.time)).with("errors", &mark.errors[..]);
        all.with(
            id.as_str(),
            then.with("renders_now", now.as_ref().map(Vec::is_empty)).with("errors_now", now.as_deref()),
        )
    })
}

fn time(seconds: i64) -> String {
    utc(chrono::DateTime::from_timestamp(seconds, 0).unwrap_or_default())
}
