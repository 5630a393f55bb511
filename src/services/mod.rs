//! Salt's rules for keys, pillar, files, jobs and events. Knows no frames and no sockets.

pub mod files;
pub mod pillar;
