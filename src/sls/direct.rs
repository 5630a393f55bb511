//! Parts of a render on their own, for runners: the merged top file, and one `salt[...]` function.

use super::compilation::Compilation;
use super::environment::Environment;
use super::run::Run;
use super::scope::Scope;
use super::{Compiled, Evaluator, RenderOptions, Request, functions};
use crate::model::pack::Pack;
use crate::model::{Arena, CallError, Packed, Value};
use crate::render::jinja::{Args, SourceFile};

impl Evaluator {
    /// The top files of `pillar_roots`, as Salt's `get_top` merges them.
    pub fn merged_top(&self, request: &Request<'_>) -> Compiled {
        let arena = Arena::default();
        let render_options = RenderOptions::default();
        let run = Run::new(self, &arena, request, &render_options);
        let outcome = self.config.limits.render_budget().run(|| {
            let top = compilation(&run).top();
            arena.dict(top.0.iter().map(|section| {
                let targets = arena.dict(section.targets.iter().map(|target| target.entry(&arena)));
                (arena.str(&section.env), targets.into())
            }))
        });
        let rendered = run.finish(outcome);
        Compiled { packed: rendered.packed, errors: rendered.errors }
    }

    /// The packed result, as a template of `request` would get it. Runs under the caller's budget.
    pub fn call(
        &self,
        request: &Request<'_>,
        function: &str,
        positional: Packed<'_>,
        named: Packed<'_>,
    ) -> Result<Vec<u8>, CallError> {
        let arena = Arena::default();
        let render_options = RenderOptions::default();
        let run = Run::new(self, &arena, request, &render_options);
        let compilation = compilation(&run);
        if let Some(Value::Dict(pillar)) = request.overrides.map(|pillar| pillar.to_value(&arena)) {
            compilation.pillar.set(pillar);
        }
        let scope = Scope::new(&compilation, compilation.environment("base"), SourceFile { name: function, text: "" });
        functions::call(&scope, function, Args::unpacked(&arena, positional, named)).map(|result| result.packed())
    }
}

fn compilation<'r, 'a>(run: &'r Run<'a>) -> Compilation<'r, 'a> {
    let saltenv = run.request.saltenv.as_deref();
    let pillarenv = run.config.pillar.pillarenv.as_deref();
    let environments = Environment::configured(run, pillarenv.or(saltenv).unwrap_or("base"));
    Compilation::new(run, environments, saltenv, pillarenv)
}
