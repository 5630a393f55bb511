//! How a runner has ended, and the forms in which Salt's events and clients get that.

use crate::model::pack::{Map, Verbatim};
use crate::model::{Jid, PackedBuf};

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
    pub result: PackedBuf,
    pub status: Status,
    /// Faults that Salt's result has no room for; the caller's terminal shows them.
    pub warnings: Vec<String>,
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

    /// The data of the `ret` event.
    pub fn event(&self) -> Map {
        let event = self.outline.event().with("return", Verbatim(self.result.get().raw()));
        event.with("success", self.is_success()).with_some("retcode", (self.status == Status::Raised).then_some(1_i64))
    }

    /// For a caller that has waited.
    pub fn reply(&self) -> Map {
        self.event().with("warnings", &self.warnings[..])
    }
}
