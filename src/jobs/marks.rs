//! What a job's record says of the larger work that the job belongs to. It is among the job's options, where Salt and the
//! minions ignore it.

use serde::{Deserialize, Serialize};

use crate::model::pack::{Map, Verbatim, encode};
use crate::model::{Fields, Packed};

pub const OPTION: &str = "saltern";

/// A job of its own has the default.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Marks {
    /// The id of its batch run, which is that of the run's ping, and the run's size. The ping itself has an empty id.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub batch: Option<(String, String)>,
    /// The orchestration, the rollout or the queued job that it was sent for, or a word for an errand of the master's.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub within: Vec<String>,
    /// It is a rollout or a queued job, which is sent under one id to a few minions at a time.
    pub is_sent_in_parts: bool,
}

impl Marks {
    pub fn of(load: &Fields<'_>) -> Marks {
        Marks::in_options(load.get("kwargs").unwrap_or(Packed::EMPTY_MAP))
    }

    pub fn in_options(options: Packed<'_>) -> Marks {
        options.get(OPTION).and_then(|marks| rmp_serde::from_slice(marks.raw()).ok()).unwrap_or_default()
    }

    pub fn within(work: impl ToString) -> Marks {
        Marks { within: vec![work.to_string()], ..Marks::default() }
    }

    /// The ids of all that it belongs to.
    pub fn parents(&self) -> impl Iterator<Item = &String> {
        self.batch.iter().map(|(id, _)| id).chain(&self.within)
    }

    /// A job's `kwargs`, with these in the place of its own marks.
    pub fn put_in(&self, options: Option<Packed<'_>>) -> Map {
        let options = options.and_then(|options| Fields::parse(options.raw()).ok()).unwrap_or_default();
        Map::copy_of(&options, &[OPTION]).with(OPTION, Verbatim(&encode(self)))
    }
}
