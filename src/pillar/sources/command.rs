//! `ext_pillar: cmd_yaml` and `cmd_json`: the mapping that a command prints.

use super::Sources;
use crate::model::text::{is_space, shorten, without_bom};
use crate::model::{Dict, MinionId, json};
use crate::render::Failure;
use crate::sls::program::{Program, shell_by_default, split_words, through_shell};
use crate::yaml::{self, Dialect};

/// What the command prints.
#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Yaml,
    Json,
}

impl<'a> Sources<'_, '_, 'a> {
    pub(super) fn command(&self, format: Format, command: &str) -> Result<&'a Dict<'a>, Failure> {
        let run = self.run;
        let is_json = format == Format::Json;
        let failure = |cause| self.in_configuration("command", cause);
        let line = with_id(command, &run.request.id).map_err(failure)?;
        // Salt gives only `cmd_yaml` a shell, and lets only it write to standard error.
        let words = match is_json && !shell_by_default(run.config) {
            true => split_words(&line).map_err(failure)?,
            false => through_shell(None, &line),
        };
        let finished = Program { words, merge_stderr: is_json, ..Program::default() }.run(run).map_err(failure)?;
        let stdout = run.arena.text(&String::from_utf8_lossy(&finished.stdout));
        let stdout = without_bom(stdout).trim_end_matches(is_space);
        let name = shorten(command.split_whitespace().find(|word| !word.contains('=')).unwrap_or_default());
        let fail = |problem: String, output: &[u8]| {
            let said = String::from_utf8_lossy(output).trim().lines().next_back().map(str::to_owned);
            Failure { said, ..failure(format!("'{name}' {problem}")) }
        };
        if !finished.status.success() {
            let output = if is_json { &finished.stdout } else { &finished.stderr };
            return Err(fail(format!("ended with {}", finished.status), output));
        }
        let parsed = match format {
            Format::Json => json::parse(run.arena, stdout).map_err(|error| ("JSON", error.offset, error.to_string())),
            Format::Yaml => {
                yaml::load(run.arena, stdout, Dialect::Plain).map_err(|error| ("YAML", error.offset, error.problem))
            }
        };
        let problem = match parsed {
            _ if stdout.is_empty() => "printed nothing; for no data it must print {}".into(),
            Ok(data) => match data.as_dict() {
                Some(data) => return Ok(data),
                None => format!("printed a {}, not a mapping", data.type_name()),
            },
            Err((format, offset, problem)) => {
                let line = stdout.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1;
                format!("printed bad {format} on line {line}: {problem}")
            }
        };
        Err(fail(problem, &finished.stderr))
    }
}

/// The place of `%s` may be within any kind of quotes, so no quoting is right everywhere. Only an id that needs none
/// is put there.
fn with_id(command: &str, id: &MinionId) -> Result<String, String> {
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    let is_plain = id.as_str().starts_with(is_word) && id.as_str().chars().all(|c| is_word(c) || ".-@:+".contains(c));
    if command.contains("%s") && !is_plain {
        return Err(format!(
            "the minion id '{id}' is not safe in a command: it may hold only letters, digits, '_', and after its start '.-@:+'"
        ));
    }
    Ok(command.replace("%s", id.as_str()))
}
