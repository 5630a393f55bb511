//! Webhooks of GitHub, Gitea and GitLab: checking their secret, and finding the remotes that a push is about.

use std::io::Read;

use crate::config::Config;
use crate::config::git::Remote;
use crate::config::webhooks::Webhook;
use crate::model::text::{hex, without_bom};
use crate::model::{Secret, Value};
use crate::render::jinja::encodings::hmac;
use crate::wire::crypto::same_secret;

/// GitLab sends the secret itself.
pub const PLAIN_SECRET_HEADER: &str = "x-gitlab-token";
/// Each holds the body's HMAC-SHA256 in hex, after the prefix.
const SIGNATURE_HEADERS: [(&str, &str); 2] = [("x-hub-signature-256", "sha256="), ("x-gitea-signature", "")];
const MAX_SECRET_BYTES: u64 = 4096;
const URL_FIELDS: [&str; 7] = ["clone_url", "ssh_url", "git_url", "html_url", "git_http_url", "git_ssh_url", "url"];

/// Why a webhook is not taken as proven.
#[derive(Debug, thiserror::Error)]
pub enum SignatureError {
    #[error("it has none of the headers X-Hub-Signature-256, X-Gitea-Signature and X-Gitlab-Token")]
    Unsigned,
    #[error("its {0} header does not fit the hook's secret")]
    Wrong(&'static str),
    #[error("the hook's secret_file {0} is unusable: {1}")]
    NoSecret(String, String),
}

/// Reads the secret's file, so a new secret needs no reload. `header` takes a name in lower case.
pub fn verify<'h>(
    hook: &Webhook,
    header: impl Fn(&str) -> Option<&'h [u8]>,
    body: &[u8],
) -> Result<(), SignatureError> {
    let secret =
        read_secret(hook).map_err(|cause| SignatureError::NoSecret(hook.secret_file.display().to_string(), cause))?;
    let signed = SIGNATURE_HEADERS.iter().find_map(|(name, prefix)| {
        let given = header(name)?;
        Some((*name, same_secret(given, format!("{prefix}{}", hex(&hmac(secret.expose(), body))).as_bytes())))
    });
    let plain = || Some((PLAIN_SECRET_HEADER, same_secret(header(PLAIN_SECRET_HEADER)?, secret.expose())));
    match signed.or_else(plain) {
        None => Err(SignatureError::Unsigned),
        Some((name, fits)) => fits.then_some(()).ok_or(SignatureError::Wrong(name)),
    }
}

fn read_secret(hook: &Webhook) -> Result<Secret, String> {
    let mut text = zeroize::Zeroizing::new(String::new());
    let file = std::fs::File::open(&hook.secret_file);
    file.and_then(|file| file.take(MAX_SECRET_BYTES + 1).read_to_string(&mut text))
        .map_err(|error| error.to_string())?;
    match without_bom(&text).trim_end_matches(['\r', '\n']) {
        _ if text.len() as u64 > MAX_SECRET_BYTES => Err(format!("it is longer than {MAX_SECRET_BYTES} bytes")),
        "" => Err("it is empty".into()),
        secret => Ok(Secret::new(secret)),
    }
}

/// The configured remotes of the repository that `payload` names. It only chooses among them, and adds none.
pub fn remotes_of(config: &Config, payload: Value<'_>) -> Vec<Remote> {
    let about = ["repository", "project"].into_iter().filter_map(|name| payload.field(name));
    let urls = about.flat_map(|about| URL_FIELDS.into_iter().filter_map(move |name| about.field(name)?.as_str()));
    let named: Vec<_> = urls.map(repository).collect();
    let mut remotes = Vec::new();
    for remote in config.git_remotes() {
        // The host may be an alias or a proxy, and a fetch too many does no harm.
        if named.contains(&repository(&remote.url)) && !remotes.contains(&remote) {
            remotes.push(remote);
        }
    }
    remotes
}

/// Such as `ops/pillar`, however the URL reaches it.
fn repository(url: &str) -> String {
    let path = match url.split_once("://") {
        Some((_, rest)) => rest.split_once('/').map_or("", |(_, path)| path),
        None => url.split_once(':').map_or(url, |(_, path)| path),
    };
    let path = path.trim_matches('/');
    path.strip_suffix(".git").unwrap_or(path).trim_end_matches('/').to_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_to_a_repository_gives_its_path() {
        for url in [
            "https://user:word@git.example.com:8443/Ops/pillar.git",
            "git@git.example.com:ops/pillar.git",
            "ssh://git@git.example.com:2222/ops/pillar/",
            "file:///ops/pillar/.git",
        ] {
            assert_eq!(repository(url), "ops/pillar", "{url}");
        }
    }
}
