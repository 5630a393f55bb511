//! Each fuzzer's seeds and past findings, and damaged copies of them.

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{RngSeed, TestRunner};

use super::*;
use crate::model::budget::{self, Abort};

/// Where, how many bytes go, and what comes instead.
type Edit = (Index, usize, Vec<u8>);

fn holds(fuzzer: Fuzzer, cases: u32) {
    let test = move || {
        let seeds = fuzzer.seeds_and_findings();
        for seed in &seeds {
            assert!(panic::catch_unwind(|| fuzzer.run(seed)).is_ok(), "the input was {}", seed.escape_ascii());
        }
        let edit = (any::<Index>(), 0..3_usize, prop::collection::vec(prop_oneof![any::<u8>(), 32..127_u8], 0..3));
        let inputs = (prop::sample::select(seeds), prop::collection::vec(edit, 1..3)).prop_map(damaged);
        let config =
            ProptestConfig { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() };
        let outcome = TestRunner::new(config).run(&inputs, |input| {
            fuzzer.run(&input);
            Ok(())
        });
        outcome.unwrap();
    };
    std::thread::Builder::new().stack_size(budget::STACK_BYTES).spawn(test).unwrap().join().unwrap();
}

fn damaged((mut input, edits): (Vec<u8>, Vec<Edit>)) -> Vec<u8> {
    for (at, length, bytes) in edits {
        let at = at.index(input.len() + 1);
        input.splice(at..input.len().min(at + length), bytes);
    }
    input
}

#[test]
fn a_caught_panic_is_a_finding_and_a_spent_budget_is_not() {
    let check =
        |choice, _: &[u8]| _ = budget::catch(|| if choice == 0 { budget::abort(Abort::Depth) } else { panic!() });
    let fuzzer = Fuzzer { name: "", check, seeds: Vec::new };
    assert_eq!([1, 0].map(|choice| panic::catch_unwind(|| fuzzer.run(&[choice])).is_ok()), [false, true]);
}

#[test]
fn envelopes() {
    holds(ENVELOPE, 2000);
}

#[test]
fn events() {
    holds(EVENT, 1000);
}

#[test]
fn gpg_files_and_messages() {
    holds(GPG, 200);
}

#[test]
fn templates() {
    holds(JINJA, 1000);
}

#[test]
fn targets() {
    holds(TARGET, 500);
}

#[test]
fn yaml_documents() {
    holds(YAML, 1000);
}

#[test]
fn zmtp_streams() {
    holds(ZMTP, 300);
}
