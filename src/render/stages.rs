//! Which renderers a file passes through: its `#!` line, or the default.
//!
//! In Salt 3007: `salt.template.template_shebang`, `salt.template.check_render_pipe_str`.

use crate::config::barred::Kind;
use crate::config::pillar::PillarOptions;
use crate::model::text::{WITHOUT_PYTHON, shorten, suggestion};

/// One renderer of a pipeline such as `jinja|yaml|gpg`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage<'t> {
    /// `jinja -s` also takes the output of a stage that is not a template.
    Jinja {
        from_string: bool,
    },
    Yaml,
    Yamlex,
    Json,
    Gpg,
    /// One that is not built in.
    Python {
        name: &'t str,
        argument: &'t str,
    },
}

const NAMES: [&str; 5] = ["jinja", "yaml", "yamlex", "json", "gpg"];

/// A parsed pipeline of renderers.
#[derive(Debug, Default, PartialEq)]
pub struct Stages<'t> {
    pub stages: Vec<Stage<'t>>,
    /// Left out by `renderer_blacklist` or `renderer_whitelist`.
    pub barred: Vec<String>,
}

impl Stage<'_> {
    pub fn name(self) -> &'static str {
        match self {
            Stage::Jinja { .. } => "jinja",
            Stage::Yaml => "yaml",
            Stage::Yamlex => "yamlex",
            Stage::Json => "json",
            Stage::Gpg => "gpg",
            Stage::Python { .. } => "python",
        }
    }
}

/// The pipeline that a text's first line names.
pub fn shebang(text: &str) -> Option<&str> {
    let line = text.strip_prefix("#!").filter(|rest| !rest.starts_with('/'))?;
    line.split(['\n', '\r']).next().map(str::trim_end)
}

pub fn renderers_named(pipeline: &str) -> impl Iterator<Item = &str> {
    parts(pipeline).map(|(name, _)| name)
}

pub fn built_in_renderer(name: &str) -> bool {
    NAMES.contains(&name)
}

/// Each renderer's name and argument.
fn parts(pipeline: &str) -> impl Iterator<Item = (&str, &str)> {
    let pipeline = match pipeline {
        "yaml_jinja" => "jinja|yaml",
        "json_jinja" => "jinja|json",
        "yamlex_jinja" => "jinja|yamlex",
        "yaml_mako" => "mako|yaml",
        "json_mako" => "mako|json",
        "yamlex_mako" => "mako|yamlex",
        other => other,
    };
    pipeline.split('|').map(str::trim).map(|part| part.split_once(' ').unwrap_or((part, "")))
}

impl<'t> Stages<'t> {
    /// `is_replaced` tells whether the site has a renderer of its own under a built-in name.
    pub fn parse(
        pipeline: &'t str,
        options: &PillarOptions,
        is_replaced: &dyn Fn(&str) -> Result<bool, String>,
    ) -> Result<Self, String> {
        let mut parsed = Stages::default();
        for (name, argument) in parts(pipeline) {
            let listed = |names: &[String]| names.iter().any(|listed| listed == name);
            let whitelist = &options.renderer_whitelist;
            if listed(&options.renderer_blacklist) || !whitelist.is_empty() && !listed(whitelist) {
                parsed.barred.push(name.to_owned());
                continue;
            }
            options.barred.check(Kind::Renderer, name).map_err(|cause| format!("the renderer {cause}"))?;
            parsed.stages.push(match (name, argument.trim()) {
                (_, argument) if is_replaced(name)? => Stage::Python { name, argument },
                ("jinja", "") => Stage::Jinja { from_string: false },
                ("jinja", "-s") => Stage::Jinja { from_string: true },
                ("jinja", other) => return Err(format!("the jinja renderer has no option '{}'", shorten(other))),
                ("yaml", _) => Stage::Yaml,
                ("yamlex", _) => Stage::Yamlex,
                ("json", _) => Stage::Json,
                ("gpg", _) => Stage::Gpg,
                (_, argument) if options.has_python && !name.is_empty() => Stage::Python { name, argument },
                _ => {
                    return Err(format!(
                        "the renderer '{}' {WITHOUT_PYTHON}{}",
                        shorten(name),
                        suggestion(name, NAMES)
                    ));
                }
            });
        }
        if parsed.stages.is_empty() {
            return Err(format!("renderer_blacklist or renderer_whitelist bars all of '{}'", shorten(pipeline)));
        }
        Ok(parsed)
    }
}
