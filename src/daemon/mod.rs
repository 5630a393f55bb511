//! Wires the parts together, and handles signals.
