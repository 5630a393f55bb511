//! Talking to a remote: transports, credentials and time limits.

use std::path::PathBuf;
use std::time::Instant;

use git2::{
    AutotagOption, CertificateCheckStatus, Cred, CredentialType, Error, ErrorClass, ErrorCode, FetchOptions,
    RemoteCallbacks, RemoteRedirect, RemoteUpdateFlags, Repository, opts,
};

use super::refs::Refs;
use crate::config::Limits;
use crate::config::git::Remote;
use crate::model::Secret;

const REFSPECS: [&str; 2] = ["+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*"];
const DEFAULT_SSH_KEYS: [&str; 3] = ["id_rsa", "id_ecdsa", "id_ed25519"];
const MIB: usize = 1 << 20;

/// libgit2's defaults are no time-outs, 256 MiB of objects and 8 GiB of mapped packs.
#[allow(unsafe_code)]
pub fn configure_libgit2(limits: &Limits) -> Result<(), Error> {
    static CONFIGURED: std::sync::OnceLock<Result<(), String>> = std::sync::OnceLock::new();
    let silence = i32::try_from(limits.git_silence_seconds.saturating_mul(1000)).unwrap_or(i32::MAX);
    // SAFETY: these set globals without a lock. They run once, and every use of libgit2 comes after this call.
    let configure = || unsafe {
        opts::set_server_connect_timeout_in_milliseconds(silence)?;
        opts::set_server_timeout_in_milliseconds(silence)?;
        opts::set_cache_max_size(4 * MIB as isize)?;
        opts::set_mwindow_size(MIB)?;
        opts::set_mwindow_mapped_limit(16 * MIB)?;
        opts::set_mwindow_file_limit(64)?;
        // The operator named the repository, and libgit2 runs no hook or program from it, whoever owns it.
        opts::set_verify_owner_validation(false)
    };
    let configured = CONFIGURED.get_or_init(|| configure().map_err(|error| error.message().to_owned()));
    configured.as_ref().copied().map_err(|message| Error::from_str(message))
}

/// Refuses settings with which Salt would not start either.
pub fn check(remote: &Remote) -> Result<(), String> {
    let credentials = &remote.credentials;
    let scheme = remote.url.split_once("://").map(|(scheme, _)| scheme.to_ascii_lowercase());
    match (scheme.as_deref(), &credentials.user, &credentials.password) {
        (Some("http" | "https"), Some(_), None) | (Some("http" | "https"), None, Some(_)) => {
            Err(format!("{remote} needs both user and password, or neither"))
        }
        (Some("http"), _, Some(_)) if !credentials.insecure_auth => {
            Err(format!("{remote} would get its password unencrypted; use https, or set insecure_auth"))
        }
        _ => Ok(()),
    }
}

/// Makes the repository's branches and tags equal the remote's. The URL is stored nowhere.
pub fn fetch(repository: &Repository, remote: &Remote, deadline: Instant) -> Result<Refs, String> {
    let update = || {
        let mut connection = repository.remote_anonymous(&remote.url)?;
        let mut options = FetchOptions::new();
        options.remote_callbacks(callbacks(remote, deadline)).download_tags(AutotagOption::None);
        if remote.credentials.password.is_some() {
            // libgit2 would offer the password to whichever host it is sent on to.
            options.follow_redirects(RemoteRedirect::None);
        }
        connection.download(&REFSPECS, Some(&mut options))?;
        connection.disconnect()?;
        // Pruning comes first, or a deleted `feature` would be in the way of a new `feature/x`.
        connection.prune(None)?;
        connection.update_tips(None, RemoteUpdateFlags::empty(), AutotagOption::None, Some("fetch"))?;
        Refs::of(repository)
    };
    update().map_err(|error| without_secrets(error.message().trim(), remote) + advice(&error))
}

fn advice(error: &Error) -> &'static str {
    match (error.class(), error.code()) {
        (ErrorClass::Ssh, ErrorCode::Certificate) => "; the host's key must be in ~/.ssh/known_hosts",
        // libssh2 calls a key that it cannot unlock "unsupported".
        (ErrorClass::Ssh, _) if error.message().contains("private key") => "; is its passphrase right?",
        _ => "",
    }
}

fn callbacks(remote: &Remote, deadline: Instant) -> RemoteCallbacks<'_> {
    let mut callbacks = RemoteCallbacks::new();
    let mut attempt = 0;
    callbacks.transfer_progress(move |_| Instant::now() < deadline);
    callbacks.sideband_progress(move |_| Instant::now() < deadline);
    callbacks.certificate_check(|certificate, _| match certificate.as_x509() {
        Some(_) if !remote.ssl_verify => Ok(CertificateCheckStatus::CertificateOk),
        _ => Ok(CertificateCheckStatus::CertificatePassthrough),
    });
    callbacks.credentials(move |_, user_in_url, wanted| {
        let ssh_user = user_in_url.or(remote.credentials.user.as_deref()).unwrap_or("git");
        if wanted.contains(CredentialType::USERNAME) {
            return Cred::username(ssh_user);
        }
        // libgit2 asks again for as long as it gets an answer.
        attempt += 1;
        if wanted.contains(CredentialType::SSH_KEY) {
            ssh_key(remote, ssh_user, attempt)
        } else {
            login(remote, attempt)
        }
    });
    callbacks
}

fn login(remote: &Remote, attempt: usize) -> Result<Cred, Error> {
    match (&remote.credentials.user, text(&remote.credentials.password)) {
        (Some(user), Some(password)) if attempt == 1 => Cred::userpass_plaintext(user, password),
        (None, None) if remote.url == remote.to_string() => Err(Error::from_str("it asks for a user and password")),
        _ => Err(Error::from_str("it refused the user and password")),
    }
}

fn ssh_key(remote: &Remote, user: &str, attempt: usize) -> Result<Cred, Error> {
    let credentials = &remote.credentials;
    let in_home = |name| Some(PathBuf::from(std::env::var_os("HOME")?).join(".ssh").join(name));
    let keys: Vec<PathBuf> = match &credentials.privkey {
        Some(key) => vec![key.clone()],
        None => DEFAULT_SSH_KEYS.into_iter().filter_map(in_home).filter(|key| key.exists()).collect(),
    };
    match keys.get(attempt - 1) {
        Some(key) => match std::fs::File::open(key) {
            Ok(_) => Cred::ssh_key(user, credentials.pubkey.as_deref(), key, text(&credentials.passphrase)),
            Err(error) => Err(Error::from_str(&format!("cannot read {}: {error}", key.display()))),
        },
        None if keys.is_empty() => Err(Error::from_str("it asks for an SSH key; set privkey, or put one in ~/.ssh")),
        None => Err(Error::from_str(&format!("it refused the SSH keys {keys:?}"))),
    }
}

fn text(secret: &Option<Secret>) -> Option<&str> {
    std::str::from_utf8(secret.as_ref()?.expose()).ok()
}

/// libgit2 quotes URLs, and servers say what they like.
fn without_secrets(message: &str, remote: &Remote) -> String {
    let shown = remote.to_string();
    let login = remote.url.split_once("://").and_then(|(_, rest)| rest.rsplit_once('@')).map(|(login, _)| login);
    let in_url = login.filter(|_| shown != remote.url).map(|login| login.split_once(':').map_or(login, |pair| pair.1));
    let secrets = [in_url, text(&remote.credentials.password), text(&remote.credentials.passphrase)];
    let secrets = secrets.into_iter().flatten().filter(|secret| !secret.is_empty());
    secrets.fold(message.replace(&remote.url, &shown), |message, secret| message.replace(secret, "***"))
}
