//! What a file's text shows of its need for Python. A render finds only the lines that some minion reaches, and
//! without Python only the first of them.

use crate::config::Config;
use crate::model::text::without_bom;
use crate::python::Kind;
use crate::render::jinja::{FILTERS_OF_PYTHON, SourceFile};
use crate::render::{built_in_renderer, renderers_named, shebang};
use crate::sls::{Evaluator, function_names};
use crate::source::Snapshot;
use crate::store::pillar_errors::{Place, Report};

use super::check::{Finding, Findings};

const TEMPLATES: [&str; 3] = [".sls", ".jinja", ".j2"];

/// `what` is such as `function naming.role`.
pub fn report(config: &Config, place: Place, what: &str) -> Report {
    let need = if config.python.is_some() { "runs in Python" } else { "needs `saltern: python`" };
    let cause = format!("{place}: the {what} {need}");
    Report { place, ..Finding::new("python", cause).report }
}

/// Leaves out what `findings` has already.
pub fn add(findings: &mut Findings, reports: Vec<Report>) {
    for report in reports {
        if findings.python.iter().all(|known| known.report.cause != report.cause) {
            findings.python.push(Finding { area: "python", report, minions: Vec::new() });
        }
    }
}

/// A file that cannot be read is reported by the render that wants it.
pub fn in_tree(evaluator: &Evaluator, tree: &dyn Snapshot) -> Vec<Report> {
    let mut reports = Vec::new();
    let files = tree.files().unwrap_or_default();
    for path in files.iter().filter(|path| TEMPLATES.iter().any(|end| path.as_str().ends_with(end))) {
        let Ok(Some(content)) = tree.read(path, evaluator.config.limits.pillar_file_bytes) else { continue };
        let name = tree.location(path.as_str());
        let text = String::from_utf8_lossy(&content);
        reports.extend(in_file(evaluator, SourceFile { name: &name, text: &text }, tree.origin(), None));
    }
    reports
}

/// `has_runner` is given for a reaction, and tells whether a runner is built in.
pub fn in_file(
    evaluator: &Evaluator,
    file: SourceFile<'_>,
    origin: Option<&str>,
    has_runner: Option<&dyn Fn(&str) -> bool>,
) -> Vec<Report> {
    let config = &*evaluator.config;
    let site = evaluator.python.site();
    let text = without_bom(file.text);
    let is_foreign = |kind, name: &str, is_built_in: bool| !is_built_in || site.file_of(kind, name).is_some();
    let renderers: Vec<_> = renderers_named(shebang(text).unwrap_or(&config.pillar.renderer)).collect();
    let mut found = Vec::new();
    for name in renderers.iter().filter(|name| !name.is_empty() && shebang(text).is_some()) {
        found
            .extend(is_foreign(Kind::Renderer, name, built_in_renderer(name)).then(|| (1, format!("renderer {name}"))));
    }
    let code = if renderers.contains(&"jinja") { jinja_code(text) } else { Vec::new() };
    for (line, code) in code {
        let functions =
            functions_in(code).filter(|name| is_foreign(Kind::Module, name, function_names().contains(name)));
        found.extend(functions.map(|name| (line, format!("function {name}"))));
        let filters = code.split('|').skip(1).map(|rest| dotted_name(rest.trim_start()));
        found.extend(
            filters.filter(|name| FILTERS_OF_PYTHON.contains(name)).map(|name| (line, format!("filter {name}"))),
        );
    }
    for (has_runner, (line, text)) in
        has_runner.into_iter().flat_map(|has| (1..).zip(text.lines()).map(move |it| (has, it)))
    {
        let name = text.trim_start().strip_prefix("runner.").map(dotted_name).filter(|name| is_function(name));
        let name = name.filter(|name| is_foreign(Kind::Runner, name, has_runner(name)));
        found.extend(name.map(|name| (line, format!("runner {name}"))));
    }
    found.sort();
    let place = |line| Place { path: Some(file.name.into()), line: Some(line), source: origin.map(str::to_owned) };
    found.iter().map(|(line, what)| report(config, place(*line), what)).collect()
}

/// Each line of what stands within `{{ }}` and `{% %}`, after its number.
fn jinja_code(mut text: &str) -> Vec<(u32, &str)> {
    let mut code = Vec::new();
    let mut line = 1;
    while let Some((before, rest)) = text.split_once('{') {
        line += before.matches('\n').count() as u32;
        let end = [("{", "}}"), ("%", "%}"), ("#", "#}")].into_iter().find(|(start, _)| rest.starts_with(start));
        let (inside, after) = end.map_or(("", rest), |(_, end)| rest.split_once(end).unwrap_or((rest, "")));
        code.extend((line..).zip(inside.lines()).filter(|_| !inside.starts_with('#')));
        (line, text) = (line + inside.matches('\n').count() as u32, after);
    }
    code
}

/// The names in `salt['a.b']` and `salt.a.b(`.
fn functions_in(code: &str) -> impl Iterator<Item = &str> {
    let alone = code.match_indices("salt").filter(|(at, _)| !code[..*at].ends_with(|c| is_in_name(c) || c == '/'));
    let names = alone.filter_map(|(at, word)| {
        let rest = &code[at + word.len()..];
        let (rest, ends): (_, &[char]) = match rest.strip_prefix('[') {
            Some(rest) => (rest.trim_start().strip_prefix(['\'', '"'])?, &['\'', '"']),
            None => (rest.strip_prefix('.')?, &['(']),
        };
        Some(dotted_name(rest)).filter(|name| rest[name.len()..].starts_with(ends))
    });
    names.filter(|name| is_function(name))
}

fn dotted_name(text: &str) -> &str {
    text.split(|c| !is_in_name(c)).next().unwrap_or_default()
}

fn is_in_name(c: char) -> bool {
    c.is_alphanumeric() || c == '_' || c == '.'
}

fn is_function(name: &str) -> bool {
    name.split_once('.').is_some_and(|(module, rest)| !module.is_empty() && !rest.is_empty() && !rest.contains('.'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_calls_within_jinjas_tags_count() {
        let text = "a: salt['no.text']\n{# {{ salt['no.comment']() }}\n#}{% set a = [salt.one.f(), basalt.no.f(),\n\
                    salt[ \"two.f\"](), salt['no.' ~ b](), 'salt.example.com'] %}\nb: { c: {{ salt['three.f']() }} }";
        let code = jinja_code(text).into_iter();
        let found: Vec<_> = code.flat_map(|(line, code)| functions_in(code).map(move |name| (line, name))).collect();
        assert_eq!(found, [(3, "one.f"), (4, "two.f"), (5, "three.f")]);
    }
}
