#![no_main]

use saltern::fuzz::YAML;

libfuzzer_sys::fuzz_target!(init: YAML.write_seeds(), |input: &[u8]| YAML.run(input));
