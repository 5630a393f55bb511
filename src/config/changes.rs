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
            worker_threads,
            keys.master_sign_pubkey, keys.master_sign_key_name, keys.master_use_pubkey_signature,
            keys.master_pubkey_signature,
        );
        keep!(self, running, names, "saltern: ": salt_version, metrics, store);
        let limits = self.limits.keep_what_needs_restart(&running.limits);
        names.extend(limits.iter().map(|name| format!("saltern: {name}")));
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
