//! Talking to a remote: transports, credentials and time limits.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use git2::{
    AutotagOption, CertificateCheckStatus, Cred, CredentialType, Direction, Error, ErrorClass, ErrorCode, FetchOptions,
    ProxyOptions, RemoteCallbacks, RemoteHead, RemoteRedirect, Repository, opts,
};

use super::known_hosts::{self, HostKeys};
use super::local;
use super::refs::Offer;
use crate::config::Limits;
use crate::config::git::Remote;
use crate::model::Secret;

const DEFAULT_SSH_KEYS: [&str; 3] = ["id_rsa", "id_ecdsa", "id_ed25519"];
const MIB: usize = 1 << 20;
/// Resolving a delta counts as this many bytes received.
const WORK_PER_DELTA: usize = 1024;
const BUSY_WORK: usize = MIB / 4;

static STAND_IN_HOME: OnceLock<PathBuf> = OnceLock::new();

/// One fetch's deadline, and how far it has come.
pub struct Progress {
    pub deadline: Instant,
    work: AtomicUsize,
}

/// Why a fetch failed: because of the remote, or of the objects in the mirror.
pub enum FetchError {
    Remote(String),
    /// What was sent did not fit what the mirror has, so the mirror may be damaged.
    Objects(String),
}

impl Progress {
    pub fn until(deadline: Instant) -> Self {
        Progress { deadline, work: AtomicUsize::new(0) }
    }

    pub fn is_in_time(&self) -> bool {
        Instant::now() < self.deadline
    }

    /// Counts `bytes` as received, and says whether to go on.
    pub fn advance(&self, bytes: usize) -> bool {
        self.work.fetch_add(bytes, Ordering::Relaxed);
        self.is_in_time()
    }

    pub fn work(&self) -> usize {
        self.work.load(Ordering::Relaxed)
    }

    pub fn is_busy_since(&self, work: usize) -> bool {
        self.work().abs_diff(work) >= BUSY_WORK
    }
}

/// libgit2's defaults are no time-outs, 256 MiB of objects and 8 GiB of mapped packs.
#[allow(unsafe_code)]
pub fn configure_libgit2(cachedir: &Path, limits: &Limits) -> Result<(), Error> {
    static CONFIGURED: OnceLock<Result<(), String>> = OnceLock::new();
    let home = STAND_IN_HOME.get_or_init(|| cachedir.join(known_hosts::STAND_IN_HOME));
    let home = CString::new(home.as_os_str().as_bytes())?;
    let silence = i32::try_from(limits.git_silence_seconds.as_millis()).unwrap_or(i32::MAX);
    // SAFETY: these set globals without a lock. They run once, and every use of libgit2 comes after this call.
    let configure = || unsafe {
        opts::set_server_connect_timeout_in_milliseconds(silence)?;
        opts::set_server_timeout_in_milliseconds(silence)?;
        opts::set_cache_max_size(4 * MIB as isize)?;
        opts::set_mwindow_size(MIB)?;
        opts::set_mwindow_mapped_limit(16 * MIB)?;
        opts::set_mwindow_file_limit(64)?;
        if libgit2_sys::git_libgit2_opts(libgit2_sys::GIT_OPT_SET_HOMEDIR as c_int, home.as_ptr()) < 0 {
            return Err(Error::last_error(-1));
        }
        // The operator named the repository, and libgit2 runs no hook or program from it, whoever owns it.
        opts::set_verify_owner_validation(false)
    };
    let configured = CONFIGURED.get_or_init(|| configure().map_err(|error| error.message().to_owned()));
    configured.as_ref().copied().map_err(|message| Error::from_str(message))
}

/// Gets the objects that the repository lacks, and changes none of its refs. The URL is stored nowhere.
pub fn download(repository: &Repository, remote: &Remote, progress: &Progress) -> Result<Offer, FetchError> {
    let mut connection =
        repository.remote_anonymous(&remote.url).map_err(|error| FetchError::Remote(describe(&error, remote)))?;
    // `insteadOf` in git's configuration may have changed the URL.
    if let Some(source) = local::path_of(connection.url_bytes()) {
        let listed = connection.connect(Direction::Fetch).and_then(|()| Ok(offer(connection.list()?)));
        let offer = listed.map_err(|error| FetchError::Remote(describe(&error, remote)))?;
        let chosen = offer.0.iter().filter(|(name, _)| remote.refspecs.targets(name).next().is_some());
        let tips: Vec<_> = chosen.map(|(_, id)| *id).collect();
        return match local::copy(&source, &tips, repository, progress) {
            Ok(()) => Ok(offer),
            Err(error) if progress.is_in_time() => Err(FetchError::Objects(error.to_string())),
            Err(error) => Err(FetchError::Remote(error.to_string())),
        };
    }
    let mut proxy = ProxyOptions::new();
    match &remote.proxy {
        Some(url) => proxy.url(url),
        None => proxy.auto(),
    };
    let host_keys = HostKeys::for_url(&String::from_utf8_lossy(connection.url_bytes()));
    let host_keys = host_keys.transpose().map_err(FetchError::Remote)?;
    let refusal = Cell::new(None);
    let mut callbacks = callbacks(remote, progress);
    if let Some((keys, home)) = host_keys.as_ref().zip(STAND_IN_HOME.get()) {
        keys.hint(home).map_err(|error| FetchError::Remote(format!("cannot write in {}: {error}", home.display())))?;
        callbacks.certificate_check(|certificate, _| {
            let shown = certificate.as_hostkey().and_then(|key| key.hostkey()).unwrap_or_default();
            let verdict = keys.judge(shown).inspect_err(|cause| refusal.set(Some(cause.clone())));
            verdict.map(|()| CertificateCheckStatus::CertificateOk).map_err(|cause| Error::from_str(&cause))
        });
    }
    let mut options = FetchOptions::new();
    options.remote_callbacks(callbacks).proxy_options(proxy).download_tags(AutotagOption::None);
    if remote.credentials.password.is_some() {
        // libgit2 would offer the password to whichever host it is sent on to.
        options.follow_redirects(RemoteRedirect::None);
    }
    let offer =
        connection.download(&remote.refspecs.texts(), Some(&mut options)).and_then(|()| Ok(offer(connection.list()?)));
    let had_answered = connection.connected();
    // It may still use the callbacks in `options`.
    drop(connection);
    if let Some(cause) = refusal.take() {
        return Err(FetchError::Remote(cause));
    }
    offer.map_err(|error| {
        let is_network = [ErrorClass::Net, ErrorClass::Http, ErrorClass::Ssh, ErrorClass::Ssl].contains(&error.class());
        match had_answered && !is_network && progress.is_in_time() {
            true => FetchError::Objects(describe(&error, remote)),
            false => FetchError::Remote(describe(&error, remote)),
        }
    })
}

fn offer(heads: &[RemoteHead<'_>]) -> Offer {
    let mut refs = BTreeMap::new();
    for head in heads {
        match name_of(head).map(|name| (name, name.strip_suffix("^{}"))) {
            Some((_, Some(tag))) if is_ref(tag) => _ = refs.insert(tag.to_owned(), head.oid()),
            Some((name, None)) if is_ref(name) => _ = refs.entry(name.to_owned()).or_insert(head.oid()),
            _ => {}
        }
    }
    Offer(refs)
}

fn is_ref(name: &str) -> bool {
    name.starts_with("refs/") && git2::Reference::is_valid_name(name)
}

/// `RemoteHead::name` panics on a name that is not UTF-8, which git allows.
#[allow(unsafe_code)]
fn name_of<'h>(head: &'h RemoteHead<'_>) -> Option<&'h str> {
    const { assert!(size_of::<RemoteHead<'_>>() == size_of::<*const libgit2_sys::git_remote_head>()) };
    // SAFETY: a `RemoteHead` is a pointer to libgit2's struct, whose name is a C string that lives as long.
    unsafe { CStr::from_ptr((**std::ptr::from_ref(head).cast::<*const libgit2_sys::git_remote_head>()).name) }
        .to_str()
        .ok()
}

fn describe(error: &Error, remote: &Remote) -> String {
    let message = without_secrets(error.message().trim(), remote);
    match (error.class(), error.code()) {
        // libgit2 says only that it is invalid.
        (_, ErrorCode::Certificate) => "its certificate is not trusted, has expired, or is for another host".into(),
        // It also says this, with a stale errno, if a certificate has only names and the URL an address, or vice versa.
        _ if ["SSL error: received early EOF", "SSL error: syscall"].iter().any(|start| message.starts_with(start)) => {
            "the TLS connection broke off, or its certificate is for another host".into()
        }
        // libssh2 calls a key that it cannot unlock "unsupported".
        (ErrorClass::Ssh, _) if message.contains("private key") => message + "; is its passphrase right?",
        _ => message,
    }
}

fn callbacks<'f>(remote: &'f Remote, progress: &'f Progress) -> RemoteCallbacks<'f> {
    let mut callbacks = RemoteCallbacks::new();
    let mut attempt = 0;
    callbacks.transfer_progress(|done| {
        progress.work.store(done.received_bytes() + done.indexed_deltas() * WORK_PER_DELTA, Ordering::Relaxed);
        progress.is_in_time()
    });
    callbacks.sideband_progress(|_| progress.is_in_time());
    // Any callback at all would hide that a failure was the certificate's.
    if !remote.ssl_verify {
        callbacks.certificate_check(|certificate, _| match certificate.as_x509() {
            Some(_) => Ok(CertificateCheckStatus::CertificateOk),
            None => Ok(CertificateCheckStatus::CertificatePassthrough),
        });
    }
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
    // With its public half at hand, a locked key that the server does not want is passed over.
    let pubkey = |key: &PathBuf| match credentials.privkey {
        Some(_) => credentials.pubkey.clone(),
        None => Some(key.with_extension("pub")).filter(|pubkey| pubkey.exists()),
    };
    match keys.get(attempt - 1) {
        Some(key) => match std::fs::File::open(key) {
            Ok(_) => Cred::ssh_key(user, pubkey(key).as_deref(), key, text(&credentials.passphrase)),
            Err(error) => Err(Error::from_str(&format!("cannot read {}: {error}", key.display()))),
        },
        None if keys.is_empty() => Err(Error::from_str("it asks for an SSH key; set privkey, or put one in ~/.ssh")),
        None => Err(Error::from_str(&format!("it refused the SSH keys {keys:?}, or the passphrase is wrong"))),
    }
}

fn text(secret: &Option<Secret>) -> Option<&str> {
    std::str::from_utf8(secret.as_ref()?.expose()).ok()
}

/// libgit2 quotes URLs, and servers say what they like.
fn without_secrets(message: &str, remote: &Remote) -> String {
    let message = message.replace(&remote.url, &remote.to_string());
    let secrets = remote.secrets();
    let secrets = secrets.iter().filter_map(|secret| std::str::from_utf8(secret.expose()).ok());
    secrets.filter(|secret| !secret.is_empty()).fold(message, |message, secret| message.replace(secret, "***"))
}
