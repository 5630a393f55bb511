//! Runs a command for a function or a source, in the surroundings that Salt gives one.

use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use rustix::fs::{Access, access};

use super::location::checkouts;
use super::run::Run;
use crate::config::Config;
use crate::exec::lane;
use crate::host::child::{self, Finished, Terms};
use crate::model::budget::{self, Abort};
use crate::model::text::{WITHOUT_MASTER, shorten};

const LOCALE_VARIABLES: &str = "LC_CTYPE LC_NUMERIC LC_TIME LC_COLLATE LC_MONETARY LC_MESSAGES LC_PAPER LC_NAME \
    LC_ADDRESS LC_TELEPHONE LC_MEASUREMENT LC_IDENTIFICATION LANGUAGE";

/// A command with its input, environment and time limit.
#[derive(Default)]
pub struct Program<'p> {
    pub words: Vec<String>,
    pub cwd: Option<&'p str>,
    pub stdin: Option<&'p [u8]>,
    pub env: Vec<(String, String)>,
    pub clean_env: bool,
    pub keep_locale: bool,
    pub merge_stderr: bool,
    pub timeout: Option<Duration>,
}

impl Program<'_> {
    /// No message repeats more of the command than the program's name; the rest may hold a password.
    pub fn run(&self, run: &Run<'_>) -> Result<Finished, String> {
        let config = run.config;
        if config.detached.is_some() {
            return Err(format!("what a command prints {WITHOUT_MASTER}"));
        }
        let (name, arguments) = self.words.split_first().ok_or("the command is empty")?;
        let checkouts = checkouts(config);
        let texts = self.words.iter().chain(self.env.iter().map(|(_, value)| value)).map(String::as_str);
        if texts.chain(self.cwd).any(|text| text.contains(&checkouts)) {
            return Err(format!(
                "the command names a path in {checkouts}, but git remotes have no checkout there; \
                 read the file with file.read and pass it as stdin"
            ));
        }
        let mut command = Command::new(run.with_paths_here(name));
        command.args(arguments.iter().map(|word| run.with_paths_here(word))).current_dir(self.directory()?);
        if self.clean_env {
            command.env_clear();
        }
        command.env_remove("NOTIFY_SOCKET");
        command.envs(LOCALE_VARIABLES.split(' ').filter(|_| !self.keep_locale).map(|name| (name, "C")));
        command.envs(self.env.iter().map(|(name, value)| (name, value)));

        budget::spend(10_000);
        let own_timeout = self.timeout.filter(|&timeout| timeout < budget::time_left());
        let time = own_timeout.unwrap_or_else(budget::time_left);
        let output_bytes = config.limits.render_output_bytes;
        let terms = Terms { stdin: self.stdin, merge_stderr: self.merge_stderr, time, output_bytes };
        let wait = lane::step_aside(time);
        let finished = child::run(command, &terms);
        if let (Some(mut wait), Ok(finished)) = (wait, &finished) {
            wait.answer_bytes = finished.stdout.len() + finished.stderr.len();
        }
        finished.map_err(|error| match (error, own_timeout) {
            (child::Error::Io(error), _) => format!("cannot run '{}': {error}", shorten(name)),
            (child::Error::Time, Some(timeout)) => format!("the command was killed after its timeout of {timeout:?}"),
            (child::Error::Time, None) => format!("the command was killed: {}", out_of_time(config)),
            (child::Error::Output, _) => format!("the command was killed: {}", Abort::Output(output_bytes)),
        })
    }

    fn directory(&self) -> Result<PathBuf, String> {
        match self.cwd {
            Some(cwd) if cwd.starts_with('/') && Path::new(cwd).is_dir() => Ok(cwd.into()),
            Some(cwd) => Err(format!("the cwd '{}' is not the absolute path of a directory", shorten(cwd))),
            None => {
                let is_usable =
                    |home: &PathBuf| home.is_dir() && access(home, Access::READ_OK | Access::EXEC_OK).is_ok();
                Ok(std::env::home_dir().filter(is_usable).unwrap_or("/".into()))
            }
        }
    }
}

pub fn out_of_time(config: &Config) -> Abort {
    Abort::Time(config.limits.render_seconds.as_secs())
}

/// Negative for a signal, as in Python.
pub fn exit_code(finished: &Finished) -> i64 {
    finished.status.code().or(finished.status.signal().map(|signal| -signal)).unwrap_or(1).into()
}

/// Whether a command goes through a shell when its caller does not say.
pub fn shell_by_default(config: &Config) -> bool {
    config.opts().get("cmd_safe").is_some_and(|safe| !safe.is_truthy())
}

pub fn through_shell(shell: Option<&str>, line: &str) -> Vec<String> {
    let shell = shell.map(str::to_owned).or_else(|| std::env::var("SHELL").ok()).filter(|shell| !shell.is_empty());
    vec![shell.unwrap_or("/bin/sh".into()), "-c".into(), line.into()]
}

/// Python's `shlex.split`: quotes and backslashes count, and nothing else does.
pub fn split_words(line: &str) -> Result<Vec<String>, String> {
    let mut words = Vec::new();
    let mut word = None::<String>;
    let mut quote = None;
    let mut chars = line.chars();
    budget::take(line.len());
    while let Some(c) = chars.next() {
        if quote.is_none() && " \t\r\n".contains(c) {
            budget::take(size_of::<String>());
            words.extend(word.take());
            continue;
        }
        let word = word.get_or_insert_default();
        match (quote, c) {
            (None, '\'' | '"') => quote = Some(c),
            (Some(open), _) if open == c => quote = None,
            (None | Some('"'), '\\') => {
                let escaped = chars.next().ok_or("the command ends in a backslash")?;
                word.extend((quote.is_some() && !"\"\\".contains(escaped)).then_some('\\'));
                word.push(escaped);
            }
            _ => word.push(c),
        }
    }
    words.extend(word);
    if quote.is_some() { Err("a quote in the command is not closed".into()) } else { Ok(words) }
}

/// Where a program is, by `PATH` and then the usual directories.
pub fn which(name: &str) -> Option<String> {
    let mut path = std::env::var_os("PATH").unwrap_or_default();
    path.push(":/bin:/sbin:/usr/bin:/usr/sbin:/usr/local/bin:/usr/local/sbin");
    budget::spend(500);
    let own = name.contains('/').then(|| PathBuf::from(name));
    let folders = std::env::split_paths(&path).filter(|folder| !folder.as_os_str().is_empty());
    let mut candidates = own.into_iter().chain(folders.map(|folder| folder.join(name)));
    let found = candidates.find(|path| path.is_file() && access(path, Access::EXEC_OK).is_ok())?;
    found.into_os_string().into_string().ok()
}
