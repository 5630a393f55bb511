//! A Salt master in one binary. `docs/architecture.md` has the map; the only public item is [`main`].

#![deny(unsafe_code)]

mod automation;
mod cli;
mod client;
mod config;
mod daemon;
#[cfg(fuzzing)]
pub mod fuzz;
#[cfg(all(test, not(fuzzing)))]
mod fuzz;
mod host;
mod model;
mod output;
mod render;
mod server;
mod services;
mod source;
mod store;
mod wire;
mod yaml;

pub use cli::main;
