//! What `master check` tells of the configuration's need for Python.

use super::returners::Route;
use super::{Purpose, Python, call};
use crate::config::external_auth::Method;
use crate::config::sources::Source;
use crate::services::inspect::check::{Finding, Findings};

impl Python {
    /// `runners` are the scheduled ones that are not built in, each after its option.
    pub fn check(&self, runners: Vec<(String, String)>, findings: &mut Findings) {
        let Some(options) = &self.config.python else { return };
        if let Some(problem) = self.obstacle().or_else(|| self.parent().err()) {
            return findings.errors.push(Finding::of_config(problem));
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
        for (route, function) in [(Route::Events, "event_return"), (Route::Jobs, "save_load")] {
            let returners = route.returners(config).iter();
            needs.extend(returners.map(|name| (route.option().into(), "returner", format!("{name}.{function}"))));
        }
        needs.extend(runners.into_iter().map(|(option, name)| (option, "runner", name)));

        let mut session = self.session(Purpose::Check);
        for (option, kind, name) in needs {
            let option = config.places.naming(&option);
            findings.python.push(Finding::of_config(format!("{option} runs in Python")));
            if let Err(fault) = session.call(call("has").with("kind", kind).with("name", name)) {
                findings.errors.push(Finding::of_config(format!("{option} cannot run: {fault}")));
            }
        }
    }
}
