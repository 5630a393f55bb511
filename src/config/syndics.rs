//! The options of a master of masters.

use std::time::Duration;

use super::reader::Reader;

/// There are such options only under `order_masters`.
pub struct SyndicOptions {
    /// `syndic_wait`: how long a command listens for syndics to say which minions they reach.
    pub wait: Duration,
    /// `saltern: syndics`, as globs. If it is set, nothing else makes a key a syndic's.
    pub named: Option<Vec<String>>,
}

impl SyndicOptions {
    pub(super) fn read(reader: &Reader<'_, '_>, ours: &Reader<'_, '_>) -> Option<Self> {
        let named = (!ours.value("syndics").is_none()).then(|| ours.texts("syndics"));
        if !reader.flag("order_masters") {
            named.inspect(|_| ours.warn("syndics", "has no effect without order_masters"));
            return None;
        }
        Some(SyndicOptions { wait: reader.seconds("syndic_wait"), named })
    }
}
