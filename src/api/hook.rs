//! `/hook`: a request becomes an event.

use std::collections::BTreeMap;

use bytes::Bytes;
use hyper::StatusCode;

use super::exchange::Exchange;
use super::forge::pushed_remotes;
use super::formats::form;
use super::reply::{ApiError, Outcome};
use crate::config::api::Module;
use crate::config::webhooks::Webhook;
use crate::model::Value;
use crate::model::pack::{Map, Pack, Verbatim};
use crate::remotes::forges::PLAIN_SECRET_HEADER;

const TAG: &str = "salt/netapi/hook";
const MAX_TAG_BYTES: usize = 4096;
/// They carry the caller's credentials, which no event may.
const WITHHELD: [&str; 4] = ["x-auth-token", "cookie", "authorization", "proxy-authorization"];

impl Exchange {
    pub fn guard_of(&self, segments: &[String]) -> Option<Webhook> {
        Webhook::guarding(&self.master().config.webhooks, &segments.join("/")).cloned()
    }

    pub async fn fire_hook(&self, segments: Vec<String>, body: Bytes) -> Outcome {
        let master = self.master();
        let guard = self.guard_of(&segments);
        let is_guarded = guard.is_some();
        let fetches = guard.as_ref().is_some_and(|hook| hook.fetch);
        match guard {
            Some(hook) => self.check_forge_secret(hook, body.clone()).await?,
            None if self.endpoint.webhook_disable_auth => {}
            None => drop(self.session()?),
        }
        let tag = segments.iter().fold(TAG.to_owned(), |tag, segment| tag + "/" + segment);
        if tag.len() > MAX_TAG_BYTES || tag.contains(char::is_control) {
            return Err(ApiError::bad(format!("the tag holds a control character or over {MAX_TAG_BYTES} bytes")));
        }
        let headers = self.headers_for_event(is_guarded);
        let bytes = 2 * body.len();
        let query = self.head.uri.query().unwrap_or_default();
        let query = (self.endpoint.module == Module::Tornado).then(|| query.to_owned());
        let read = self.read(body, move |arena, post, text| {
            let remotes = fetches.then(|| pushed_remotes(&master, arena, post));
            let post = if post.is_truthy() { post } else { arena.empty_dict().into() }.packed();
            let query = query.map(|query| Value::from(form(arena, &query)));
            let data = Map::new().with("body", text).with("post", Verbatim(&post)).with("headers", headers);
            let data = data.with_some("get", query);
            let Some(remotes) = remotes else {
                master.events.fire(&tag, || data);
                return Ok(None);
            };
            Ok(Some((remotes, tag, data)))
        });
        if let Some((remotes, tag, data)) = read.await? {
            return self.fetch_and_fire(remotes, tag, data, bytes).await;
        }
        self.reply(StatusCode::OK, Map::new().with("success", true).finish()).await
    }

    /// Without `is_guarded`, a reaction may have to check GitLab's secret itself.
    fn headers_for_event(&self, is_guarded: bool) -> Map {
        let is_withheld = |name: &str| WITHHELD.contains(&name) || is_guarded && name == PLAIN_SECRET_HEADER;
        let mut shown = BTreeMap::new();
        for name in self.head.headers.keys().filter(|name| !is_withheld(name.as_str())) {
            let values = self.head.headers.get_all(name).iter().map(|value| String::from_utf8_lossy(value.as_bytes()));
            shown.insert(title_case(name.as_str()), values.collect::<Vec<_>>().join(", "));
        }
        shown.insert("Remote-Addr".into(), self.address().to_string());
        shown.iter().fold(Map::new(), |headers, (name, value)| headers.with(name, value))
    }
}

/// Python's `str.title`, by which reactions know a header: `X-Github-Event`.
fn title_case(name: &str) -> String {
    let before = std::iter::once('-').chain(name.chars());
    name.chars()
        .zip(before)
        .map(|(c, before)| if before.is_alphabetic() { c } else { c.to_ascii_uppercase() })
        .collect()
}
