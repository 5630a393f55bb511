//! Text to values: Jinja, gpg and the pipeline. Opens no file; it is handed what it reads.

mod document;
mod failure;
pub mod gpg;
pub mod jinja;
mod pipeline;
mod plain;
mod secrets;
mod stages;

pub use document::Document;
pub use failure::{Failure, FailureKind, Spot};
pub use pipeline::{ForeignRenderers, Job, RenderContext, Renderers, Undecrypted};
pub use secrets::{MASK, Secrets};
pub use stages::{built_in_renderer, renderers_named, shebang};
