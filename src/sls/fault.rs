//! What went wrong in a render, as the minion is told it and as the operator reads it.

use std::borrow::Cow;
use std::fmt;

use crate::model::text::{WITHOUT_MASTER, sanitize};
use crate::render::{Failure, FailureKind, Spot};
use crate::store::pillar_errors::{Place, Report};

const NEEDS_MASTER: &str = "needs_master";
const NO_TOP_FILE: &str = "no_top_file";

/// An error or a warning of a render, with the SLS and the environment that it is about.
#[derive(Clone, Debug)]
pub struct SlsError {
    pub kind: Kind,
    pub env: Option<String>,
    pub sls: Option<String>,
    pub failure: Failure,
}

/// What went wrong, which decides the sentence in `_errors`.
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
    Source(Cow<'static, str>),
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

impl SlsError {
    pub fn new(kind: Kind, failure: Failure) -> Self {
        SlsError { kind, env: None, sls: None, failure }
    }

    pub fn about(self, env: &str, sls: Option<&str>) -> Self {
        SlsError { env: Some(env.to_owned()), sls: sls.map(str::to_owned), ..self }
    }

    pub fn report(self, safe_render_error: bool) -> Report {
        let message = self.message(safe_render_error);
        let kind = if self.failure.kind == FailureKind::NoTopFile { NO_TOP_FILE } else { self.kind.name() };
        let Failure { stage, cause, spot, chain, excerpt, rendered, said, .. } = self.failure;
        Report {
            // Those words pass through templates as the text of an error, so nothing else tells this kind.
            kind: if cause.contains(WITHOUT_MASTER) { NEEDS_MASTER } else { kind }.into(),
            message,
            cause: said.iter().fold(cause, |cause, said| format!("{cause}; it said: {said}")),
            column: spot.as_ref().and_then(|spot| spot.column),
            place: spot.map(place_of).unwrap_or_default(),
            stage: stage.into(),
            environment: self.env,
            sls: self.sls,
            chain: chain.into_iter().map(place_of).collect(),
            excerpt,
            rendered,
        }
    }

    /// The entry in `_errors`. Scripts match these sentences, so they are Salt's word for word.
    fn message(&self, safe_render_error: bool) -> String {
        let env = self.env.as_deref().unwrap_or_default();
        let sls = self.sls.as_deref().unwrap_or_default();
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

pub fn place_of(spot: Spot) -> Place {
    Place { path: Some(spot.path), line: spot.line, source: spot.origin }
}

impl Report {
    /// Whether it is only a fleet's export that cannot tell what the master would have.
    pub fn needs_master(&self) -> bool {
        self.kind == NEEDS_MASTER
    }

    pub fn lacks_top_file(&self) -> bool {
        self.kind == NO_TOP_FILE
    }

    /// `path:line: cause`, in one line.
    pub fn headline(&self) -> String {
        let place = self.place.path.as_ref().map(|_| format!("{}: ", self.place));
        format!("{}{}", place.unwrap_or_default(), sanitize(&self.cause))
    }
}

/// `path:line`.
impl fmt::Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&sanitize(self.path.as_deref().unwrap_or_default()))?;
        self.line.map_or(Ok(()), |line| write!(out, ":{line}"))
    }
}

/// `path:line: cause`, then one line for each thing known beside.
impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.headline())?;
        if let (Some(excerpt), Some(line)) = (&self.excerpt, self.place.line) {
            write!(out, "\n{line} | {}", sanitize(excerpt))?;
            let before = self.column.and_then(|column| excerpt.char_indices().nth(column.checked_sub(1)? as usize));
            if let Some((end, _)) = before {
                let indent: String =
                    sanitize(&excerpt[..end]).chars().map(|c| if c == '\t' { c } else { ' ' }).collect();
                write!(out, "\n{} | {indent}^", " ".repeat(line.to_string().len()))?;
            }
        }
        if let Some(rendered) = &self.rendered {
            write!(out, "\nrendered as: {}", sanitize(rendered))?;
        }
        write!(out, "\nstage: {}", sanitize(&self.stage))?;
        for (label, text) in [("SLS", &self.sls), ("environment", &self.environment), ("source", &self.place.source)] {
            text.as_ref().map_or(Ok(()), |text| write!(out, ", {label}: {}", sanitize(text)))?;
        }
        for link in self.chain.iter().rev() {
            write!(out, "\nreached from {link}")?;
            if let Some(source) = link.source.as_ref().filter(|_| link.source != self.place.source) {
                write!(out, " ({})", sanitize(source))?;
            }
        }
        Ok(())
    }
}
