//! Who may publish and call runners: whoever can read the root key in `cachedir`.

use super::keys::Error;
use crate::config::Config;
use crate::model::{Fields, Secret};
use crate::store::operator::RootKeyFile;
use crate::wire::crypto::{SharedKey, same_secret};

pub struct Access {
    root_key: Secret,
}

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("external authentication (eauth, token) is not supported")]
    External,
    #[error("it lacks the root key")]
    WrongKey,
}

impl Access {
    /// Writes a new root key; Salt's tools read the file again when they are refused.
    pub fn open(config: &Config) -> Result<Self, Error> {
        let root_key = SharedKey::random()?.text();
        RootKeyFile::new(&config.cachedir, &config.user).write(&root_key)?;
        Ok(Access { root_key })
    }

    pub fn check(&self, load: &Fields<'_>) -> Result<(), Refusal> {
        // Such a request asks for that user's rights, whatever key comes with it.
        let given = |name| load.get(name).or_else(|| load.get("kwargs")?.get(name)).is_some();
        if given("eauth") || given("token") {
            return Err(Refusal::External);
        }
        let offered = load.bytes("key").unwrap_or_default();
        if same_secret(offered, self.root_key.expose()) { Ok(()) } else { Err(Refusal::WrongKey) }
    }
}
