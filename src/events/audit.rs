//! The lines that say who published what, and who changed which key or pin.

use std::fmt::Display;

use crate::model::Jid;
use crate::model::text::shorten;
use crate::wire::event::Event;

/// The log shows entries with this target at every level but `quiet`.
pub const TARGET: &str = "audit";
/// The tag of an event by which a command says who runs it. The daemon keeps it from the bus.
pub const INTRODUCTION: &str = "saltern/operator";

/// Arguments may hold secrets, so they are left to the job cache.
pub fn published(user: &str, function: &str, target: &str, target_type: &str, minions: usize, jid: &Jid) {
    let [user, function, target, target_type] = [user, function, target, target_type].map(shorten);
    tracing::info!(
        target: TARGET,
        action = "publish", user, function, tgt = target, tgt_type = target_type, minions, jid = jid.as_str(),
        "{user} published {function} to {target_type} '{target}' ({minions} expected) as job {jid}"
    );
}

pub fn ran(user: &str, function: &str, jid: &Jid) {
    let user = shorten(user);
    tracing::info!(
        target: TARGET,
        action = "runner", user, function, jid = jid.as_str(),
        "{user} started the runner {function} as job {jid}"
    );
}

/// `action` is `start`, `queue`, `pause`, `resume` or `cancel`, and `kind` such as `rollout`.
pub fn steered(user: &str, action: &str, kind: &str, jid: &Jid) {
    let user = shorten(user);
    let done = if action == "cancel" { "cancell" } else { action.trim_end_matches('e') };
    tracing::info!(target: TARGET, action, user, kind, jid = jid.as_str(), "{user} {done}ed the {kind} {jid}");
}

/// A page that shows keys calls the wheel all the time, so changes alone are audited, by [`changed_key`].
pub fn ran_wheel(user: &str, function: &str, jid: &Jid) {
    tracing::info!("{} started the wheel function {function} as job {jid}", shorten(user));
}

pub fn logged_in(user: &str, eauth: &str) {
    let user = shorten(user);
    tracing::info!(target: TARGET, action = "login", user, eauth, "{user} logged in through {eauth} and got a token");
}

/// `action` is `accept`, `reject` or `delete`.
pub fn changed_key(user: &str, action: &str, minion: impl Display) {
    let user = shorten(user);
    let minion = minion.to_string();
    let done = action.trim_end_matches('e');
    tracing::info!(target: TARGET, action, user, minion, "{user} {done}ed the key of {minion}");
}

pub fn declared_syndic(minion: impl Display) {
    let minion = minion.to_string();
    tracing::info!(
        target: TARGET,
        action = "syndic", minion,
        "{minion} is a syndic from now on: its key is new, and it has started as one"
    );
}

/// `action` is `pin` or `unpin`.
pub fn changed_pin(user: &str, action: &str, remote: &str, reference: &str, commit: &str) {
    let user = shorten(user);
    tracing::info!(
        target: TARGET,
        action, user, remote, reference, commit,
        "{user} {action}ned {reference} of {remote} at {commit}"
    );
}

/// Records the change that `salt-key`, ours or Salt's, announces with this event, if it does.
pub fn follow(event: &Event, user: &str) {
    if event.tag() == b"salt/key"
        && let Ok(data) = event.data()
        && let (Some(action @ ("accept" | "reject" | "delete")), Some(id)) = (data.str("act"), data.str("id"))
    {
        changed_key(user, action, id.chars().take(255).collect::<String>());
    }
}
