//! Which minions run a release of Salt that the master would turn away.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use super::check::Finding;
use crate::model::MinionId;
use crate::sls::Request;

type Release = (u32, u32);

/// For each version of the protocol, the first release in each series that speaks it. Later series all do.
const VERSION_2: [Release; 3] = [(3002, 8), (3003, 4), (3004, 1)];
const VERSION_3: [Release; 2] = [(3006, 12), (3007, 4)];

/// Gathers the minions that are too old for `minimum_auth_version`, by release.
pub(super) struct TooOld {
    minimum_auth_version: u8,
    minions: Mutex<BTreeMap<Release, Vec<MinionId>>>,
}

impl TooOld {
    pub fn new(minimum_auth_version: u8) -> Self {
        TooOld { minimum_auth_version, minions: Mutex::default() }
    }

    pub fn note(&self, request: &Request<'_>) {
        let needed: &[Release] = if self.minimum_auth_version >= 3 { &VERSION_3 } else { &VERSION_2 };
        let release = request.grains.get("saltversion").and_then(|version| parse(version.str()?));
        if let Some(release) = release.filter(|release| !speaks(*release, needed)) {
            self.minions.lock().entry(release).or_default().push(request.id.clone());
        }
    }

    pub fn findings(self) -> impl Iterator<Item = Finding> {
        self.minions.into_inner().into_iter().map(|(release @ (major, minor), mut minions)| {
            let remedy = match speaks(release, &VERSION_2) {
                true => {
                    ", or set minimum_auth_version: 2, which lets such minions forge each other's grains and returns"
                }
                false => "; no value of the option admits them",
            };
            let cause = format!(
                "minions on Salt {major}.{minor} are too old for minimum_auth_version and will be turned away. \
                 Upgrade them to 3006.12, 3007.4 or later{remedy}"
            );
            minions.sort();
            Finding { minions, ..Finding::new("minions", cause) }
        })
    }
}

fn parse(version: &str) -> Option<Release> {
    let (major, rest) = version.split_at(version.find(|c: char| !c.is_ascii_digit()).unwrap_or(version.len()));
    let minor = rest.strip_prefix('.').and_then(|rest| rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok());
    Some((major.parse().ok()?, minor.unwrap_or(0)))
}

fn speaks((major, minor): Release, firsts: &[Release]) -> bool {
    firsts.iter().all(|first| major > first.0) || firsts.iter().any(|first| major == first.0 && minor >= first.1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_release_has_its_version_of_the_protocol() {
        let version = |text| {
            [&VERSION_2[..], &VERSION_3].into_iter().filter(|firsts| speaks(parse(text).unwrap(), firsts)).count() + 1
        };
        assert_eq!(["2019.2.8", "3002.7", "3004"].map(version), [1; 3]);
        assert_eq!(["3003.4", "3005", "3006.9", "3006.11+12.gabc", "3007.0rc1", "3007.3"].map(version), [2; 6]);
        assert_eq!(["3006.12", "3007.4", "3008.0rc1"].map(version), [3; 3]);
    }
}
