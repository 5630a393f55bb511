//! The release of Salt whose tools share this machine, and so which cache layout and event framing to write.

use std::fmt;
use std::path::Path;

use crate::config::{Config, Diagnostic};
use crate::host::python;
use crate::store::minion_data::Layout;
use crate::wire::event::Framing;

/// Where Salt is installed, in the order in which its commands win: its own Python, pip's, the distribution's.
const PREFIXES: [&str; 3] = ["/opt/saltstack/salt", "/usr/local", "/usr"];

/// A version of Salt, such as 3007 or 3007.16.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct SaltRelease {
    major: u16,
    /// `None` if no Salt is installed or named, so that only the files on disk tell the release.
    minor: Option<u16>,
}

impl SaltRelease {
    pub fn detect(config: &Config) -> Self {
        let installed = || PREFIXES.into_iter().find_map(SaltRelease::installed_under);
        let on_disk = || SaltRelease::last_run_on(&config.cachedir, &config.pki_dir);
        let named = config.salt_version.as_deref().and_then(SaltRelease::parse);
        named.or_else(|| SaltRelease::in_python(config)).or_else(installed).unwrap_or_else(on_disk)
    }

    /// Why the site's Python cannot read what is written for the release `in_use`, if so.
    pub fn mismatch(config: &Config, in_use: &str) -> Option<Diagnostic> {
        let theirs = SaltRelease::in_python(config)?;
        let ours = SaltRelease::parse(in_use)?;
        ((theirs.layout(), theirs.framing()) != (ours.layout(), ours.framing())).then(|| {
            let message = format!(
                "the Python in use (saltern: python) has Salt {theirs}, which cannot read the events or caches that are written for {ours}; \
                 restart without `saltern: salt_version`"
            );
            Diagnostic::warning(message).at(config.places.of("saltern: python"))
        })
    }

    /// Engines and runners read the bus and the caches with that Salt's own code.
    fn in_python(config: &Config) -> Option<Self> {
        let interpreter = &config.python.as_ref()?.interpreter;
        match interpreter.prefix() {
            Some(prefix) => SaltRelease::installed_under(&glob::Pattern::escape(prefix.to_str()?)),
            None => SaltRelease::parse(&python::probe(&interpreter.path).ok()?),
        }
    }

    /// As Salt itself writes it, if it is known.
    pub fn exact(self) -> Option<String> {
        self.minor.map(|_| self.to_string())
    }

    pub fn layout(self) -> Layout {
        if self.major >= 3008 { Layout::Banks } else { Layout::PerMinion }
    }

    pub fn framing(self) -> Framing {
        if self.major == 3006 && self.minor >= Some(29) { Framing::Counted } else { Framing::Bare }
    }

    /// An upgrade or a removal may leave the record of an earlier release behind.
    fn installed_under(prefix: &str) -> Option<Self> {
        let records = glob::glob(&format!("{prefix}/lib/python3*/*-packages/salt-3*-info")).ok()?.flatten();
        let records = records.filter(|record| record.with_file_name("salt/master.py").exists());
        records.filter_map(|record| SaltRelease::parse(record.file_name()?.to_str()?.strip_prefix("salt-")?)).max()
    }

    fn last_run_on(cachedir: &Path, pki_dir: &Path) -> Self {
        // Only 3008 renames the master's key, and it leaves a link under the old name.
        let key_is_renamed = || pki_dir.join("master.pem").read_link().is_ok_and(|key| key.parent() == Some(pki_dir));
        let is_3008 = Layout::last_written(cachedir).map_or_else(key_is_renamed, |layout| layout == Layout::Banks);
        SaltRelease { major: if is_3008 { 3008 } else { 3007 }, minor: None }
    }

    fn parse(version: &str) -> Option<Self> {
        let mut numbers = version.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().ok());
        Some(SaltRelease { major: numbers.next()??, minor: numbers.next().flatten().or(Some(0)) })
    }
}

impl fmt::Display for SaltRelease {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}.{}", self.major, self.minor.unwrap_or(0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_release_gets_what_its_tools_read() {
        let of = |version| SaltRelease::parse(version).map(|release| (release.layout(), release.framing())).unwrap();
        assert_eq!(of("3006.9"), (Layout::PerMinion, Framing::Bare));
        assert_eq!(of("3006.29.dist-info"), (Layout::PerMinion, Framing::Counted));
        assert_eq!(of("3007"), (Layout::PerMinion, Framing::Bare));
        assert_eq!(of("3008.4-py3.11.egg-info"), (Layout::Banks, Framing::Bare));
    }

    #[test]
    fn what_an_upgrade_left_of_an_installation_does_not_count() {
        let prefix = tempfile::tempdir().unwrap();
        let add = |path: &str| std::fs::create_dir_all(prefix.path().join("lib").join(path)).unwrap();
        let found = || SaltRelease::installed_under(prefix.path().to_str().unwrap()).map(|found| found.to_string());
        add("python3.10/site-packages/salt-3007.1.dist-info");
        assert_eq!(found(), None);
        for name in ["salt/master.py", "salt-3006.29.dist-info", "salt-3006.9.dist-info"] {
            add(&format!("python3.11/site-packages/{name}"));
        }
        assert_eq!(found().as_deref(), Some("3006.29"));
    }

    #[test]
    fn without_cached_data_the_key_pair_tells_3008() {
        let root = tempfile::tempdir().unwrap();
        let found = || SaltRelease::last_run_on(root.path(), root.path()).major;
        assert_eq!(found(), 3007);
        std::os::unix::fs::symlink(root.path().join("host.pem"), root.path().join("master.pem")).unwrap();
        assert_eq!(found(), 3008);
    }
}
