//! Hooks under `saltern: webhooks`: a git host's secret stands for a token, and a push fetches its remotes.

use std::time::Duration;

use bytes::Bytes;
use hyper::StatusCode;
use tracing::{error, warn};

use super::exchange::Exchange;
use super::reply::{ApiError, Outcome};
use crate::cluster::fetches::update_everywhere;
use crate::config::git::Remote;
use crate::config::webhooks::Webhook;
use crate::master::Master;
use crate::model::pack::Map;
use crate::model::{Arena, Value, json};
use crate::remotes::forges;
use crate::remotes::forges::SignatureError;

/// Git hosts count a hook as failed after five seconds or more.
const REPLY_TIMEOUT: Duration = Duration::from_secs(4);

impl Exchange {
    pub async fn check_forge_secret(&self, hook: Webhook, body: Bytes) -> Outcome<()> {
        let headers = self.head.headers.clone();
        let verify = move |_: &Master, _: &Arena| {
            forges::verify(&hook, |name| Some(headers.get(name)?.as_bytes()), &body).map_err(|refusal| match refusal {
                SignatureError::NoSecret(..) => {
                    error!("{refusal}");
                    ApiError::internal("the master cannot read this hook's secret_file")
                }
                _ => ApiError::unauthorized(refusal),
            })
        };
        // The body is paid for already.
        self.in_lane(0, verify).await
    }

    /// Fires the event after the fetch, so that its reactions see the push. Both go on if the reply cannot wait.
    pub async fn fetch_and_fire(&self, remotes: Vec<Remote>, tag: String, data: Map, bytes: usize) -> Outcome {
        if remotes.is_empty() {
            warn!("The hook {tag} fetched nothing: its body names no repository that is a configured remote");
        }
        let dispatcher = self.dispatcher().clone();
        let owner = self.owner();
        let master = self.master();
        let fetch = move |_: &Arena| {
            let (outcomes, elsewhere) = update_everywhere(&master, &remotes.iter().collect::<Vec<_>>());
            let those = |succeeded| -> Vec<_> {
                let named = remotes.iter().zip(&outcomes).filter(|(_, outcome)| outcome.is_ok() == succeeded);
                named.map(|(remote, _)| remote.to_string()).collect()
            };
            let errors: Vec<_> =
                outcomes.iter().filter_map(|outcome| outcome.clone().err()).chain(elsewhere.clone()).collect();
            let fetched = those(true);
            let failed = [those(false), elsewhere].concat();
            master.events.fire(&tag, || data.with("fetched", &fetched[..]).with("failed", &failed[..]));
            (fetched, failed, errors)
        };
        let running = tokio::spawn(async move {
            let outcome = dispatcher.lanes.runner.run(owner, bytes, fetch).await;
            outcome.inspect_err(|refusal| warn!("Did not fetch for a webhook: {refusal}"))
        });
        let Ok(outcome) = tokio::time::timeout(REPLY_TIMEOUT, running).await else {
            return self.reply(StatusCode::ACCEPTED, Map::new().with("success", true).finish()).await;
        };
        let (fetched, failed, errors) = outcome.map_err(ApiError::internal)??;
        let result = Map::new().with("success", failed.is_empty()).with("fetched", &fetched[..]);
        let result =
            result.with("failed", &failed[..]).with_some("errors", (!errors.is_empty()).then_some(&errors[..]));
        // GitLab switches off a hook that answers with an error a few times.
        self.reply(StatusCode::OK, result.finish()).await
    }
}

/// GitHub and Gitea can also send their JSON as the one field of a form.
pub fn pushed_remotes<'a>(master: &Master, arena: &'a Arena, post: Value<'a>) -> Vec<Remote> {
    let in_form = post.field("payload").and_then(|text| json::parse(arena, text.as_str()?).ok());
    forges::remotes_of(&master.config, in_form.unwrap_or(post))
}
