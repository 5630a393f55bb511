//! What the git remotes serve, whether the configuration fits them, and the webhooks of their hosts.

pub mod forges;
pub mod pins;
pub mod settings;
pub mod status;
