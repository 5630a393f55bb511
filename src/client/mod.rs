//! Connecting to a running master, as Salt's own tools do.
