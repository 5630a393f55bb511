//! The release of Salt whose tools share this machine, and so which cache layout and event framing to write.

use std::fmt;

use crate::config::Config;
use crate::store::minion_data::Layout;
use crate::wire::event::Framing;

/// Where Salt's packages put it: its own Python first, then the distribution's.
const INSTALLED: [&str; 2] =
    ["/opt/saltstack/salt/lib/python3*/site-packages/salt-3*-info", "/usr/lib/python3*/*-packages/salt-3*-info"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SaltRelease {
    major: u16,
    minor: u16,
}

impl SaltRelease {
    pub fn detect(config: &Config) -> Self {
        let installed = || {
            let mut paths = INSTALLED.iter().filter_map(|pattern| glob::glob(pattern).ok()).flatten().flatten();
            paths.find_map(|path| SaltRelease::parse(path.file_name()?.to_str()?.strip_prefix("salt-")?))
        };
        let on_disk =
            || SaltRelease { major: if config.cachedir.join("grains").is_dir() { 3008 } else { 3007 }, minor: 0 };
        config.salt_version.as_deref().and_then(SaltRelease::parse).or_else(installed).unwrap_or_else(on_disk)
    }

    pub fn layout(self) -> Layout {
        if self.major >= 3008 { Layout::Banks } else { Layout::PerMinion }
    }

    pub fn framing(self) -> Framing {
        if self.major == 3006 && self.minor >= 29 { Framing::Counted } else { Framing::Bare }
    }

    fn parse(version: &str) -> Option<Self> {
        let mut numbers = version.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().ok());
        Some(SaltRelease { major: numbers.next()??, minor: numbers.next().flatten().unwrap_or(0) })
    }
}

impl fmt::Display for SaltRelease {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}.{}", self.major, self.minor)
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
}
