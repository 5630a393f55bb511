//! The returns of a job that the daemon follows. All but the first few wait on disk until they are used.

use std::collections::BTreeMap;
use std::path::Path;

use crate::document::{Document, Part, Spool};
use crate::model::pack::Map;
use crate::model::{Fields, Jid};

/// The answer to a ping takes little more memory than the note of its place on disk would.
const TINY_BYTES: usize = 512;

/// Each minion's return event; `None` for one that stayed silent.
pub type Answers = BTreeMap<String, Option<Document>>;

/// What came of a job that was followed to its end.
#[derive(Default)]
pub struct Gathered {
    /// The last one, if there were batches; `None` if no minion was there to be sent one.
    pub jid: Option<Jid>,
    /// A minion that did not answer the ping before a batch run counts as silent.
    pub answers: Answers,
    /// The minions that were sent the job, in the order in which they finished.
    pub finished: Vec<String>,
    /// The minions that `failhard` kept from being sent the job or waited for.
    pub abandoned: Vec<String>,
    /// Listed names that have no key.
    pub missing: Vec<String>,
}

/// Fills in `answers` and `finished`.
pub(super) struct Collector {
    pub gathered: Gathered,
    /// `None` while it is being written to.
    spool: Option<Spool>,
    unspooled: Vec<(String, Part)>,
}

/// The `return` of one of the [`Answers`], or of a stored result. Does no I/O.
pub fn return_in(answer: &Document) -> Result<Document, String> {
    answer.then(|event| Ok(event.field("return")?.unwrap_or_else(Document::nil)))
}

impl Gathered {
    /// Of the listed names that have no key here, those that have not turned up below a syndic.
    pub(super) fn with_missing(self, mut missing: Vec<String>) -> Self {
        missing.retain(|id| self.answers.get(id).is_none_or(Option::is_none));
        Gathered { missing, ..self }
    }
}

impl Collector {
    pub fn new(cachedir: &Path) -> Self {
        Collector { gathered: Gathered::default(), spool: Some(Spool::new(cachedir)), unspooled: Vec::new() }
    }

    /// Does no I/O. [`Collector::spool`] must follow.
    pub fn add(&mut self, id: &str, data: Option<&Fields<'_>>) {
        if self.gathered.answers.contains_key(id) {
            return;
        }
        let event = data.map(|data| Part::of(Map::copy_of(data, &[])));
        if let Some(event) = event.as_ref().filter(|event| event.raw().len() > TINY_BYTES) {
            self.unspooled.push((id.to_owned(), event.clone()));
        }
        self.gathered.finished.push(id.to_owned());
        self.gathered.answers.insert(id.to_owned(), event.map(Document::from));
    }

    /// Moves what was added to the spool.
    pub async fn spool(&mut self) -> Result<(), String> {
        while let Some((id, event)) = self.unspooled.pop()
            && let Some(mut spool) = self.spool.take()
        {
            let writes = spool.would_write(&event);
            let keep = move || spool.keep(event).map(|kept| (spool, kept));
            let (spool, kept) = match writes {
                true => tokio::task::spawn_blocking(keep).await.map_err(|error| error.to_string())??,
                false => keep()?,
            };
            self.spool = Some(spool);
            self.gathered.answers.insert(id, Some(kept));
        }
        Ok(())
    }
}
