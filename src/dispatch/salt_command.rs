//! Refusing a job of Salt's own `salt` command, so that it ends with a status other than 0.
//!
//! `salt.cli.salt.SaltCMD.run` prints the text of an error from the master and exits 0. It fails only if that text is
//! empty. So the cause goes to the log alone. "No minions matched" would not do: with `--async`, that exits 0 too.

use crate::model::Packed;
use crate::model::pack::Map;
use crate::wire::envelope::{ClearCommand, Content, Envelope};
use crate::wire::reply;

const BAD_LOGIN: &str = "AuthenticationError";
const NO_RIGHT: &str = "AuthorizationError";

/// The sender of a `publish` request, if that is the command and not some other user of Salt's `LocalClient`.
pub struct SaltCommand {
    has_password: bool,
}

impl SaltCommand {
    pub fn behind(frame: &[u8]) -> Option<Self> {
        let Ok(Envelope { content: Content::Clear(load), .. }) = Envelope::parse(frame) else { return None };
        let options = load.get("kwargs").filter(|_| matches!(ClearCommand::of(&load), Some(ClearCommand::Publish)))?;
        // Only the command sends both. Its batch runs do not, and those fail on any error.
        options.get("show_timeout").and(options.get("show_jid"))?;
        Some(SaltCommand { has_password: options.get("password").is_some() })
    }

    /// What to send in place of `reply`, if that is a refusal.
    pub fn restate(&self, reply: &[u8]) -> Option<Vec<u8>> {
        let reply = Packed::parse(reply).ok().filter(|reply| reply.get("load").is_none())?;
        let field = |name| reply.get("error")?.get(name)?.str();
        match field("name") {
            // Whoever has just typed a password must be told that it was wrong.
            Some(BAD_LOGIN) if self.has_password => None,
            Some(name @ (BAD_LOGIN | NO_RIGHT)) => Some(reply::error(name, "")),
            _ => Some(Map::new().with("error", "").finish()),
        }
    }
}
