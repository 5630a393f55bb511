//! The entries of `ext_pillar`, each merged over the pillar so far.
//!
//! In Salt 3007: `salt.pillar.Pillar.ext_pillar`.

mod command;
mod file_tree;
mod git;
mod nodegroups;
mod stack;

use std::sync::Arc;

use self::command::Format;
use crate::config::git::Remote;
use crate::config::sources::{Entry, Source};
use crate::model::exact::Exact;
use crate::model::pack::{Bin, Pack};
use crate::model::{Dict, Packed, merge};
use crate::python;
use crate::render::{Failure, Spot};
use crate::sls::compilation::Compilation;
use crate::sls::fault::{Kind, SlsError};
use crate::sls::run::Run;
use crate::sls::trace::CallKind;
use crate::source::git::View;

/// The state of one pass over `ext_pillar`.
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
        let views = compilation.run.render_options.views.iter().map(|(remote, view)| (remote, view.clone())).collect();
        Sources { compilation, run: compilation.run, wanted, served: false, lacking: None, views }
    }

    pub fn merge_all(&mut self, pillar: &'a Dict<'a>) {
        let run = self.run;
        let is_in_python = |entry: &Entry| {
            matches!(entry.source, Source::Python) || run.site.file_of(python::Kind::Source, &entry.name).is_some()
        };
        let is_wanted = !run.config.pillar.ext_pillar_first && run.config.pillar.sources.iter().any(is_in_python);
        let from_files = is_wanted.then(|| Exact(pillar.into()).packed());
        for entry @ Entry { name, source, .. } in &run.config.pillar.sources {
            let is_replaced = run.site.replaces(run.config, python::Kind::Source, name);
            let source = if is_replaced == Ok(false) { source } else { &Source::Python };
            let outcome = match source {
                Source::Python => is_replaced
                    .map_err(|cause| self.in_configuration("python", cause))
                    .and_then(|_| self.python(entry, pillar, from_files.as_deref())),
                Source::Git(remotes) => {
                    run.merge(pillar, self.git(remotes));
                    continue;
                }
                Source::Gpg => {
                    let mut failed = Vec::new();
                    run.evaluator.renderers.decrypt(run, pillar.into(), &mut failed);
                    run.report_undecrypted(failed, || Kind::Source("gpg".into()));
                    continue;
                }
                Source::CmdYaml(command) => self.command(Format::Yaml, command),
                Source::CmdJson(command) => self.command(Format::Json, command),
                Source::FileTree(options) => self.file_tree(options),
                Source::Stack(options) => self.stack(options, pillar),
                Source::Nodegroups { pillar_name, names } => self.nodegroups(pillar_name, names),
            };
            self.served |= outcome.as_ref().is_ok_and(|data| !data.is_empty());
            match outcome {
                // These have given the trace each of their files.
                Ok(data) if matches!(source, Source::FileTree(_) | Source::Stack(_)) => run.merge(pillar, data),
                Ok(data) => run.merge_layer(pillar, data, &format!("ext_pillar {name}")),
                Err(failure) => run.fail(SlsError::new(Kind::Source(name.clone().into()), failure)),
            }
        }
    }

    fn python(
        &self,
        entry: &'a Entry,
        pillar: &'a Dict<'a>,
        from_files: Option<&[u8]>,
    ) -> Result<&'a Dict<'a>, Failure> {
        let arena = self.run.arena;
        let failure = |cause| self.in_configuration("python", cause);
        let arguments = Packed::parse(entry.arguments.expose()).unwrap_or(Packed::NIL).to_value(arena);
        let callee = CallKind::Source.of(&entry.name);
        let request = callee.request().with("args", Exact(arena.list([pillar.into(), arguments])));
        let request = request.with("from_files", from_files.map(Bin));
        let spot = failure(String::new()).spot.unwrap_or_default();
        match self.compilation.call_python(callee, spot, request, &[pillar.into()]) {
            Ok(data) if !data.is_truthy() => Ok(arena.empty_dict()),
            Ok(data) => data.as_dict().ok_or_else(|| failure(format!("it gave a {}, not a mapping", data.type_name()))),
            Err(fault) => Err(failure(fault.to_string())),
        }
    }

    /// A failure that has no file of its own points at the option.
    fn in_configuration(&self, stage: &'static str, cause: String) -> Failure {
        let place = self.run.config.places.of("ext_pillar");
        let spot = place.map(|place| Spot { path: place.path.clone(), line: place.line, ..Spot::default() });
        Failure { spot, ..Failure::new(stage, cause) }
    }

    /// The options as Salt's sources see them, where `id` is still the master's.
    fn opts(&self) -> &'a Dict<'a> {
        let opts = merge::shallow_copy(self.run.arena, self.compilation.opts());
        opts.insert("id", self.run.config.id.as_str().into());
        opts
    }
}
