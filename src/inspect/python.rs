//! What `master check` tells of the configuration's need for Python.

use super::check::{Finding, Findings};
use crate::config::external_auth::Method;
use crate::config::sources::Source;
use crate::config::{Diagnostic, Severity};
use crate::python::{Purpose, Python, call};

impl Python {
    /// `runners` are the scheduled ones that are not built in, each after its option.
    pub fn check(&self, runners: Vec<(String, String)>, findings: &mut Findings) {
        let Some(options) = &self.config.python else { return };
        if let Some(problem) = self.obstacle().or_else(|| self.parent().err()) {
            return findings.add(&problem);
        }
        let config = &self.config;
        let sources = config.pillar.sources.iter().filter(|entry| matches!(entry.source, Source::Python));
        let backends = config.external_auth.backends.iter().filter(|backend| matches!(backend.method, Method::Python));
        let mut needs = Vec::new();
        needs.extend(sources.map(|entry| (format!("ext_pillar: {}", entry.name), "source", entry.name.clone())));
        needs
            .extend(backends.map(|backend| (format!("external_auth: {}", backend.name), "auth", backend.name.clone())));
        needs.extend(
            options.engines.iter().map(|engine| (format!("engines: {}", engine.name), "engine", engine.module.clone())),
        );
        needs.extend(options.tops.iter().map(|name| (format!("master_tops: {name}"), "top", name.clone())));
        let event_returners = options.event_return.iter().flat_map(|event_return| &event_return.returners);
        needs.extend(event_returners.map(|name| ("event_return".into(), "returner", format!("{name}.event_return"))));
        if let Some(name) = &options.job_cache {
            needs.push(("master_job_cache".into(), "returner", format!("{name}.save_load")));
        }
        needs.extend(runners.into_iter().map(|(option, name)| (option, "runner", name)));

        let mut session = self.session(Purpose::Check);
        for (option, kind, name) in needs {
            let place = config.places.of(&option);
            let note = Diagnostic::new(Severity::Note, format!("{option} runs in Python")).at(place);
            findings.python.push(Finding::of_config(&note));
            if let Err(fault) = session.call(call("has").with("kind", kind).with("name", name)) {
                findings.add(&Diagnostic::error(format!("{option} cannot run: {fault}")).at(place));
            }
        }
    }
}
