//! `master pillar outdated`.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::cli::inspecting::{Out, counted, labelled, naming, progress_of, show_progress, warn, with_minions};
use crate::cli::login;
use crate::client::{self, jobs};
use crate::inspect::outdated::Outdated;
use crate::inspect::{Inspector, Proposal};
use crate::model::MinionId;
use crate::model::pack::{Map, Pack};
use crate::model::target::Expanded;
use crate::model::text::sanitize;

const SECOND: Duration = Duration::from_secs(1);
const LOOK_PERIOD: Duration = Duration::from_millis(200);

/// The arguments of `master pillar outdated`.
#[derive(clap::Args)]
pub struct Arguments {
    /// Have those minions refresh, at most `saltern: heal_per_second` each second, and wait until they have
    #[arg(long)]
    refresh: bool,
    /// Only the minions that this compound target means
    #[arg(long)]
    pub target: Option<String>,
    #[arg(long, visible_alias = "output", value_name = "FORMAT", default_value = "text")]
    out: Out,
    #[command(flatten, next_help_heading = "Login")]
    login: login::Options,
}

pub fn run(inspector: &Inspector, arguments: &Arguments) -> Result<u8, String> {
    let found = inspector.outdated(&inspector.render_options(Proposal::default(), warn)?, &show_progress)?;
    let Outdated { current, outdated, unknown, failing } = &found;
    let due = [&outdated[..], unknown].concat();
    let silent = arguments.refresh.then(|| client::block_on(refresh(inspector, &arguments.login, &due))).transpose()?;
    let failed = Vec::from_iter(BTreeSet::from_iter(failing.iter().flat_map(|(_, ids)| ids.iter().cloned())));
    let as_text = || {
        let mut out: String = outdated.iter().map(|id| format!("{}\n", sanitize(id.as_str()))).collect();
        out.extend(
            failing.iter().map(|(report, ids)| format!("{}    for {}\n", labelled("error", report), naming(ids))),
        );
        let remarks = [
            (&unknown[..], "Not known until they refresh"),
            (silent.as_deref().unwrap_or_default(), "Did not refresh"),
        ];
        out.extend(
            remarks
                .iter()
                .filter(|(ids, _)| !ids.is_empty())
                .map(|(ids, remark)| format!("{remark}, {}\n", naming(ids))),
        );
        let refreshed =
            silent.as_ref().map(|silent| format!(" Refreshed {}.", due.len() - silent.len())).unwrap_or_default();
        let all = counted(current + due.len() + failed.len(), "minion");
        out + &format!(
            "Of {all}, {} outdated, {} not known and {} failing.{refreshed}\n",
            outdated.len(),
            unknown.len(),
            failed.len()
        )
    };
    let as_json = || {
        let map = Map::new().with("outdated", &outdated[..]).with("unknown", &unknown[..]).with("failing", &failed[..]);
        let errors = Vec::from_iter(failing.iter().map(|(report, ids)| with_minions(report, ids)));
        let refreshed = silent.as_ref().map(|silent| Vec::from_iter(due.iter().filter(|id| !silent.contains(id))));
        let map = map.with("current", *current as u64).with("errors", &errors[..]);
        map.with_some("refreshed", refreshed.as_deref()).with_some("not_refreshed", silent.as_deref())
    };
    arguments.out.print(as_text, as_json)?;
    Ok((!failed.is_empty() || !silent.as_ref().unwrap_or(outdated).is_empty()).into())
}

/// Gives those whose pillar is still the same when no other has refreshed for a while.
async fn refresh(inspector: &Inspector, login: &login::Options, ids: &[MinionId]) -> Result<Vec<MinionId>, String> {
    let config = &*inspector.evaluator.config;
    let proof = login.proof(config).await?;
    let progress = progress_of("Refreshed", "minions");
    let mut batches = ids.chunks(config.limits.heal_per_second.max(1)).peekable();
    let mut waiting = Vec::new();
    let mut done = 0;
    let mut last_sent: Option<Instant> = None;
    let mut last_news = Instant::now();
    while batches.peek().is_some()
        || !waiting.is_empty() && last_news.elapsed() < config.timeout + config.gather_job_timeout
    {
        if let Some(batch) = batches.next_if(|_| last_sent.is_none_or(|time| time.elapsed() >= SECOND)) {
            waiting.extend(batch.iter().map(|id| (id.clone(), inspector.held_by(id))));
            let target = Expanded::list(batch.iter().map(MinionId::to_string).collect());
            let job = jobs::Job::plain(target, "saltutil.refresh_pillar", <[&str]>::packed(&[]));
            jobs::publish(config, &proof, &job, None).await?;
            last_news = *last_sent.insert(Instant::now());
        }
        tokio::time::sleep(LOOK_PERIOD).await;
        let refreshed = waiting.extract_if(.., |(id, before)| inspector.held_by(id) != *before).count();
        if refreshed > 0 {
            (done, last_news) = (done + refreshed, Instant::now());
        }
        progress(done, ids.len());
    }
    progress(1, 1);
    Ok(waiting.into_iter().map(|(id, _)| id).collect())
}
