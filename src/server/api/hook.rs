//! `/hook`: a request becomes an event.

use std::collections::BTreeMap;

use bytes::Bytes;
use hyper::StatusCode;

use super::exchange::Exchange;
use super::formats::form;
use super::reply::{Failure, Outcome};
use crate::config::api::Module;
use crate::model::Value;
use crate::model::pack::{Map, Pack, Verbatim};

const TAG: &str = "salt/netapi/hook";
const MAX_TAG_BYTES: usize = 4096;
/// They carry the caller's credentials, which no event may.
const WITHHELD: [&str; 4] = ["x-auth-token", "cookie", "authorization", "proxy-authorization"];

impl Exchange {
    pub async fn fire_hook(&self, segments: Vec<String>, body: Bytes) -> Outcome {
        if !self.endpoint.webhook_disable_auth {
            self.session()?;
        }
        let tag = segments.iter().fold(TAG.to_owned(), |tag, segment| tag + "/" + segment);
        if tag.len() > MAX_TAG_BYTES || tag.contains(char::is_control) {
            return Err(Failure::bad(format!("the tag holds a control character or over {MAX_TAG_BYTES} bytes")));
        }
        let (events, headers) = (self.services().events.clone(), self.headers_for_event());
        let query = self.head.uri.query().unwrap_or_default();
        let query = (self.endpoint.module == Module::Tornado).then(|| query.to_owned());
        self.read(body, move |arena, post, text| {
            let post = if post.is_truthy() { post } else { arena.empty_dict().into() }.packed();
            let query = query.map(|query| Value::from(form(arena, &query)));
            let data = || Map::new().with("body", text).with("post", Verbatim(&post)).with("headers", headers);
            events.fire(&tag, || data().with_some("get", query));
            Ok(())
        })
        .await?;
        self.reply(StatusCode::OK, Map::new().with("success", true).finish()).await
    }

    fn headers_for_event(&self) -> Map {
        let mut shown = BTreeMap::new();
        for name in self.head.headers.keys().filter(|name| !WITHHELD.contains(&name.as_str())) {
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
