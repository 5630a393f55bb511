//! What a reload cannot change.

use super::Config;

/// Puts the running value back for each field that differs, and collects the options' names.
macro_rules! keep {
    ($new:ident, $old:ident, $names:ident, $prefix:literal: $($($part:ident).+),* $(,)?) => {$(
        if $new.$($part).+ != $old.$($part).+ {
            $new.$($part).+.clone_from(&$old.$($part).+);
            let name = stringify!($($part).+).rsplit('.').next().unwrap_or_default().trim();
            $names.push(format!("{}{name}", $prefix));
        }
    )*};
}

impl Config {
    /// Keeps `running`'s value of each option that is read only at the start. Names those that had changed.
    pub fn keep_what_needs_restart(&mut self, running: &Config) -> Vec<String> {
        let mut names = Vec::new();
        keep!(self, running, names, "":
            id, user, interface, ipv6, ret_port, publish_port, pki_dir, cachedir, sock_dir, pidfile, hash_type,
            keys.master_sign_pubkey, keys.master_sign_key_name, keys.master_use_pubkey_signature,
            keys.master_pubkey_signature,
        );
        keep!(self, running, names, "saltern: ":
            salt_version, metrics, store, limits.store_seconds, limits.store_queue_bytes, limits.store_spool_bytes,
            limits.connections, limits.keepalive_seconds, limits.frame_seconds, limits.subscriber_ping_seconds,
            limits.unverified_bytes, limits.reply_bytes,
            limits.subscriber_backlog_bytes, limits.listener_backlog_bytes, limits.queue_seconds,
            limits.sign_in_slots, limits.render_slots, limits.request_slots, limits.runner_slots,
            limits.sign_in_queue_bytes, limits.render_queue_bytes, limits.request_queue_bytes, limits.runner_queue_bytes,
            limits.orchestration_slots, limits.orchestration_queue_bytes,
            limits.login_slots, limits.login_queue_bytes, limits.python_slots, limits.python_queue_bytes,
            limits.git_cache_bytes, limits.git_fetch_seconds, limits.git_silence_seconds, limits.tree_entries,
            limits.file_cache_bytes, limits.file_hash_cache_bytes, limits.file_spool_bytes,
            limits.file_download_cache_bytes, limits.replay_cache_bytes, limits.target_cache_bytes,
        );
        keep!(self, running, names, "saltern: ":
            limits.api_connections, limits.api_seconds, limits.api_body_bytes, limits.api_calls, limits.api_streams,
            limits.api_slots, limits.api_queue_bytes,
        );
        names.extend(self.api.keep_sockets(&running.api));
        names
    }

    /// Whether it may name a branch that `running` has had no reason to fetch.
    pub fn differs_in_git(&self, running: &Config) -> bool {
        let of = |config: &Config| {
            let is_of_git = |name: &str| name == "ext_pillar" || name.starts_with("git");
            let options = config.opts().entries().filter(|(name, _)| name.str().is_some_and(is_of_git));
            options.flat_map(|(_, value)| value.raw().to_vec()).collect::<Vec<_>>()
        };
        of(self) != of(running)
    }
}
