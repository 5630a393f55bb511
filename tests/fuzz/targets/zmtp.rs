#![no_main]

use saltern::fuzz::ZMTP;

libfuzzer_sys::fuzz_target!(init: ZMTP.write_seeds(), |input: &[u8]| ZMTP.run(input));
