//! Which tags a minion may use on the bus.

use tracing::warn;

use crate::model::text::shorten;
use crate::model::{Jid, MinionId};
use crate::util::metrics::LIMIT_HITS;

const MAX_TAG_BYTES: usize = 4096;
/// The master's own tags start with these. Listeners match by prefix, so `salt/authx` counts too.
const RESERVED: [&str; 15] = [
    "salt/batch/",
    "saltern/",
    "salt/auth",
    "salt/key",
    "salt/run",
    "salt/wheel",
    "salt/netapi",
    "salt/presence",
    "salt/cloud",
    "salt/cluster",
    "salt/job",
    "salt/minion",
    "salt/beacon",
    "salt/state_result",
    "minion/refresh",
];

/// The id that an event of the minion `id` stands for: its own, or that of the sub-proxy in the tag. `None`, with a
/// warning, if the tag is not the minion's to use.
pub(super) fn speaker<'t>(id: &'t MinionId, tag: &'t str, is_sub_proxy: &dyn Fn(&str) -> bool) -> Option<&'t str> {
    if !is_sound(id, tag) {
        return None;
    }
    let speaker = owner(id.as_str(), tag).filter(|owner| *owner == id.as_str() || is_sub_proxy(owner));
    if speaker.is_none() {
        warn!("Dropped an event from {id}: a minion may not use the tag '{}'", shorten(tag));
    }
    speaker
}

/// Whether the tag is short enough, and one line. If not, the log says so.
pub fn is_sound(sender: &MinionId, tag: &str) -> bool {
    if tag.len() > MAX_TAG_BYTES {
        LIMIT_HITS.count("event_tag_bytes");
        warn!("Dropped an event from {sender}: the tag '{}' is longer than {MAX_TAG_BYTES} bytes", shorten(tag));
        return false;
    }
    if tag.contains('\n') {
        warn!("Dropped an event from {sender}: a minion may not use the tag '{}'", shorten(tag));
        return false;
    }
    true
}

/// The minion that a tag is about, which is its `sender` unless it names one. `None` for a tag of the master's.
pub fn owner<'t>(sender: &'t str, tag: &'t str) -> Option<&'t str> {
    let is_jid = |text: &str| Jid::new(text).is_ok();
    match tag.split('/').collect::<Vec<_>>()[..] {
        ["salt", "minion" | "beacon", owner, ..] => Some(owner),
        ["salt", "job", jid, "prog", owner, ..]
        | ["salt", "job", jid, "start", owner]
        | ["salt", "state_result", jid, owner, ..] => (is_jid(jid) || jid == "req").then_some(owner),
        _ if tag == "key" || is_jid(tag) || RESERVED.iter().any(|reserved| tag.starts_with(reserved)) => None,
        _ => Some(sender),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_minion_has_only_its_own_corner_of_the_masters_tags() {
        let web = MinionId::new("web").unwrap();
        let allowed = |tag: &str| speaker(&web, &tag.replace('J', "20260101120000123456"), &|id| id == "sw").is_some();
        let own = "salt/minion/web/start salt/beacon/web/load/ salt/job/J/prog/web/3 salt/job/J/start/web \
            salt/state_result/J/web/x my/app minion_start keys salt/beacon/sw/load/ salt/job/J/prog/sw/3";
        for tag in own.split(' ') {
            assert!(allowed(tag), "{tag}");
        }
        let foreign = "salt/minion/web2/start salt/beacon/db/load salt/job/J/ret/web salt/job/J/new salt/job/J/prog/db/1 \
            salt/job/J/start/web/x salt/job/x/prog/web/1 saltern/reload/ret salt/auth salt/authx salt/key salt/run/J/ret \
            salt/job/J/ret/sw salt/batch/J/stop minion/refresh/web key J x\n\ny";
        for tag in foreign.split(' ') {
            assert!(!allowed(tag), "{tag}");
        }
    }
}
