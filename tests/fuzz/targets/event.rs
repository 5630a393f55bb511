#![no_main]

use saltern::fuzz::EVENT;

libfuzzer_sys::fuzz_target!(init: EVENT.write_seeds(), |input: &[u8]| EVENT.run(input));
