//! `master key`: what `salt-key` does.

mod events;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use self::events::KeyEventPublisher;
use super::{fail, print};
use crate::cli::inspecting::warn;
use crate::client;
use crate::cluster;
use crate::config::Config;
use crate::host::user::User;
use crate::keys::admin::{Action, KeyAdmin, Listing, Status};
use crate::keys::signing;
use crate::keys::signing::SignatureOrder;
use crate::model::text::sanitize;
use crate::model::{Arena, Value};
use crate::output::{self, Format};
use crate::store::Stores;

/// The arguments of `master key`.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    task: Task,
    /// With -a, also rejected keys; with -r, also accepted ones
    #[arg(long)]
    include_all: bool,
    /// With -r, also accepted keys
    #[arg(long)]
    include_accepted: bool,
    /// With -a, also rejected keys
    #[arg(long)]
    include_rejected: bool,
    /// With -a or -r, also denied keys
    #[arg(long)]
    include_denied: bool,
    /// Do not ask before changing keys
    #[arg(short, long)]
    yes: bool,
    /// With -d or -r, keep the minions' cached data
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_value = "false", default_missing_value = "true")]
    #[arg(action = clap::ArgAction::Set, value_parser = clap::builder::BoolishValueParser::new())]
    preserve_minions: bool,
    /// Print nothing about keys that are changed; needs -y
    #[arg(short, long, requires = "yes")]
    quiet: bool,
    #[command(flatten)]
    making: Making,
    #[command(flatten)]
    output: output::Options,
}

#[derive(clap::Args)]
struct Making {
    /// Where --gen-keys writes
    #[arg(long, value_name = "DIR", default_value = ".")]
    gen_keys_dir: PathBuf,
    /// The size of a new key [default: keysize]
    #[arg(long, value_name = "BITS", value_parser = clap::value_parser!(u32).range(2048..=16384))]
    keysize: Option<u32>,
    /// The key that --gen-signature signs with [default: master_sign.pem]
    #[arg(long = "priv", value_name = "FILE")]
    private: Option<PathBuf>,
    /// The key that --gen-signature signs [default: master.pub]
    #[arg(long = "pub", value_name = "FILE")]
    public: Option<PathBuf>,
    /// Where --gen-signature writes [default: pki_dir]
    #[arg(long, value_name = "DIR")]
    signature_path: Option<PathBuf>,
    /// With --gen-signature, make the signing key pair if there is none
    #[arg(long)]
    auto_create: bool,
}

/// Each GLOB may be several, separated by commas.
#[derive(clap::Args)]
#[group(multiple = false)]
struct Task {
    /// List all keys (the default)
    #[arg(short = 'L', long)]
    list_all: bool,
    /// List the keys that are accepted, unaccepted (or pre), rejected or denied, or all
    #[arg(short, long, value_name = "STATUS", value_parser = statuses)]
    list: Option<&'static [Status]>,
    /// Accept pending keys
    #[arg(short, long, value_name = "GLOB")]
    accept: Option<String>,
    /// Accept all pending keys
    #[arg(short = 'A', long)]
    accept_all: bool,
    /// Reject pending keys
    #[arg(short, long, value_name = "GLOB")]
    reject: Option<String>,
    /// Reject all pending keys
    #[arg(short = 'R', long)]
    reject_all: bool,
    /// Delete keys of any status
    #[arg(short, long, value_name = "GLOB")]
    delete: Option<String>,
    /// Delete all keys
    #[arg(short = 'D', long)]
    delete_all: bool,
    /// Show fingerprints
    #[arg(short, long, value_name = "GLOB")]
    finger: Option<String>,
    /// Show all fingerprints
    #[arg(short = 'F', long)]
    finger_all: bool,
    /// Show public keys
    #[arg(short, long, value_name = "GLOB")]
    print: Option<String>,
    /// Show all public keys
    #[arg(short = 'P', long)]
    print_all: bool,
    /// Make the key pair NAME.pem and NAME.pub
    #[arg(long, value_name = "NAME")]
    gen_keys: Option<String>,
    /// Sign the master's public key, for master_use_pubkey_signature
    #[arg(long)]
    gen_signature: bool,
}

pub fn run(arguments: &Arguments, config: &Arc<Config>) -> ExitCode {
    // Such a pair is for some other machine, so it belongs to whoever asks.
    if let Some(name) = &arguments.task.gen_keys {
        return arguments.make_pair(config, name).unwrap_or_else(|problem| fail(problem, 1));
    }
    let operator = client::operator();
    let user = User::to_become(&config.user).and_then(|user| user.as_ref().map(User::assume).transpose());
    user.and_then(|_| arguments.run(config, &operator)).unwrap_or_else(|problem| fail(problem, 1))
}

/// Without the cluster's database, keys can be shown but not changed.
fn open_stores(config: &Arc<Config>, is_for_change: bool) -> Result<Stores, String> {
    match cluster::stores_for_key_command(config) {
        Err(problem) if !is_for_change => {
            warn(&format!("these keys may be out of date: {problem}"));
            Ok(Stores::local(config))
        }
        outcome => outcome,
    }
}

impl Arguments {
    fn run(&self, config: &Arc<Config>, operator: &str) -> Result<ExitCode, String> {
        if self.task.gen_signature {
            return self.sign_master_key(config);
        }
        let task = &self.task;
        let arena = Arena::default();
        let globs = |given: &Option<String>, all: bool| given.clone().or(all.then(|| "*".into()));
        let changes = [
            (Action::Accept, globs(&task.accept, task.accept_all)),
            (Action::Reject, globs(&task.reject, task.reject_all)),
            (Action::Delete, globs(&task.delete, task.delete_all)),
        ];
        let change = changes.into_iter().find_map(|(action, globs)| Some((action, globs?)));
        let admin = KeyAdmin::new(config, open_stores(config, change.is_some())?);
        if let Some((action, globs)) = change {
            return self.change(config, &admin, operator, action, &globs);
        }
        let sections = globs(&task.finger, task.finger_all).map(|globs| admin.fingerprints(&globs));
        if let Some(sections) = sections.or_else(|| globs(&task.print, task.print_all).map(|globs| admin.texts(&globs)))
        {
            let sections = sections.map_err(|error| error.to_string())?;
            let section = |prints: &[(String, String)]| {
                arena.dict(prints.iter().map(|(name, print)| (arena.str(name), arena.str(print))))
            };
            self.show(
                config,
                arena.dict(sections.iter().map(|(name, prints)| (*name, section(prints).into()))).into(),
            )?;
        } else {
            self.show_listing(
                config,
                &admin.list(task.list.unwrap_or(&Status::ALL)).map_err(|error| error.to_string())?,
            )?;
        }
        Ok(ExitCode::SUCCESS)
    }

    fn make_pair(&self, config: &Config, name: &str) -> Result<ExitCode, String> {
        let key =
            signing::make_pair(&self.making.gen_keys_dir, name, self.making.keysize.unwrap_or(config.keysize), None);
        let fingerprint =
            key.and_then(|key| KeyAdmin::new(config, Stores::local(config)).fingerprint(Some(key.public_pem().into())));
        let arena = Arena::default();
        self.show_result(config, &arena, arena.str(fingerprint.map_err(|error| error.to_string())?))
    }

    fn sign_master_key(&self, config: &Config) -> Result<ExitCode, String> {
        let making = &self.making;
        let order = SignatureOrder {
            private: making.private.as_deref(),
            public: making.public.as_deref(),
            folder: making.signature_path.as_deref(),
            create_with_bits: making.auto_create.then(|| making.keysize.unwrap_or(config.keysize)),
        };
        signing::store_signature(config, &order).map_err(|error| error.to_string())?;
        self.show_result(config, &Arena::default(), Value::Bool(true))
    }

    fn show_result<'a>(&self, config: &Config, arena: &'a Arena, result: Value<'a>) -> Result<ExitCode, String> {
        let result = arena.dict([("return", result)]);
        self.output.print(config, result.into(), Format::Nested).map(|()| ExitCode::SUCCESS)
    }

    fn change(
        &self,
        config: &Config,
        admin: &KeyAdmin<'_>,
        operator: &str,
        action: Action,
        globs: &str,
    ) -> Result<ExitCode, String> {
        let scope = action.scope(|status| self.includes(status));
        let listing = admin.matching(&scope, globs).map_err(|error| error.to_string())?;
        if listing.is_empty() {
            // Salt's words, which for a delete name fewer keys than it looks at.
            let kinds = in_words(if action == Action::Delete { &[] } else { &scope });
            print(&format!("The key glob '{}' does not match any {kinds} keys.\n", sanitize(globs)))?;
            return Ok(ExitCode::SUCCESS);
        }
        let done = format!("{}ed", action.name().trim_end_matches('e'));
        if !self.quiet {
            print(&format!("The following keys are going to be {done}:\n"))?;
            self.show_listing(config, &listing)?;
        }
        if !self.yes && !confirm(action != Action::Delete)? {
            return Ok(ExitCode::SUCCESS);
        }
        let mut herald = KeyEventPublisher::new(config, operator);
        let mut exit_code = ExitCode::SUCCESS;
        let mut report = String::new();
        for (status, id) in listing.iter().flat_map(|(status, ids)| ids.iter().map(move |id| (*status, id))) {
            if let Err(error) = admin.apply(action, status, id) {
                exit_code = fail(format!("the key of {id} was not {done}: {error}"), 1);
                continue;
            }
            report += &format!("Key for minion {} {done}.\n", sanitize(id.as_str()));
            herald.announce(action, id);
        }
        // Printing comes last, so that a closed pipe cannot leave the work half done.
        let finished = admin.finish(action, self.preserve_minions);
        print(if self.quiet { "" } else { &report })?;
        finished.map(|()| exit_code).map_err(|error| error.to_string())
    }

    fn includes(&self, status: Status) -> bool {
        match status {
            Status::Accepted => self.include_accepted || self.include_all,
            Status::Rejected => self.include_rejected || self.include_all,
            Status::Denied => self.include_denied,
            Status::Pending => true,
        }
    }

    fn show_listing(&self, config: &Config, listing: &Listing) -> Result<(), String> {
        let arena = Arena::default();
        let sections =
            listing.iter().map(|(status, ids)| (status.directory(), arena.list(ids.iter().map(|id| id.as_str()))));
        self.show(config, arena.dict(sections).into())
    }

    fn show(&self, config: &Config, sections: Value<'_>) -> Result<(), String> {
        self.output.print(config, sections, Format::Key)
    }
}

/// Salt goes by the first letters.
fn statuses(word: &str) -> Result<&'static [Status], &'static str> {
    let known: [(&str, &[Status]); 6] = [
        ("acc", &[Status::Accepted]),
        ("pre", &[Status::Pending]),
        ("un", &[Status::Pending]),
        ("rej", &[Status::Rejected]),
        ("den", &[Status::Denied]),
        ("all", &Status::ALL),
    ];
    let found = known.into_iter().find(|(start, _)| word.starts_with(start));
    found.map(|(_, statuses)| statuses).ok_or("it must be accepted, unaccepted, pre, rejected, denied or all")
}

fn in_words(scope: &[Status]) -> String {
    let others = [(Status::Accepted, "accepted"), (Status::Rejected, "rejected"), (Status::Denied, "denied")];
    let others: Vec<_> = others.iter().filter(|(status, _)| scope.contains(status)).map(|(_, word)| *word).collect();
    match others.split_last() {
        Some((last, earlier)) => format!("{} or {last}", [&["unaccepted"], earlier].concat().join(", ")),
        None => "unaccepted".into(),
    }
}

fn confirm(by_default: bool) -> Result<bool, String> {
    print(if by_default { "Proceed? [n/Y] " } else { "Proceed? [N/y] " })?;
    let answer = std::io::stdin().lines().next().and_then(Result::ok);
    let answer = answer.ok_or("there was no answer, so nothing was changed; -y answers yes")?;
    Ok(if answer.trim().is_empty() { by_default } else { answer.trim().starts_with(['y', 'Y']) })
}
