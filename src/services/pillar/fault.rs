//! What went wrong in a render, as the minion is told it and as the operator reads it.

use std::fmt;

use crate::model::text::harmless;
use crate::render::Failure;

#[derive(Clone, Debug)]
pub struct Fault {
    pub kind: Kind,
    pub env: Option<String>,
    pub sls: Option<String>,
    pub failure: Failure,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    Missing,
    Render,
    NotMapping,
    IncludeNotList,
    /// The main top file, or with `sls` one that it includes.
    TopRender,
    TopShape,
    Environment,
    Source(&'static str),
    /// With the path in `decrypt_pillar`.
    Decrypt(String),
    /// The render as a whole could not go on.
    Stopped,
    /// Salt's result is kept, since working trees may depend on it.
    Warning,
}

impl Kind {
    pub fn name(&self) -> &'static str {
        match self {
            Kind::Missing => "missing_sls",
            Kind::Render => "render",
            Kind::NotMapping => "not_a_mapping",
            Kind::IncludeNotList => "include",
            Kind::TopRender | Kind::TopShape => "top",
            Kind::Environment => "environment",
            Kind::Source(_) => "source",
            Kind::Decrypt(_) => "decrypt",
            Kind::Stopped => "stopped",
            Kind::Warning => "warning",
        }
    }
}

impl Fault {
    pub(super) fn new(kind: Kind, failure: Failure) -> Self {
        Fault { kind, env: None, sls: None, failure }
    }

    pub(super) fn about(self, env: &str, sls: Option<&str>) -> Self {
        Fault { env: Some(env.to_owned()), sls: sls.map(str::to_owned), ..self }
    }

    /// The entry in `_errors`. Scripts match these sentences, so they are Salt's word for word.
    pub fn message(&self, safe_render_error: bool) -> String {
        let (env, sls) = (self.env.as_deref().unwrap_or_default(), self.sls.as_deref().unwrap_or_default());
        let detail = self.failure.headline();
        match &self.kind {
            Kind::Missing => {
                format!("Specified SLS '{sls}' in environment '{env}' is not available on the salt master")
            }
            Kind::Render if safe_render_error => {
                format!("Rendering SLS '{sls}' failed. Please see master log for details.")
            }
            Kind::Render => format!("Rendering SLS '{sls}' failed, render error:\n{detail}"),
            Kind::NotMapping => format!("SLS '{sls}' does not render to a dictionary"),
            Kind::IncludeNotList => format!("Include Declaration in SLS '{sls}' is not formed as a list"),
            Kind::TopRender if sls.is_empty() => format!("Rendering Primary Top file failed, render error:\n{detail}"),
            Kind::TopRender => format!("Rendering Top file {sls} failed, render error:\n{detail}"),
            Kind::TopShape => "Error encountered while rendering pillar top file.".into(),
            Kind::Environment => format!("No matching pillar environment for environment '{env}' found"),
            Kind::Source(name) => format!("Failed to load ext_pillar {name}: {detail}"),
            Kind::Decrypt(path) => format!("Failed to decrypt pillar key '{path}': {}", self.failure.cause),
            Kind::Stopped if sls.is_empty() => format!("Pillar rendering stopped: {}", self.failure.cause),
            Kind::Stopped => format!("Pillar rendering stopped in SLS '{sls}': {}", self.failure.cause),
            Kind::Warning => detail,
        }
    }
}

/// `path:line: cause`, then one line for each thing known beside.
impl fmt::Display for Fault {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Failure { stage, spot, chain, excerpt, rendered, .. } = &self.failure;
        write!(out, "{}", harmless(&self.failure.headline()))?;
        if let (Some(excerpt), Some(spot)) = (excerpt, spot) {
            let number = spot.line.unwrap_or_default().to_string();
            write!(out, "\n{number} | {}", harmless(excerpt))?;
            let before = spot.column.map(|column| excerpt.chars().take(column as usize - 1).collect::<String>());
            if let Some(before) = before.filter(|before| before.len() < excerpt.len()) {
                write!(out, "\n{} | {}^", " ".repeat(number.len()), " ".repeat(harmless(&before).chars().count()))?;
            }
        }
        if let Some(rendered) = rendered {
            write!(out, "\nrendered as: {}", harmless(rendered))?;
        }
        write!(out, "\nstage: {stage}")?;
        let origin = spot.as_ref().and_then(|spot| spot.origin.as_ref());
        for (label, text) in [("SLS", self.sls.as_ref()), ("environment", self.env.as_ref()), ("source", origin)] {
            text.map_or(Ok(()), |text| write!(out, ", {label}: {}", harmless(text)))?;
        }
        for link in chain.iter().rev() {
            match link.origin.as_ref() == origin {
                true => write!(out, "\nreached from {}", harmless(&link.short()))?,
                false => write!(out, "\nreached from {link}")?,
            }
        }
        Ok(())
    }
}
