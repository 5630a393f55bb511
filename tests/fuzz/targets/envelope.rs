#![no_main]

use saltern::fuzz::ENVELOPE;

libfuzzer_sys::fuzz_target!(init: ENVELOPE.write_seeds(), |input: &[u8]| ENVELOPE.run(input));
