//! Tests the remotes, the key ring and every known minion's pillar, and gathers all that is wrong.

use std::borrow::Borrow;

use super::cache::{Comparer, Comparison, Outcome, Remark};
use super::lint::FilesRead;
use super::releases::TooOld;
use super::{Inspector, Progress, Sharing, mentions};
use crate::config::roots::ANY_ENV;
use crate::config::{Config, Diagnostic, Severity};
use crate::model::MinionId;
use crate::remotes::settings::{Missing, missing_in_gitfs_remotes, missing_in_pillar_remotes};
use crate::sls::trace::{CallKind, Trace};
use crate::sls::{RenderOptions, Views, place_of};
use crate::source::Directory;
use crate::store::pillar_errors::{Place, Report};
use crate::{cluster, keys};

/// The result of `master check`.
#[derive(Default)]
pub struct Findings {
    pub errors: Vec<Finding>,
    pub warnings: Vec<Finding>,
    /// Options that are treated differently, though nothing is wrong.
    pub notes: Vec<Finding>,
    /// What runs in Python, and where.
    pub python: Vec<Finding>,
    pub remotes: usize,
    pub minions: usize,
    pub comparison: Option<Comparison>,
}

/// One fault or doubt, with the minions that it touches.
pub struct Finding {
    /// `config`, `remote`, `root`, `master_key`, `store`, `key_ring`, `minions`, `pillar`, `reactor`, `python` or `cache`.
    pub area: &'static str,
    pub report: Report,
    pub minions: Vec<MinionId>,
}

impl Findings {
    /// Puts it among the errors, the warnings or the notes.
    pub fn add(&mut self, diagnostic: &Diagnostic) {
        let found = match diagnostic.severity {
            Severity::Error => &mut self.errors,
            Severity::Warning => &mut self.warnings,
            Severity::Note => &mut self.notes,
        };
        found.push(Finding::of_config(diagnostic));
    }

    pub fn add_all(&mut self, diagnostics: impl IntoIterator<Item = impl Borrow<Diagnostic>>) {
        for diagnostic in diagnostics {
            self.add(diagnostic.borrow());
        }
    }

    pub fn is_ok(&self) -> bool {
        self.errors.is_empty() && self.comparison.as_ref().is_none_or(|compared| compared.count(Outcome::Differs) == 0)
    }
}

impl Finding {
    pub fn of_config(diagnostic: &Diagnostic) -> Self {
        let mut finding = Finding::new("config", diagnostic.to_string());
        let (path, line) = diagnostic.line().unzip();
        finding.report.place = Place { path: path.map(str::to_owned), line, source: None };
        finding
    }

    pub fn new(area: &'static str, cause: impl Into<String>) -> Self {
        let cause = cause.into();
        let report =
            Report { kind: area.into(), stage: area.into(), message: cause.clone(), cause, ..Report::default() };
        Finding { area, report, minions: Vec::new() }
    }
}

impl Inspector {
    pub fn check(&self, findings: &mut Findings, against_cache: bool, progress: Progress<'_>) {
        findings.add_all(&self.evaluator.renderers.warnings);
        let mut mentioned = self.mentioned_on_disk();
        let views = self.check_remotes(findings, &mut mentioned);
        let config = &self.evaluator.config;
        let watch = &self.evaluator.root_watch;
        findings.errors.extend(watch.lost_roots(config).into_iter().map(|loss| Finding::new("root", loss)));
        findings.warnings.extend(watch.absent_roots(config).into_iter().map(|doubt| Finding::new("root", doubt)));
        findings.errors.extend(
            keys::existing_master_key(&self.evaluator.config)
                .err()
                .map(|error| Finding::new("master_key", error.to_string())),
        );
        findings
            .errors
            .extend(cluster::nodes(&self.evaluator.config).err().map(|problem| Finding::new("store", problem)));
        let ring = self.evaluator.gpg_home.key_ring();
        findings.errors.extend(ring.problems().iter().map(|problem| Finding::new("key_ring", problem)));
        if let Err(problem) = self.check_minions(views, against_cache, findings, progress) {
            findings.errors.push(Finding::new("minions", problem));
        }
        mentions::add(findings, mentioned);
    }

    fn mentioned_on_disk(&self) -> Vec<Report> {
        let config = &self.evaluator.config;
        let trees = config.pillar.roots.all().map(|path| Directory::new(path.to_owned(), true, &config.limits));
        trees.flat_map(|tree| mentions::in_tree(&self.evaluator, &tree)).collect()
    }

    /// Gives each remote's newest refs, which are what the next poll will serve.
    fn check_remotes(&self, findings: &mut Findings, mentioned: &mut Vec<Report>) -> Views {
        let mut views = self.served_views_of(self.evaluator.config.git_remotes());
        findings.remotes = views.len();
        let mirrors = &self.evaluator.mirrors;
        let is_served = self.daemon_is_running();
        for (remote, view) in &mut views {
            match if is_served { mirrors.fetch_now(remote) } else { mirrors.fill(remote) } {
                Ok(fetched) => {
                    mirrors.assume(remote, &fetched);
                    *view = Ok(fetched);
                }
                Err(cause) => {
                    let found = if remote.optional { &mut findings.warnings } else { &mut findings.errors };
                    found.push(Finding::new("remote", &cause));
                    *view = view.clone().or(Err(cause));
                }
            }
        }
        let config = &self.evaluator.config;
        findings.errors.extend(mirrors.stray_pins().into_iter().map(|stray| Finding::new("remote", stray)));
        let finding = |lack: Missing| Finding::new("remote", lack.cause);
        findings.errors.extend(missing_in_pillar_remotes(config, mirrors).into_iter().map(finding));
        findings.warnings.extend(missing_in_gitfs_remotes(config, mirrors).into_iter().map(finding));
        for entry in config.pillar.git_entries() {
            let reference = if entry.branch == ANY_ENV { entry.all_saltenvs.as_ref() } else { Some(&entry.branch) };
            let view =
                views.iter().find(|(remote, _)| *remote == entry.remote).and_then(|(_, view)| view.as_ref().ok());
            let Some((reference, view)) = reference.zip(view) else { continue };
            let snapshot = entry
                .commit_in(|name| view.commit(name), reference)
                .and_then(|commit| view.snapshot(commit, entry.root.as_ref()));
            mentioned.extend(snapshot.iter().flat_map(|tree| mentions::in_tree(&self.evaluator, &**tree)));
        }
        views
    }

    fn check_minions(
        &self,
        views: Views,
        against_cache: bool,
        findings: &mut Findings,
        progress: Progress<'_>,
    ) -> Result<(), String> {
        let render_options =
            RenderOptions { traced: true, show_secrets: self.show_secrets, views, ..RenderOptions::default() };
        let ids = self.known()?;
        let errors = Sharing::default();
        let warnings = Sharing::default();
        let in_python = Sharing::default();
        let read = FilesRead::default();
        let too_old = TooOld::new(self.evaluator.config.minimum_auth_version);
        let comparer =
            against_cache.then(|| Comparer::new(self, &render_options)).transpose().unwrap_or_else(|problem| {
                findings.errors.push(Finding::new("cache", problem));
                None
            });
        let skipped = self.for_each(&ids, progress, |arena, request| {
            let rendered = self.evaluator.render(arena, request, &render_options);
            too_old.note(request);
            read.note(&rendered.trace);
            if let Some(comparer) = &comparer {
                comparer.compare(request, &rendered);
            }
            in_python.add(&request.id, uses_of_python(&self.evaluator.config, &rendered.trace));
            errors.add(&request.id, rendered.errors);
            warnings.add(&request.id, rendered.warnings);
        })?;
        findings.minions = ids.len() - skipped.len();
        findings.warnings.extend(too_old.findings());
        if let Some(comparer) = comparer {
            self.review_comparison(comparer.finish(&skipped), &skipped, findings);
        }
        for (found, shared) in [(&mut findings.errors, errors), (&mut findings.warnings, warnings)] {
            for (report, minions) in shared.finish() {
                let is_same =
                    |known: &Finding| ["remote", "root"].contains(&known.area) && known.report.cause == report.cause;
                match found.iter_mut().find(|known| is_same(known)) {
                    Some(known) => known.minions = minions,
                    None => found.push(Finding { area: "pillar", report, minions }),
                }
            }
        }
        let survey = self.evaluator.survey(&render_options, &|_, _| {});
        // A source that cannot be read has been reported.
        let of_files =
            [survey.errors, survey.warnings].concat().into_iter().filter(|report| report.place.path.is_some());
        findings.add_doubts(of_files.collect(), survey.unused, &read);
        findings.python.extend(in_python.finish().into_iter().map(|(report, minions)| Finding {
            area: "python",
            report,
            minions,
        }));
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

    /// Adds whatever keeps the comparison from being proof. Those `skipped` are reported already.
    fn review_comparison(
        &self,
        comparison: Comparison,
        skipped: &[(MinionId, Option<String>)],
        findings: &mut Findings,
    ) {
        for (id, verdict) in comparison.minions.iter().filter(|(id, _)| skipped.iter().all(|(other, _)| other != *id)) {
            if let [Remark::Unreadable(cause)] = &verdict.remarks[..] {
                findings.errors.push(Finding { minions: vec![id.clone()], ..Finding::new("cache", cause) });
            }
        }
        if comparison.count(Outcome::NotCompared) == comparison.minions.len() {
            findings.errors.push(Finding::new("cache", "no minion's pillar could be compared with Salt's"));
        }
        if self.daemon_is_running() {
            let cause = "saltern is running on this cachedir, so the cached pillars may be its own and not Salt's";
            findings.warnings.push(Finding::new("cache", cause));
        }
        findings.comparison = Some(comparison);
    }
}

/// Sources are left to the check of the configuration.
fn uses_of_python(config: &Config, trace: &Trace<'_>) -> Vec<Report> {
    let mut uses = Vec::new();
    // The name that was looked up may be a module's, so it is matched against the start of a function's.
    let is_called = |name: &str| {
        let mut callees = trace.python.iter().map(|call| &call.callee);
        callees.any(|callee| callee.kind == CallKind::Function && callee.name.starts_with(name))
    };
    for call in &trace.python {
        match call.callee.kind {
            CallKind::Source => continue,
            CallKind::Lookup if is_called(&call.callee.name) => continue,
            _ => {}
        }
        let report = mentions::report(config, place_of(call.spot.clone()), &call.callee.to_string());
        if !uses.contains(&report) {
            uses.push(report);
        }
    }
    uses
}
