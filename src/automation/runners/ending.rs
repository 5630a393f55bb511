//! How a runner has ended, and the forms in which Salt's events and clients get that.

use crate::config::Config;
use crate::document::{Builder, Document, Part};
use crate::model::pack::{Map, Verbatim};
use crate::model::{Jid, PackedBuf};
use crate::util::metrics::LIMIT_HITS;
use crate::wire::event::TRIMMED;

const MOST_EVENT_BYTES: usize = 8 << 20;

/// What the two events of a run have in common.
pub struct Outline {
    /// Such as `runner.jobs.active`.
    pub function: String,
    pub jid: Jid,
    pub user: String,
    /// Salt's `fun_args`: the positional arguments, and then the keywords as one map if there are any.
    pub arguments: PackedBuf,
}

/// A run that is over.
pub struct Ending {
    pub outline: Outline,
    /// What the runner gave, or else a sentence on what went wrong.
    pub result: Document,
    pub status: Status,
    /// Faults that Salt's result has no room for; the caller's terminal shows them.
    pub warnings: Vec<String>,
    /// What the runner has printed, for the same terminal.
    pub printed: String,
}

/// Whether a runner did what it was asked to.
#[derive(Clone, Copy, PartialEq)]
pub enum Status {
    Succeeded,
    /// It has a result all the same, as an orchestration does when a step fails.
    Failed,
    /// It has no result. In Salt it would have raised an exception.
    Raised,
}

impl Outline {
    /// The data of the `new` event.
    pub fn event(&self) -> Map {
        let event = Map::new().with("fun", &self.function).with("jid", &self.jid).with("user", &self.user);
        event.with("fun_args", Verbatim(self.arguments.get().raw()))
    }
}

impl Ending {
    pub fn is_success(&self) -> bool {
        self.status == Status::Succeeded
    }

    /// The result for an event. A very long one lacks its parts on disk, which are minions' returns and the like.
    pub fn brief(&self) -> Part {
        self.result.load_up_to(MOST_EVENT_BYTES).ok().flatten().unwrap_or_else(|| self.result.outline(TRIMMED))
    }

    /// For a caller that can only take the result in one piece, as a template does.
    pub fn whole(&self, config: &Config) -> Result<Part, String> {
        let most_bytes = config.limits.runner_memory_bytes;
        self.result.load_up_to(most_bytes)?.ok_or_else(|| {
            LIMIT_HITS.count("runner_memory_bytes");
            format!("the result takes more than {most_bytes} bytes (saltern: runner_memory_bytes)")
        })
    }

    /// The data of the `ret` event, with `result` as its `return`.
    pub fn event(&self, result: &Part) -> Map {
        self.verdict(self.outline.event().with("return", result))
    }

    /// The same, with a result of any size.
    pub fn data(&self, result: Document) -> Builder {
        Builder::from(self.outline.event()).with("return", result).with_all(self.verdict(Map::new()))
    }

    /// For a caller that has waited.
    pub fn reply(&self) -> Document {
        let data = self.data(self.result.clone()).with("warnings", Document::of(&self.warnings[..]));
        data.with("printed", Document::of(&self.printed)).finish()
    }

    fn verdict(&self, data: Map) -> Map {
        data.with("success", self.is_success()).with_some("retcode", (self.status == Status::Raised).then_some(1_i64))
    }
}
