//! Wires the parts together, and looks after the process.

pub mod logging;
