//! Parses arguments, calls, and prints.

/// Runs the `master` program with the process's arguments.
pub fn main() -> std::process::ExitCode {
    std::process::ExitCode::FAILURE
}
