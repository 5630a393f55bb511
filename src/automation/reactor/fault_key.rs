//! Which of the reactor's faults count as the same one, so that the log tells it in full only once.

use crate::config::Severity;
use crate::store::pillar_errors::{Place, Report};

const MOST_LETTERS: usize = 80;

/// Equal for two reports of the same fault, whichever events led to them.
#[derive(Debug, PartialEq)]
pub struct FaultKey<'r> {
    severity: Severity,
    place: &'r Place,
    excerpt: Option<&'r str>,
    /// Keeps apart different faults of one line. Templates, runners and Python may fail in any words, so there is no
    /// list of cases to go by. It is only ever compared with another fingerprint.
    fingerprint: String,
}

impl<'r> FaultKey<'r> {
    pub fn of(severity: Severity, report: &'r Report) -> Self {
        // What a cause quotes or counts may differ with each event.
        let unquoted = report.cause.split(['\'', '"']).step_by(2).flat_map(str::chars);
        let fingerprint = unquoted.filter(char::is_ascii_alphabetic).take(MOST_LETTERS).collect();
        FaultKey { severity, place: &report.place, excerpt: report.excerpt.as_deref(), fingerprint }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_data_of_an_event_does_not_make_a_new_fault() {
        let causes = ["'web1' failed (job 1)", "'db2' failed (job 2)", "'web1' is unknown"];
        let [first, again, other] = causes.map(|cause| Report { cause: cause.into(), ..Report::default() });
        let key = FaultKey::of(Severity::Error, &first);
        assert_eq!(key, FaultKey::of(Severity::Error, &again));
        assert_ne!(key, FaultKey::of(Severity::Error, &other));
        assert_ne!(key, FaultKey::of(Severity::Warning, &first));
    }
}
