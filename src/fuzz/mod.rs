//! What the fuzzers in `tests/fuzz` call, and `cargo test` as well. No other build has it.

mod cases;
mod envelope;
mod event;
mod gpg;
mod jinja;
mod target;
#[cfg(test)]
mod tests;
mod yaml;
mod zmtp;

use std::cell::Cell;
use std::path::Path;
use std::sync::Once;
use std::{fs, panic};

use crate::model::budget::Budget;

/// Small, so that an input which runs away costs little. It has no clock, so that a finding can be replayed.
const BUDGET: Budget = Budget { steps: 50_000, memory_bytes: 1 << 20, output_bytes: 64 << 10, ..Budget::UNLIMITED };
const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fuzz");

pub const ENVELOPE: Fuzzer = Fuzzer { name: "envelope", check: envelope::check, seeds: envelope::seeds };
pub const EVENT: Fuzzer = Fuzzer { name: "event", check: event::check, seeds: event::seeds };
pub const GPG: Fuzzer = Fuzzer { name: "gpg", check: gpg::check, seeds: gpg::seeds };
pub const JINJA: Fuzzer = Fuzzer { name: "jinja", check: jinja::check, seeds: jinja::seeds };
pub const TARGET: Fuzzer = Fuzzer { name: "target", check: target::check, seeds: target::seeds };
pub const YAML: Fuzzer = Fuzzer { name: "yaml", check: yaml::check, seeds: yaml::seeds };
pub const ZMTP: Fuzzer = Fuzzer { name: "zmtp", check: zmtp::check, seeds: zmtp::seeds };

/// The first byte of an input is its `choice`: a dialect, a kind of file, or the size of the pieces that it arrives in.
pub struct Fuzzer {
    name: &'static str,
    check: fn(choice: usize, data: &[u8]),
    seeds: fn() -> Vec<Vec<u8>>,
}

thread_local! {
    static HAS_PANICKED: Cell<bool> = const { Cell::new(false) };
}

impl Fuzzer {
    /// Panics if a property fails, or if anything panicked and was caught. Needs `budget::STACK_BYTES` of stack.
    pub fn run(&self, input: &[u8]) {
        let Some((&choice, data)) = input.split_first() else { return };
        watch_for_panics();
        HAS_PANICKED.set(false);
        (self.check)(choice.into(), data);
        assert!(!HAS_PANICKED.get(), "a panic was turned into an error");
    }

    /// Writes the seeds into the directory that `FUZZ_SEEDS` names, if it is set.
    #[cfg(fuzzing)]
    pub fn write_seeds(&self) {
        let Some(folder) = std::env::var_os("FUZZ_SEEDS") else { return };
        for (number, seed) in self.seeds_and_findings().iter().enumerate() {
            fs::write(Path::new(&folder).join(format!("seed-{number}")), seed).expect("FUZZ_SEEDS can be written to");
        }
    }

    fn seeds_and_findings(&self) -> Vec<Vec<u8>> {
        let findings = files_in(&Path::new(FOLDER).join("findings"));
        let own = findings.into_iter().filter(|(name, _)| name.split('-').next() == Some(self.name));
        (self.seeds)().into_iter().chain(own.map(|(_, input)| input)).collect()
    }
}

/// A budget that runs out unwinds without calling the hook, so the hook sees only real panics, caught or not.
fn watch_for_panics() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !panic.payload_as_str().is_some_and(crate::yaml::is_panic_for_tag) {
                HAS_PANICKED.set(true);
                report(panic);
            }
        }));
    });
}

fn seed(choice: usize, data: impl AsRef<[u8]>) -> Vec<u8> {
    [&[choice as u8], data.as_ref()].concat()
}

/// Names and contents, in order.
fn files_in(folder: &Path) -> Vec<(String, Vec<u8>)> {
    let entries = fs::read_dir(folder).unwrap().map(Result::unwrap);
    let read = |entry: fs::DirEntry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap());
    let mut files: Vec<_> = entries.map(read).collect();
    files.sort();
    files
}
