//! `master store`.

use std::process::ExitCode;
use std::sync::Arc;

use super::{fail, print};
use crate::cluster;
use crate::config::Config;
use crate::daemon::SaltRelease;
use crate::host::user::User;
use crate::store::lock;

/// The subcommands of `master store`.
#[derive(clap::Subcommand)]
pub enum Command {
    /// Add the keys, minion data, tokens and jobs on this machine's disk to the database that `saltern: store` names
    Import,
    /// Write all that the database has to this machine's disk, in Salt's layout. The daemon must be stopped here
    Export,
}

pub fn run(command: &Command, config: &Arc<Config>) -> ExitCode {
    let run = || {
        User::to_become(&config.user)?.as_ref().map(User::assume).transpose()?;
        let release = SaltRelease::detect(config);
        let layout = release.layout();
        match command {
            Command::Import => cluster::import(config, layout),
            Command::Export if lock::is_held(&config.cachedir) => {
                Err("the daemon is running on this cachedir; stop it first".into())
            }
            Command::Export => cluster::export(config, layout).map(|()| {
                let keys = config.pki_dir.display();
                let cache = config.cachedir.display();
                format!(
                    "Exported the store to {keys} and {cache}, as Salt {release} keeps them. \
                     For another release, set `saltern: salt_version` and export again."
                )
            }),
        }
    };
    run()
        .and_then(|report| print(&format!("{report}\n")))
        .map_or_else(|problem| fail(problem, 1), |()| ExitCode::SUCCESS)
}
