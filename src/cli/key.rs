//! `master key`: what `salt-key` does.

use std::process::ExitCode;

use super::{fail, print};
use crate::client::events::Sender;
use crate::config::Config;
use crate::host::user::User;
use crate::model::text::harmless;
use crate::model::{Arena, Value};
use crate::output::{self, Format};
use crate::services::keys::admin::{Action, KeyAdmin, Listing, Status};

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
    #[command(flatten)]
    output: output::Options,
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
}

pub fn run(arguments: &Arguments, config: &Config) -> ExitCode {
    let user = User::to_become(&config.user).and_then(|user| user.as_ref().map(User::assume).transpose());
    user.and_then(|_| arguments.run(config)).unwrap_or_else(|problem| fail(problem, 1))
}

impl Arguments {
    fn run(&self, config: &Config) -> Result<ExitCode, String> {
        let (task, admin, arena) = (&self.task, KeyAdmin::new(config), Arena::default());
        let globs = |given: &Option<String>, all: bool| given.clone().or(all.then(|| "*".into()));
        let changes = [
            (Action::Accept, globs(&task.accept, task.accept_all)),
            (Action::Reject, globs(&task.reject, task.reject_all)),
            (Action::Delete, globs(&task.delete, task.delete_all)),
        ];
        if let Some((action, globs)) = changes.into_iter().find_map(|(action, globs)| Some((action, globs?))) {
            return self.change(config, action, &globs);
        }
        if let Some(globs) = globs(&task.finger, task.finger_all) {
            let sections = admin.fingerprints(&globs).map_err(|error| error.to_string())?;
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

    fn change(&self, config: &Config, action: Action, globs: &str) -> Result<ExitCode, String> {
        let admin = KeyAdmin::new(config);
        let scope = action.scope(|status| self.includes(status));
        let listing = admin.matching(&scope, globs).map_err(|error| error.to_string())?;
        if listing.is_empty() {
            // Salt's words, which for a delete name fewer keys than it looks at.
            let kinds = in_words(if action == Action::Delete { &[] } else { &scope });
            print(&format!("The key glob '{}' does not match any {kinds} keys.\n", harmless(globs)))?;
            return Ok(ExitCode::SUCCESS);
        }
        let done = format!("{}ed", action.name().trim_end_matches('e'));
        print(&format!("The following keys are going to be {done}:\n"))?;
        self.show_listing(config, &listing)?;
        if !self.yes && !confirm(action != Action::Delete)? {
            return Ok(ExitCode::SUCCESS);
        }
        let (mut bus, mut exit_code, mut report) = (Sender::connect(config), ExitCode::SUCCESS, String::new());
        for (status, id) in listing.iter().flat_map(|(status, ids)| ids.iter().map(move |id| (*status, id))) {
            if let Err(error) = admin.apply(action, status, id) {
                exit_code = fail(format!("the key of {id} was not {done}: {error}"), 1);
                continue;
            }
            report += &format!("Key for minion {} {done}.\n", harmless(id.as_str()));
            let (tag, data) = action.event(id);
            if let Some(Err(error)) = bus.as_mut().map(|bus| bus.fire(tag, data)) {
                tracing::warn!("Could not announce the change on the event bus: {error}");
                bus = None;
            }
        }
        // Printing comes last, so that a closed pipe cannot leave the work half done.
        let finished = admin.finish(action);
        print(&report)?;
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
