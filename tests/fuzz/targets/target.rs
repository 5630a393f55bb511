#![no_main]

use saltern::fuzz::TARGET;

libfuzzer_sys::fuzz_target!(init: TARGET.write_seeds(), |input: &[u8]| TARGET.run(input));
