//! The options that decide what becomes of an offered key, and what is signed.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::reader::Reader;
use crate::model::Secret;

const AUTOSIGN_MINUTES: u64 = 120;

/// Fields have the names of Salt's options.
pub struct KeyOptions {
    pub open_mode: bool,
    pub autosign_file: Option<PathBuf>,
    pub autoreject_file: Option<PathBuf>,
    pub autosign_grains_dir: Option<PathBuf>,
    /// Zero keeps the files in `minions_autosign` for ever.
    pub autosign_timeout: Duration,
    pub permissive_pki_access: bool,
    pub allow_minion_key_revoke: bool,
    pub master_sign_pubkey: bool,
    pub master_sign_key_name: String,
    pub master_use_pubkey_signature: bool,
    pub master_pubkey_signature: String,
    pub require_minion_sign_messages: bool,
    pub drop_messages_signature_fail: bool,
    pub key_pass: Option<Secret>,
    pub signing_key_pass: Option<Secret>,
    pub ping_on_rotate: bool,
    /// The values of `act` for which `salt/auth` has the minion's `autosign_grains`.
    pub auth_events_autosign_grains: Vec<String>,
}

impl KeyOptions {
    pub(super) fn read(reader: &Reader<'_, '_>) -> Self {
        let path = |name| reader.optional_text(name).map(PathBuf::from);
        let minutes = match reader.value("autosign_timeout").is_none() {
            true => AUTOSIGN_MINUTES,
            false => reader.number("autosign_timeout", 0..=1 << 32),
        };
        let open_mode = reader.strict_flag("open_mode");
        if open_mode {
            reader.warn("open_mode", "is on, so whoever reaches the ports can be any minion and read its pillar");
        }
        KeyOptions {
            open_mode,
            autosign_file: path("autosign_file"),
            autoreject_file: path("autoreject_file"),
            autosign_grains_dir: path("autosign_grains_dir"),
            autosign_timeout: Duration::from_secs(60 * minutes),
            permissive_pki_access: reader.flag("permissive_pki_access"),
            allow_minion_key_revoke: reader.flag("allow_minion_key_revoke"),
            master_sign_pubkey: reader.flag("master_sign_pubkey"),
            master_sign_key_name: reader.text("master_sign_key_name"),
            master_use_pubkey_signature: reader.flag("master_use_pubkey_signature"),
            master_pubkey_signature: signature_file(reader),
            require_minion_sign_messages: reader.flag("require_minion_sign_messages"),
            drop_messages_signature_fail: reader.flag("drop_messages_signature_fail"),
            key_pass: reader.optional_text("key_pass").map(Secret::new),
            signing_key_pass: reader.optional_text("signing_key_pass").map(Secret::new),
            ping_on_rotate: reader.loose_flag("ping_on_rotate"),
            auth_events_autosign_grains: reader.texts("auth_events_autosign_grains"),
        }
    }
}

/// Salt 3008 names it after the master's id by default.
fn signature_file(reader: &Reader<'_, '_>) -> String {
    const OLDER: &str = "master_pubkey_signature";
    let name = reader.optional_text("master_pubkey_signature").unwrap_or(OLDER.into());
    let newer = format!("{}_pubkey_signature", reader.text("id"));
    let exists = |name: &str| Path::new(&reader.text("pki_dir")).join(name).exists();
    if name == OLDER && !exists(OLDER) && exists(&newer) { newer } else { name }
}
