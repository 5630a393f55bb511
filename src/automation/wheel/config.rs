//! `config.values`, without the secrets.

use super::{Context, Outcome};
use crate::model::{Arena, Value};
use crate::render::jinja::Args;

/// Anywhere in a name, these mark a secret.
const MARKS: [&str; 9] =
    ["password", "passwd", "passphrase", "secret", "token", "credential", "authorization", "apikey", "bindpw"];
/// And these as a name's last word.
const LAST_WORDS: [&str; 6] = ["pass", "pw", "pwd", "key", "auth", "dsn"];
const HARMLESS: [&str; 6] =
    ["token_expire", "token_expire_user_override", "token_dir", "token_file", "eauth_tokens", "external_auth"];
/// Their keys are names of users, minions and functions, not of settings.
const VERBATIM: [&str; 4] = ["external_auth", "publisher_acl", "nodegroups", "token_expire_user_override"];

pub fn values<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    args.exactly(context.name, [])?;
    Ok(censored(context.arena, context.master.config.opts().to_value(context.arena)))
}

fn censored<'a>(arena: &'a Arena, value: Value<'a>) -> Value<'a> {
    match value {
        Value::Dict(options) => {
            let kept = options.iter().filter_map(|(key, value)| match key.to_string().to_lowercase().as_str() {
                name if VERBATIM.contains(&name) => Some((key, without_settings(value))),
                name if names_secret(name) && !matches!(value, Value::Bool(_)) => None,
                // A remote's URL may be a key.
                _ => Some((censored(arena, key), censored(arena, value))),
            });
            arena.dict(kept).into()
        }
        Value::List(items) => arena.list(items.iter().map(|item| censored(arena, item))),
        Value::Str(text) if text.contains("://") => arena.str(without_logins(text)),
        other => other,
    }
}

/// The `^` options of a back end of `external_auth` may be anything.
fn without_settings(option: Value<'_>) -> Value<'_> {
    for backend in option.as_dict().into_iter().flat_map(|backends| backends.values()).filter_map(Value::as_dict) {
        let settings: Vec<_> =
            backend.keys().filter(|key| key.as_str().is_some_and(|key| key.starts_with('^'))).collect();
        for key in settings {
            _ = backend.remove(key);
        }
    }
    option
}

fn names_secret(name: &str) -> bool {
    let last_word = name.rsplit(['_', '.', '-']).next().unwrap_or(name);
    let is_marked = MARKS.iter().any(|mark| name.contains(mark)) || LAST_WORDS.contains(&last_word);
    is_marked && !HARMLESS.contains(&name) && !name.contains("://")
}

/// Drops what stands before the `@` of each URL, and a query with a password. Even a user's name alone may be a token.
fn without_logins(text: &str) -> String {
    let mut pieces = text.split("://");
    let first = pieces.next();
    let rest = pieces.map(|piece| {
        let url = piece.split(char::is_whitespace).next().unwrap_or(piece);
        let piece = url.rfind('@').map_or(piece, |at| &piece[at + 1..]);
        piece.split_once('?').filter(|(_, query)| query.contains("password=")).map_or(piece, |(before, _)| before)
    });
    first.into_iter().chain(rest).collect::<Vec<_>>().join("://")
}
