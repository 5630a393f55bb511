//! Values, their encodings, validated names and target expressions.

pub mod arena;
pub mod argument;
pub mod batch;
pub mod budget;
mod call_error;
mod compare;
mod containers;
pub mod exact;
pub mod folded;
pub mod glob;
pub mod json;
pub mod lookup;
pub mod merge;
pub mod msgpack;
mod names;
pub mod net;
pub mod pack;
pub mod print;
pub mod regex;
mod secret;
pub mod shape;
pub mod target;
pub mod text;
pub mod time;
mod value;

pub use arena::Arena;
pub use call_error::CallError;
pub use compare::sort_by_key;
pub use containers::{Dict, Flavor, List};
pub use msgpack::{Fields, FieldsBuf, Packed, PackedBuf};
pub use names::{Jid, MinionId, NameError, RelPath, SaltEnv};
pub use secret::{CREDENTIALS, Secret};
pub use value::{Missing, Object, Range, Value, View, ViewKind, wrong_type};
