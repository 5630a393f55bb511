//! `master secret ...`: encrypting, listing and rotating secrets, without `gpg` and without the daemon.

use std::io::{IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use zeroize::Zeroizing;

use super::inspecting::{Out, counted, inspector, progress_of, warn};
use crate::config::{Config, Limits};
use crate::host::gpg_home::GpgHome;
use crate::inspect::Given;
use crate::inspect::secrets::{self, Listed, Rekeyed};
use crate::model::pack::Map;
use crate::model::text::sanitize;
use crate::model::{Value, json};
use crate::render::gpg::{self, Recipient};
use crate::source::{Checkout, Snapshot};
use crate::yaml;

/// The arguments of `master secret`.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Take the keys from this GnuPG home, and read no configuration [default: gpg_keydir in the configuration]
    #[arg(long, value_name = "DIR", global = true)]
    gpg_keydir: Option<PathBuf>,
    #[arg(long, visible_alias = "output", value_name = "FORMAT", default_value = "text", global = true)]
    out: Out,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Encrypt standard input to the master's keys, and print the message
    Encrypt {
        /// Print it as the value of this key, ready to paste into an SLS
        #[arg(long, value_name = "KEY")]
        yaml: Option<String>,
        /// Encrypt to the keys in this file, as `gpg --export` writes it. That needs no master
        #[arg(long, value_name = "FILE", conflicts_with = "to")]
        public_key: Option<PathBuf>,
        /// Encrypt to only this key of the key ring: its id, its fingerprint, or a part of its name
        #[arg(long, value_name = "KEY")]
        to: Option<String>,
    },
    /// List each secret with its recipients. Exits 1 if the key ring does not open them all
    List {
        /// Look in this directory [default: the pillar that is served]
        #[arg(long, value_name = "PATH")]
        dir: Option<PathBuf>,
    },
    /// Encrypt every secret of a working copy to another key. It changes all files or none
    Rekey {
        #[arg(long, value_name = "PATH")]
        dir: PathBuf,
        /// A key of the key ring by its id, its fingerprint or a part of its name, or a file with a public key
        #[arg(long, value_name = "KEY")]
        to: String,
    },
}

pub fn run(arguments: &Arguments, config_path: Option<&Path>) -> ExitCode {
    let status = match &arguments.command {
        Command::Encrypt { yaml, public_key, to } => {
            let home = || Ok::<_, String>(arguments.keys(config_path)?.0);
            let recipients = match (public_key, to) {
                (Some(file), _) => secrets::keys_in_file(file),
                (_, Some(name)) => home().and_then(|home| secrets::key_called(&home, name)),
                _ => home().and_then(|home| secrets::keys_of_master(&home)),
            };
            recipients.and_then(|recipients| encrypt(&recipients, yaml.as_deref(), arguments.out))
        }
        Command::List { dir } => list(dir.as_deref(), arguments, config_path),
        Command::Rekey { dir, to } => rekey(dir, to, arguments, config_path),
    };
    status.map_or_else(|problem| super::fail(problem, super::USAGE), ExitCode::from)
}

impl Arguments {
    fn keys(&self, config_path: Option<&Path>) -> Result<(GpgHome, Limits), String> {
        if let Some(directory) = &self.gpg_keydir {
            return Ok((GpgHome::new(directory.clone(), None), Limits::default()));
        }
        let config = load(config_path)?;
        Ok((GpgHome::of(&config), config.limits))
    }
}

fn load(config_path: Option<&Path>) -> Result<Config, String> {
    super::for_command(config_path).map_err(|faults| faults.to_string())
}

fn encrypt(recipients: &[Recipient], yaml_key: Option<&str>, out: Out) -> Result<u8, String> {
    let message = gpg::encrypt(recipients, &read_secret()?)?;
    let block = yaml_key.map(|key| {
        let is_plain = key.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c)) && yaml::resolves_to_text(key);
        let quoted = || json::dump(Value::Str(key), json::Style::default()).unwrap_or_default();
        let lines = message.lines().map(|line| if line.is_empty() { "\n".into() } else { format!("  {line}\n") });
        format!("{}: |\n{}", if is_plain { key.to_owned() } else { quoted() }, lines.collect::<String>())
    });
    let ids: Vec<_> = recipients.iter().map(Recipient::id).collect();
    let as_json =
        || Map::new().with("message", &message).with("recipients", &ids[..]).with_some("yaml", block.as_ref());
    out.print(|| block.clone().unwrap_or_else(|| message.clone()), as_json).map(|()| 0)
}

/// From a terminal, one line that is not echoed.
fn read_secret() -> Result<Zeroizing<Vec<u8>>, String> {
    let limit = Limits::default().secret_bytes;
    let mut secret = Zeroizing::new(Vec::new());
    let read = match std::io::stdin().is_terminal() {
        true => rpassword::prompt_password("Secret: ").map(|line| *secret = line.into_bytes()),
        false => std::io::stdin().take(limit as u64 + 1).read_to_end(&mut secret).map(drop),
    };
    read.map_err(|error| format!("cannot read the secret: {error}"))?;
    match secret.len() {
        0 => Err(gpg::Error::Empty.to_string()),
        length if length > limit => Err(gpg::Error::TooLarge { limit }.to_string()),
        _ => Ok(secret),
    }
}

fn list(dir: Option<&Path>, arguments: &Arguments, config_path: Option<&Path>) -> Result<u8, String> {
    let (home, limits) = arguments.keys(config_path)?;
    let ring = home.key_ring();
    let (trees, unsearched): (Vec<Arc<dyn Snapshot>>, _) = match dir {
        Some(dir) => (vec![Checkout::open(dir, &limits)?.tree(Path::new(""))], Vec::new()),
        None => {
            let inspector = inspector(Arc::new(load(config_path)?), Given::default(), false)?;
            (inspector.served_trees(warn)?, inspector.unsearchable_sources())
        }
    };
    ring.problems().iter().for_each(|problem| warn(problem));
    let mut all = Vec::new();
    for tree in trees {
        all.extend(secrets::list(&*tree, &ring, &limits, &progress_of("Read", "files"), &warn)?);
    }
    let closed = all.iter().filter(|secret| secret.problem.is_some()).count();
    let line = |Listed { place, recipients, problem }: &Listed| {
        let source = place.source.as_ref().map(|source| format!(" ({})", sanitize(source))).unwrap_or_default();
        let verdict =
            problem.as_ref().map_or("opens".into(), |problem| format!("DOES NOT OPEN: {}", sanitize(problem)));
        format!(
            "{place}{source}  {}  {verdict}\n",
            if recipients.is_empty() { "-".into() } else { recipients.join(",") }
        )
    };
    let as_text = || {
        let total = format!("{}; the key ring opens {}.\n", counted(all.len(), "secret"), all.len() - closed);
        let unsearched = unsearched.iter().map(|source| format!("NOT SEARCHED: {}\n", sanitize(source)));
        all.iter().map(line).chain(unsearched).chain([total]).collect()
    };
    let entry = |secret: &Listed| {
        let map = Map::new().with_fields(&secret.place).with("recipients", &secret.recipients[..]);
        map.with("opens", secret.problem.is_none()).with("cause", &secret.problem)
    };
    let as_json =
        || Map::new().with("secrets", &Vec::from_iter(all.iter().map(entry))[..]).with("not_searched", &unsearched[..]);
    arguments.out.print(as_text, as_json)?;
    Ok((closed > 0).into())
}

fn rekey(dir: &Path, to: &str, arguments: &Arguments, config_path: Option<&Path>) -> Result<u8, String> {
    let (home, limits) = arguments.keys(config_path)?;
    let ring = home.key_ring();
    let recipients =
        if Path::new(to).is_file() { secrets::keys_in_file(to.as_ref()) } else { secrets::key_called(&home, to) }?;
    let ids: Vec<_> = recipients.iter().map(Recipient::id).collect();
    let checkout = Checkout::open(dir, &limits)?;
    let Rekeyed { files, secrets, kept } =
        secrets::rekey(&checkout, &ring, &recipients, &limits, &progress_of("Read", "files"), &warn)?;
    if !ring.ids().iter().any(|id| ids.contains(id)) {
        warn("this key ring lacks the secret half of that key; give it to the master before these files are served");
    }
    let as_text = || {
        let keys = Vec::from_iter(recipients.iter().map(Recipient::to_string)).join(" and ");
        let [secrets, files] = [counted(secrets, "secret"), counted(files.len(), "file")];
        format!("Encrypted {secrets} in {files} to {}; {kept} had only that key already.\n", sanitize(&keys))
    };
    let as_json = || {
        let map = Map::new().with("recipients", &ids[..]).with("files", &files[..]);
        map.with("rekeyed", secrets as u64).with("unchanged", kept as u64)
    };
    arguments.out.print(as_text, as_json).map(|()| 0)
}
