//! A Salt master in one binary. `docs/architecture.md` has the map; the only public item is [`main`].

#![deny(unsafe_code)]

#[cfg(panic = "abort")]
compile_error!("saltern needs `panic = \"unwind\"`: a render that runs out of its budget unwinds");

mod access;
mod api;
mod automation;
mod cli;
mod client;
mod cluster;
mod config;
mod daemon;
mod dispatch;
mod document;
mod events;
mod exec;
mod fileserver;
#[cfg(fuzzing)]
pub mod fuzz;
#[cfg(all(test, not(fuzzing)))]
mod fuzz;
mod history;
mod host;
mod inspect;
mod jobs;
mod keys;
mod master;
mod mine;
mod model;
mod net;
mod output;
mod pillar;
mod python;
mod remotes;
mod render;
mod server;
mod simulator;
mod sls;
mod source;
mod store;
mod targeting;
mod transport;
mod util;
mod wire;
mod yaml;

pub use cli::main;
