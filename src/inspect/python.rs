//! What `master check` tells of the configuration's need for Python.

use std::path::PathBuf;

use super::check::{Finding, Findings};
use crate::config::external_auth::Method;
use crate::config::interpreter::Origin;
use crate::config::sources::Source;
use crate::config::{Diagnostic, Severity};
use crate::model::Packed;
use crate::python::{Purpose, Python, call};

impl Python {
    /// Call it once `findings` has what the files need. `runners` are the scheduled ones that are not built in, each after its option.
    pub fn check(&self, runners: Vec<(String, String)>, findings: &mut Findings) {
        let config = &self.config;
        let files: Vec<_> = self.site().files().collect();
        let need = if self.is_on() { "runs in Python" } else { "needs `saltern: python`" };
        let note = |(kind, name, path): &(_, String, PathBuf)| {
            format!("{}: the site's {kind} '{name}' {need}", path.display())
        };
        findings.python.extend(files.iter().map(|file| Finding::new("python", note(file))));
        let Some(options) = &self.config.python else { return };
        let sources = config.pillar.sources.iter().filter(|entry| matches!(entry.source, Source::Python));
        let backends = config.external_auth.backends.iter().filter(|backend| matches!(backend.method, Method::Python));
        let mut needs = Vec::new();
        needs.extend(sources.map(|entry| (format!("ext_pillar: {}", entry.name), "source", entry.name.clone())));
        needs.extend(
            backends
                .map(|backend| (format!("external_auth: {}", backend.name), "auth", format!("{}.auth", backend.name))),
        );
        if let Some(module) =
            config.opts().get("eauth_acl_module").and_then(Packed::str).filter(|name| !name.is_empty())
        {
            needs.push(("eauth_acl_module".into(), "auth", format!("{module}.acl")));
        }
        needs.extend(
            config
                .python_backends()
                .map(|(name, _)| (format!("fileserver_backend: {name}"), "fileserver", name.into())),
        );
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

        let is_needed = !needs.is_empty() || !findings.python.is_empty();
        if options.interpreter.origin != Origin::Named {
            let verdict =
                if is_needed { "which is used for what needs Python" } else { "but nothing here needs Python" };
            findings.add(&Diagnostic::new(Severity::Note, format!("{}, {verdict}", options.interpreter)));
            if !is_needed {
                return;
            }
        }
        if let Some(problem) = self.obstacle().or_else(|| self.parent("the check").err()) {
            return findings.add(&problem);
        }
        let mut session = self.session(Purpose::Check);
        // A module may be meant for minions alone, so it is an error only where something uses it.
        for (kind, name, path) in files {
            if let Err(fault) = session.call(call("loads").with("kind", kind).with("name", &name)) {
                findings
                    .warnings
                    .push(Finding::new("python", format!("{}: whatever uses it will fail: {fault}", path.display())));
            }
        }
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
