#![no_main]

use saltern::fuzz::GPG;

libfuzzer_sys::fuzz_target!(init: GPG.write_seeds(), |input: &[u8]| GPG.run(input));
