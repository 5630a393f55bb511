//! Who may call a runner, and in whose name it then runs.

use super::{report, work};
use crate::access::{AccessError, Principal};
use crate::master::Master;
use crate::model::pack::{Bin, Map};
use crate::model::{Fields, Packed};

/// The field of an admitted request that says whose rights count.
pub(super) const AUTHOR: &str = "saltern_author";

/// Such a runner needs no grant: it does only what its caller's rights on minions allow.
pub fn checks_rights_itself(name: &str) -> bool {
    work::RUNNERS.iter().chain(report::RUNNERS).any(|runner| runner.name() == name)
}

/// Does no I/O. `arg` is a list and `kwarg` a map, as the runner will get them.
pub fn authorize(
    master: &Master,
    principal: &Principal,
    name: &str,
    arg: Packed<'_>,
    kwarg: Packed<'_>,
) -> Result<(), AccessError> {
    if checks_rights_itself(name) { Ok(()) } else { master.access.authorize_runner(principal, name, arg, kwarg) }
}

/// A copy of the request without the fields `except`, and without what its sender says of who they are.
pub fn in_name_of(load: &Fields<'_>, except: &[&str], user: &str, author: &[u8]) -> Map {
    Map::copy_of(load, &[except, &["user", AUTHOR]].concat()).with("user", user).with(AUTHOR, Bin(author))
}
