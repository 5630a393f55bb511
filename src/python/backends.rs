//! Runs the file server's backends that are not built in.

use std::time::Instant;

use super::{Purpose, Python, call};
use crate::fileserver::foreign::ForeignBackends;
use crate::model::pack::{Map, Verbatim};
use crate::model::{Packed, PackedBuf};

/// When each backend was last asked to look for changes.
pub type LastUpdates = foldhash::HashMap<String, Instant>;

impl ForeignBackends for Python {
    fn call(&self, backend: &str, function: &str, load: Map) -> Result<PackedBuf, String> {
        let request = call("backend").with("name", backend).with("function", function).with("load", load);
        let reply = self.session(Purpose::Files).call(request).map_err(|fault| fault.to_string())?;
        let result = Packed::parse(&reply).ok().and_then(|reply| reply.get("result")).ok_or("it gave no answer")?;
        Ok(PackedBuf::of(Verbatim(result.raw())))
    }
}

impl Python {
    /// Blocks while it updates each backend whose interval has passed.
    pub fn update_backends(&self, last: &mut LastUpdates) -> Result<(), String> {
        let mut outcome = Ok(());
        for (name, interval) in self.config.python_backends() {
            if last.get(name).is_none_or(|time| time.elapsed() >= interval) {
                outcome = outcome.and(self.files.update_foreign(name));
                last.insert(name.into(), Instant::now());
            }
        }
        outcome
    }
}
