//! Prints a job's returns, and works out the exit status.

use std::io::IsTerminal;
use std::process::ExitCode;

use super::{Arguments, no_return};
use crate::cli::function_docs::FunctionDocs;
use crate::cli::print;
use crate::client::{Answer, Started};
use crate::config::Config;
use crate::document::{Document, Part, Spool};
use crate::jobs::gather::no_response;
use crate::model::MinionId;
use crate::model::pack::Verbatim;
use crate::model::text::sanitize;
use crate::output::Format;
use crate::store::syndics::SyndicMarks;

const RULE: &str = "-------------------------------------------\n";
const BAR_WIDTH: usize = 40;

/// The returns of one job so far, and what has been printed of them.
pub struct Report<'r> {
    arguments: &'r Arguments,
    config: &'r Config,
    docs: Option<FunctionDocs>,
    /// The returns so far, with `--static`.
    held: Vec<(String, Document)>,
    spool: Spool,
    held_format: Option<Format>,
    expected: usize,
    returned: usize,
    failed: Vec<String>,
    not_connected: Vec<String>,
    not_responding: Vec<String>,
    /// Those that `--failhard` kept from being sent the job or waited for.
    abandoned: Vec<String>,
    highest_code: u8,
}

impl<'r> Report<'r> {
    pub fn new(arguments: &'r Arguments, config: &'r Config) -> Self {
        Report {
            arguments,
            config,
            docs: (arguments.function.as_deref() == Some("sys.doc")).then(FunctionDocs::default),
            held: Vec::new(),
            spool: Spool::temporary(),
            held_format: None,
            expected: 0,
            returned: 0,
            failed: Vec::new(),
            not_connected: Vec::new(),
            not_responding: Vec::new(),
            abandoned: Vec::new(),
            highest_code: 0,
        }
    }

    pub fn begin(&mut self, started: &Started) -> Result<(), String> {
        self.expected += started.minions;
        if self.arguments.is_static {
            Ok(())
        } else if self.arguments.verbose {
            let title = format!("Executing job with jid {}", started.jid);
            print(&format!("{title}\n{}\n\n", "-".repeat(title.len())))
        } else if self.arguments.show_jid || self.config.display.show_jid {
            print(&format!("jid: {}\n", started.jid))
        } else {
            Ok(())
        }
    }

    pub fn add(&mut self, answer: &Answer<'_>) -> Result<(), String> {
        let Some(data) = answer.data else { return self.add_silent(answer) };
        let id = answer.id;
        let result = answer.result();
        let code = answer.code();
        self.returned += 1;
        self.highest_code = self.highest_code.max(code);
        self.failed.extend((code != 0).then(|| id.to_owned()));
        let format = data.str("out").and_then(Format::named);
        if let Some(docs) = &mut self.docs {
            docs.add(id, result);
        } else if self.arguments.is_static {
            self.held.push((id.to_owned(), self.spool.keep(Part::of(Verbatim(result.raw())))?));
            self.held_format = self.held_format.or(format);
        } else if self.arguments.progress {
            self.show_progress();
        } else {
            return self.show(&Document::map([(id, Document::of(Verbatim(result.raw())))]), format, code != 0);
        }
        Ok(())
    }

    /// For the summary alone.
    pub fn count_silent(&mut self, answer: &Answer<'_>) {
        let silent = if answer.is_disconnected { &mut self.not_connected } else { &mut self.not_responding };
        silent.push(answer.id.into());
    }

    pub fn count_abandoned(&mut self, ids: Vec<String>) {
        self.abandoned = ids;
    }

    fn add_silent(&mut self, answer: &Answer<'_>) -> Result<(), String> {
        // A syndic has a key, and so is matched by targets, but returns nothing itself.
        let is_syndic = |id| SyndicMarks::new(self.config).standing(&id).is_some();
        if !answer.is_disconnected && !answer.is_from_below && MinionId::new(answer.id).is_ok_and(is_syndic) {
            return Ok(());
        }
        self.count_silent(answer);
        let Arguments { hide_timeout, show_timeout, is_static, progress, .. } = *self.arguments;
        if hide_timeout || !(show_timeout || self.config.display.show_timeout) {
            return Ok(());
        }
        self.highest_code = self.highest_code.max(1);
        let text = if answer.is_disconnected {
            "Minion did not return. [Not connected]".into()
        } else {
            no_response(answer.jid)
        };
        if self.docs.is_some() || is_static || progress {
            tracing::warn!("{} did not return", sanitize(answer.id));
            return Ok(());
        }
        self.show(&Document::map([(answer.id, Document::of(text))]), None, true)
    }

    pub fn finish(mut self) -> Result<ExitCode, String> {
        let Arguments { is_static, progress, summary, batch, output, .. } = self.arguments;
        if let Some(docs) = &self.docs {
            return docs.print(output, self.config).map(|()| ExitCode::SUCCESS);
        }
        if *is_static {
            let held = Document::map(std::mem::take(&mut self.held));
            self.show(&held, self.held_format, false)?;
        }
        if *progress || (*summary || self.config.display.cli_summary) && output.out.is_none() && !is_static {
            print(&self.summary())?;
        }
        // Salt's statuses: these two modes do not look at the minions' codes, and a batch run passes them on.
        Ok(match self.highest_code {
            _ if self.expected + self.returned == 0 => no_return(),
            _ if *is_static || *progress => ExitCode::SUCCESS,
            code if code == 0 || batch.is_some() => ExitCode::from(code),
            _ => {
                eprintln!("ERROR: Minions returned with non-zero exit code");
                ExitCode::FAILURE
            }
        })
    }

    fn show(&self, by_minion: &Document, format: Option<Format>, has_failed: bool) -> Result<(), String> {
        // A minion cannot hide its return.
        let format = format.filter(|format| *format != Format::Quiet).unwrap_or(Format::Nested);
        self.arguments.output.stream(self.config, by_minion, format, has_failed)
    }

    fn show_progress(&self) {
        if std::io::stderr().is_terminal() {
            let returned = self.returned;
            let expected = self.expected.max(self.returned);
            eprint!("\r|{:BAR_WIDTH$}| {returned}/{expected} returned", "#".repeat(BAR_WIDTH * returned / expected));
        }
    }

    fn summary(&self) -> String {
        let returned = self.returned;
        let failed = self.failed.len();
        let silent = self.not_connected.len() + self.not_responding.len() + self.abandoned.len();
        let mut text = format!(
            "\n\n{RULE}Summary\n{RULE}# of minions targeted: {}\n# of minions returned: {returned}\n\
            # of minions that did not return: {silent}\n# of minions with errors: {failed}\n",
            returned + silent
        );
        let lists = [
            ("not connected", &self.not_connected),
            ("not responding", &self.not_responding),
            ("left out by failhard", &self.abandoned),
            ("with failures", &self.failed),
        ];
        for (label, ids) in lists.iter().filter(|(_, ids)| self.arguments.verbose && !ids.is_empty()) {
            text += &format!("Minions {label}: {}\n", sanitize(&ids.join(" ")));
        }
        text + RULE
    }
}
