//! Key rings and child programs.
