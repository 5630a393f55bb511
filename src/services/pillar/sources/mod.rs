//! The entries of `ext_pillar`, each merged over the pillar so far.

mod git;

use std::sync::Arc;

use super::compilation::Compilation;
use super::fault::Kind;
use super::run::Run;
use crate::config::git::Remote;
use crate::config::pillar::Source;
use crate::model::Dict;
use crate::source::git::View;

pub struct Sources<'c, 'r, 'a> {
    compilation: &'c Compilation<'r, 'a>,
    run: &'r Run<'a>,
    /// The environment that `__env__` stands for.
    pub wanted: &'a str,
    /// Whether some source has that environment, or has said why not.
    pub served: bool,
    /// Why an `__env__` remote gave nothing.
    pub lacking: Option<String>,
    /// Each remote's refs are taken once, so that no render mixes two commits.
    views: Vec<(&'a Remote, Result<Arc<View>, String>)>,
}

impl<'c, 'r, 'a> Sources<'c, 'r, 'a> {
    pub fn new(compilation: &'c Compilation<'r, 'a>, wanted: &'a str) -> Self {
        let views = compilation.run.lens.views.iter().map(|(remote, view)| (remote, view.clone())).collect();
        Sources { compilation, run: compilation.run, wanted, served: false, lacking: None, views }
    }

    pub fn merge_all(&mut self, pillar: &'a Dict<'a>) {
        let run = self.run;
        for source in &run.config.pillar.sources {
            match source {
                Source::Git(remotes) => run.merge(pillar, self.git(remotes)),
                Source::Gpg => {
                    let mut failed = Vec::new();
                    run.pillars.renderers.decrypt(run, pillar.into(), &mut failed);
                    run.report_undecrypted(failed, || Kind::Source("gpg"));
                }
            }
        }
    }
}
