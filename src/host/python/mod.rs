//! Python children. One parent holds the site's Salt imported, and forks a worker for each piece of work. Their
//! program is in `child/`.

mod parent;
pub mod roster;
pub mod sdb;
mod worker;

use std::fmt;

pub use self::parent::{Fork, Parent, probe};
pub use self::worker::{Terms, Worker};
use crate::model::{Arena, Value, json};

/// Why a call gave no result.
#[derive(Clone, Debug, Default)]
pub struct PythonError {
    pub message: String,
    /// The Python file and line.
    pub place: Option<(String, u32)>,
    /// Salt has nothing of that name.
    pub is_missing: bool,
}

impl PythonError {
    fn read(fault: Value<'_>) -> Self {
        let text = |name| fault.field(name).and_then(Value::as_str).map(str::to_owned);
        let line = fault.field("line").and_then(Value::as_int).and_then(|line| line.try_into().ok());
        PythonError { message: text("message").unwrap_or_default(), place: text("path").zip(line), is_missing: false }
    }

    fn from_json(text: &[u8]) -> Option<Self> {
        json::parse(&Arena::default(), str::from_utf8(text).ok()?).ok().map(PythonError::read)
    }
}

impl From<String> for PythonError {
    fn from(message: String) -> Self {
        PythonError { message, ..PythonError::default() }
    }
}

impl fmt::Display for PythonError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.place.iter().try_for_each(|(path, line)| write!(out, "{path}:{line}: "))?;
        out.write_str(&self.message)
    }
}
