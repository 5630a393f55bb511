//! Records on disk, in Salt's layout.
