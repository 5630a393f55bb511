//! What a `master pillar` command works from: the master on this machine, or a fleet's export.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tempfile::TempDir;

use crate::cli::inspecting::AsMinion;
use crate::config::Config;
use crate::daemon::logging;
use crate::host::python::sdb;
use crate::inspect::fleet_file::Fleet;
use crate::inspect::{Inspector, Proposal};
use crate::model::text::WITHOUT_MASTER;

/// The flags that choose the files, and what is known of the master.
#[derive(clap::Args, Default)]
pub struct Basis {
    /// Read this working copy in place of what is served [default with --fleet: .]
    #[arg(long, value_name = "PATH")]
    pub dir: Option<PathBuf>,
    /// What it stands in for: a remote's name, URL or 'BRANCH URL', or one of pillar_roots or a directory above them
    #[arg(long)]
    remote: Option<String>,
    /// Work from the output of `master fleet export`, with no configuration, cache or key. Implies --no-decrypt
    #[arg(long, value_name = "FILE")]
    pub fleet: Option<PathBuf>,
    /// Put a stand-in for each secret, which changes when its ciphertext does
    #[arg(long)]
    no_decrypt: bool,
}

/// The options before the command.
#[derive(Clone, Copy)]
pub struct Global<'g> {
    pub config_path: Option<&'g Path>,
    pub log_level: Option<&'g str>,
}

/// An inspector, with the files that it needs for as long as it lives.
pub struct Opened {
    pub inspector: Inspector,
    _folder: Option<TempDir>,
}

/// How a command differs from the usual.
#[derive(Default)]
pub struct Manner {
    pub show_secrets: bool,
    pub target: Option<String>,
    /// It does without a master if there is none, and takes every secret that does not open for a fault.
    pub is_lint: bool,
}

impl Basis {
    pub fn proposal<'b>(&'b self, revision: Option<&'b str>) -> Proposal<'b> {
        let dir = self.dir.as_deref().or(self.fleet.as_ref().map(|_| Path::new(".")));
        Proposal { dir, revision, remote: self.remote.as_deref() }
    }

    pub fn open(&self, global: Global<'_>, minion: &AsMinion, manner: Manner) -> Result<Opened, String> {
        let is_alone =
            manner.is_lint && self.dir.is_some() && global.config_path.is_none() && !Config::is_in_usual_place();
        let fleet = self.fleet.as_deref().map(Fleet::read).or_else(|| is_alone.then(Fleet::unknown)).transpose()?;
        let (mut config, key_ids, folder) = match fleet {
            Some(Fleet { config, key_ids, folder }) => (config, Some(key_ids), Some(folder)),
            None => {
                (Config::load_with(global.config_path, sdb::resolve).map_err(|faults| faults.to_string())?, None, None)
            }
        };
        config.pillar.gpg_decrypt_must_succeed |= manner.is_lint || self.no_decrypt || key_ids.is_some();
        logging::start(&config, global.log_level);
        let mut given = minion.given()?;
        given.target = manner.target;
        let inspector = match key_ids {
            Some(key_ids) => {
                let inspector = Inspector::new(Arc::new(config), given, true)?;
                let refuse = Arc::new(|name: &str, _: crate::model::Packed<'_>, _: crate::model::Packed<'_>| {
                    Err(format!("the result of {name} {WITHOUT_MASTER}"))
                });
                _ = inspector.evaluator.reading_runners.set(refuse);
                inspector.with_stand_ins(key_ids)
            }
            None => match crate::cli::inspecting::inspector(Arc::new(config), given, manner.show_secrets)? {
                inspector if self.no_decrypt => {
                    let key_ids = inspector.evaluator.gpg_home.key_ids()?;
                    inspector.with_stand_ins(Some(key_ids))
                }
                inspector => inspector,
            },
        };
        Ok(Opened { inspector, _folder: folder })
    }
}
