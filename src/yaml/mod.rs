//! YAML 1.1 as Salt reads and writes it.

mod argument;
mod documents;
mod dump;
mod load;
mod quick;
mod scalar;

pub use argument::{argument, keyword};
pub use documents::{Documents, Provenance};
pub use dump::{Dumper, Style, dump, dump_in_parts, scalar_text};
#[cfg(any(test, fuzzing))]
pub use load::is_panic_for_tag;
pub use load::{Dialect, Error, KeyOffsets, load, load_with_offsets};
pub use scalar::resolves_to_text;
