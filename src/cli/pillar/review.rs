//! The forms of `diff` and `lint` that are for a merge request: a comment in Markdown, and GitHub's annotations.

use std::path::Path;

use crate::cli::inspecting::{AsMinion, Out, labelled, naming};
use crate::model::MinionId;
use crate::model::pack::Map;
use crate::store::pillar_errors::Report;

/// GitHub takes a comment of 65,536 characters.
const MOST_COMMENT_BYTES: usize = 60_000;
/// Of faults at one place that differ from minion to minion, so many are shown.
const MOST_AT_ONE_PLACE: usize = 3;

/// The flags of the commands whose report a reviewer reads.
#[derive(clap::Args)]
pub struct Reviewing {
    #[command(flatten)]
    pub minion: AsMinion,
    /// Only the minions that this compound target means, such as 'web* and G@os:Debian'
    #[arg(long, conflicts_with = "grains")]
    pub target: Option<String>,
    #[arg(long, visible_alias = "output", value_name = "FORMAT", default_value = "text")]
    out: Format,
    /// Do not mask decrypted values
    #[arg(long)]
    pub show_secrets: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    /// For a comment on a merge request
    Markdown,
    /// For annotations in GitHub Actions
    Github,
}

/// A fault, with the minions that have it.
pub type Fault<'r> = (&'r Report, &'r [MinionId]);

/// A report, in the parts that each format arranges.
pub struct Review<'r> {
    /// Lines of text, in which those of a change start with two spaces and a sign.
    pub changes: String,
    pub warnings: Vec<Fault<'r>>,
    pub errors: Vec<Fault<'r>>,
    /// Plain sentences, of which the last sums up.
    pub summary: String,
}

/// One fault to show, with the lines that go below it.
struct Shown<'r> {
    label: &'static str,
    report: &'r Report,
    below: String,
}

impl Reviewing {
    pub fn print(&self, review: &Review<'_>, as_json: impl FnOnce() -> Map) -> Result<(), String> {
        let text = match self.out {
            Format::Json => return Out::Json.print(String::new, as_json),
            Format::Text => format!("{}{}{}", review.changes, review.faults_as_text(), review.summary),
            Format::Markdown => review.as_markdown(),
            Format::Github => review.as_annotations(),
        };
        crate::cli::print(&text)
    }
}

impl<'r> Review<'r> {
    fn shown(&self) -> Vec<Shown<'r>> {
        let mut shown = Vec::new();
        for (label, faults) in [("warning", &self.warnings), ("error", &self.errors)] {
            for at_one_place in faults.chunk_by(|(a, _), (b, _)| a.place.line.is_some() && a.place == b.place) {
                let (first, rest) = at_one_place.split_at(at_one_place.len().min(MOST_AT_ONE_PLACE));
                let below = |ids: &[MinionId]| {
                    if ids.is_empty() { String::new() } else { format!("    for {}\n", naming(ids)) }
                };
                shown.extend(first.iter().map(|(report, ids)| Shown { label, report, below: below(ids) }));
                if let Some(last) = shown.last_mut().filter(|_| !rest.is_empty()) {
                    let ids = Vec::from_iter(rest.iter().flat_map(|(_, ids)| ids.iter().cloned()));
                    last.below += &format!("    and {} more like it on that line\n{}", rest.len(), below(&ids));
                }
            }
        }
        shown
    }

    fn faults_as_text(&self) -> String {
        self.shown()
            .iter()
            .map(|Shown { label, report, below }| format!("{}{below}\n", labelled(label, report)))
            .collect()
    }

    /// All that a minion or an author wrote is within a fence, where it is plain text.
    fn as_markdown(&self) -> String {
        let (notes, verdict) = self.summary.trim_end().rsplit_once('\n').unwrap_or(("", self.summary.trim_end()));
        // A viewer colours the lines whose sign stands at the margin.
        let signed = |line: &str| match line.trim_start().split_at_checked(2) {
            Some((sign @ ("+ " | "- " | "~ "), rest)) if line.starts_with(' ') => {
                format!("{}{}{rest}\n", sign.replace('~', "!"), " ".repeat(line.len() - line.trim_start().len()))
            }
            _ => format!("{line}\n"),
        };
        let blocks = [("text", self.faults_as_text() + notes), ("diff", self.changes.lines().map(signed).collect())];
        let mut out = format!("**{verdict}**\n");
        for (language, text) in blocks.iter().filter(|(_, text)| !text.trim().is_empty()) {
            let room = if *language == "text" {
                MOST_COMMENT_BYTES / 2
            } else {
                MOST_COMMENT_BYTES - out.len().min(MOST_COMMENT_BYTES)
            };
            let kept = text[..text.floor_char_boundary(room)].trim_end();
            let fence = "`".repeat(kept.split(|c| c != '`').map(str::len).max().unwrap_or_default().max(2) + 1);
            out += &format!("\n{fence}{language}\n{kept}\n{fence}\n");
            if text.len() > room {
                out +=
                    "\nThe rest is too long for a comment. The same command without `--out markdown` prints it all.\n";
            }
        }
        out
    }

    /// Every line is a command of ours, so that no text of a pillar can pass for one.
    fn as_annotations(&self) -> String {
        let data = |text: &str| text.trim_end().replace('%', "%25").replace('\r', "%0D").replace('\n', "%0A");
        let here = std::env::current_dir().unwrap_or_default();
        let mut out = String::new();
        for Shown { label, report, below } in self.shown() {
            let path = report.place.path.as_deref().map(Path::new).map(|path| path.strip_prefix(&here).unwrap_or(path));
            let file = path
                .map(|path| format!(" file={}", data(&path.to_string_lossy()).replace(':', "%3A").replace(',', "%2C")));
            let line = report.place.line.filter(|_| file.is_some()).map(|line| format!(",line={line}"));
            let place = [file, line].into_iter().flatten().collect::<String>();
            out += &format!(
                "::{label}{place}::{}\n",
                data(&format!("{}\n{}", crate::model::text::sanitize(&report.cause), below.trim_start()))
            );
        }
        let text = format!("{}\n{}", self.summary, self.changes);
        out + &format!("::notice title=Pillar::{}\n", data(&text[..text.floor_char_boundary(MOST_COMMENT_BYTES)]))
    }
}
