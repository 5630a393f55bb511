#![no_main]

use saltern::fuzz::JINJA;

libfuzzer_sys::fuzz_target!(init: JINJA.write_seeds(), |input: &[u8]| JINJA.run(input));
