//! Tests the remotes, the key ring and every known minion's pillar, and gathers all that is wrong.

use super::{Inspector, Progress, Sharing};
use crate::config::roots::ANY_ENV;
use crate::model::MinionId;
use crate::services::keys;
use crate::services::pillar::{Lens, Views};
use crate::store::pillar_errors::Report;

#[derive(Default)]
pub struct Findings {
    pub errors: Vec<Finding>,
    pub warnings: Vec<Finding>,
    pub remotes: usize,
    pub minions: usize,
}

pub struct Finding {
    /// `config`, `remote`, `master_key`, `key_ring`, `minions` or `pillar`.
    pub area: &'static str,
    pub report: Report,
    pub minions: Vec<MinionId>,
}

impl Finding {
    pub fn new(area: &'static str, cause: impl Into<String>) -> Self {
        let cause = cause.into();
        let report =
            Report { kind: area.into(), stage: area.into(), message: cause.clone(), cause, ..Report::default() };
        Finding { area, report, minions: Vec::new() }
    }
}

impl Inspector {
    pub fn check(&self, findings: &mut Findings, progress: Progress<'_>) {
        findings.warnings.extend(self.pillars.renderers.warnings.iter().map(|warning| Finding::new("config", warning)));
        let views = self.check_remotes(findings);
        findings.errors.extend(
            keys::check_master_key(&self.pillars.config)
                .err()
                .map(|error| Finding::new("master_key", error.to_string())),
        );
        let ring = self.pillars.gpg_home.key_ring();
        findings.errors.extend(ring.problems().iter().map(|problem| Finding::new("key_ring", problem)));
        if let Err(problem) = self.check_minions(views, findings, progress) {
            findings.errors.push(Finding::new("minions", problem));
        }
    }

    /// Gives each remote's newest refs, which are what the next poll will serve.
    fn check_remotes(&self, findings: &mut Findings) -> Views {
        let mut views = self.served_views_of(self.pillars.config.git_remotes());
        findings.remotes = views.len();
        for (remote, view) in &mut views {
            match self.pillars.mirrors.fetch_now(remote) {
                Ok(fetched) => *view = Ok(fetched),
                Err(cause) => {
                    let found = if remote.optional { &mut findings.warnings } else { &mut findings.errors };
                    found.push(Finding::new("remote", &cause));
                    *view = view.clone().or(Err(cause));
                }
            }
        }
        for entry in self.pillars.config.pillar.git_entries() {
            let reference = if entry.branch == ANY_ENV { entry.all_saltenvs.as_ref() } else { Some(&entry.branch) };
            let view =
                views.iter().find(|(remote, _)| *remote == entry.remote).and_then(|(_, view)| view.as_ref().ok());
            let Some((reference, view)) = reference.zip(view) else { continue };
            let snapshot = entry
                .commit_in(|name| view.commit(name), reference)
                .and_then(|commit| view.snapshot(commit, entry.root.as_ref()));
            findings.errors.extend(snapshot.err().map(|cause| Finding::new("remote", cause)));
        }
        views
    }

    fn check_minions(&self, views: Views, findings: &mut Findings, progress: Progress<'_>) -> Result<(), String> {
        let lens = Lens { traced: true, show_secrets: self.show_secrets, views, swap: None };
        let (ids, errors, warnings) = (self.known()?, Sharing::default(), Sharing::default());
        let skipped = self.for_each(&ids, progress, |arena, request| {
            let rendered = self.pillars.render(arena, request, &lens);
            errors.add(&request.id, rendered.errors);
            warnings.add(&request.id, rendered.warnings);
        })?;
        findings.minions = ids.len() - skipped.len();
        for (found, shared) in [(&mut findings.errors, errors), (&mut findings.warnings, warnings)] {
            for (report, minions) in shared.finish() {
                match found.iter_mut().find(|known| known.area == "remote" && known.report.cause == report.cause) {
                    Some(known) => known.minions = minions,
                    None => found.push(Finding { area: "pillar", report, minions }),
                }
            }
        }
        let mut unknown = Finding::new("minions", "no grains are cached, so the pillar was not tested");
        for (id, problem) in skipped {
            match problem {
                Some(problem) => {
                    findings.errors.push(Finding { minions: vec![id], ..Finding::new("minions", problem) })
                }
                None => unknown.minions.push(id),
            }
        }
        if ids.is_empty() {
            findings.warnings.push(Finding::new(
                "minions",
                "no minion is accepted, so no pillar was tested; give --grains a file with an id",
            ));
        }
        findings.warnings.extend((!unknown.minions.is_empty()).then_some(unknown));
        Ok(())
    }
}
