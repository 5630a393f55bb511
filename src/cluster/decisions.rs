//! What a process decides when it connects to the database. These functions do no I/O; `control::joining` asks the
//! database for their arguments, and carries out their answers.
//!
//! Joining has three steps. [`import`] says whether this machine's files go into the database. [`has_lost_records`] says
//! whether the database was restored from a backup, in which case a new epoch starts and every node reads all of it again.
//! [`resume`] says where in the log this process goes on.

use super::database::{DatabaseError, Head};
use crate::store::replication::Position;

/// What a process connects for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// The daemon.
    Node,
    /// `master key` while the daemon runs, which writes the key files.
    KeysBesideDaemon,
    /// `master key` while no daemon runs.
    KeysAlone,
    Import,
    Export,
}

/// Whether this machine's files are added to the database.
#[derive(Debug, PartialEq)]
pub enum Import {
    Yes,
    /// A node without keys may have filled the database first, which must not cost the fleet its keys.
    IfStoreHasNoKeys,
    No,
    /// The process must stop.
    NothingToExport,
}

/// How a process goes on after it has connected.
#[derive(Debug, PartialEq)]
pub enum Resume {
    /// Its position stays as it is.
    Unchanged,
    /// It makes the key files equal to the database's keys, and then follows the log.
    CompareKeys {
        /// How far the files had followed this epoch. Without it, keys that only the files have are set aside.
        known: Option<Position>,
        from: Position,
    },
}

/// `is_empty`: no node has finished filling the database.
pub fn import(role: Role, position: Option<Position>, head: Head, is_empty: bool) -> Import {
    match role {
        Role::Export if is_empty => Import::NothingToExport,
        Role::Import => Import::Yes,
        _ if is_empty => Import::Yes,
        Role::Node | Role::KeysAlone if known_position(position, head).is_none() => Import::IfStoreHasNoKeys,
        _ => Import::No,
    }
}

/// Whether this node has seen records that the database no longer has. Each connection skips a range of sequence numbers,
/// a gap. So after a restore the node's position is either beyond the head, or inside the gap that a later connection left.
pub fn has_lost_records(position: Position, head: Head, is_in_gap: bool) -> bool {
    position.epoch == head.epoch && (position.seq > head.seq || is_in_gap)
}

/// Whether this node was away for so long that the database has dropped rows which told of removals.
pub fn has_missed_removals(position: Position, head: Head) -> bool {
    position.seq < head.forgotten
}

/// `has_joined`: this process has compared all keys on an earlier connection.
pub fn resume(role: Role, position: Option<Position>, head: Head, has_joined: bool) -> Resume {
    let known = known_position(position, head);
    let seq = match role {
        Role::KeysBesideDaemon | Role::Import => return Resume::Unchanged,
        _ if has_joined && known.is_some_and(|own| !has_missed_removals(own, head)) => return Resume::Unchanged,
        // Only what the command itself does is left to follow.
        Role::KeysAlone => head.seq,
        Role::Export => 0,
        Role::Node => known.map_or(0, |known| known.seq),
    };
    Resume::CompareKeys { known, from: Position { epoch: head.epoch, seq } }
}

/// Whether a record was written in the epoch that this node follows. An epoch is named by the sequence number at which it
/// began. Older records are read again after a restore, and their jobs and events must not be sent a second time.
pub fn is_in_epoch(position: Option<Position>, seq: i64) -> bool {
    position.is_some_and(|position| seq > position.epoch)
}

/// A daemon that has followed the database before starts while it is unavailable, and serves from its files.
pub fn starts_despite(error: &DatabaseError, role: Role, saved: Option<Position>) -> bool {
    role == Role::Node && saved.is_some() && !matches!(error, DatabaseError::Incompatible(_))
}

/// A position in another epoch says nothing about this one.
fn known_position(position: Option<Position>, head: Head) -> Option<Position> {
    position.filter(|position| position.epoch == head.epoch)
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEAD: Head = Head { epoch: 100, seq: 200, key_epoch: 0, forgotten: 120 };
    const STALE: Option<Position> = Some(Position { epoch: 100, seq: 110 });
    const BEHIND: Option<Position> = Some(Position { epoch: 100, seq: 150 });
    const OTHER_EPOCH: Option<Position> = Some(Position { epoch: 10, seq: 150 });

    #[test]
    fn files_are_imported_into_an_empty_store_or_on_request() {
        let table = [
            // Role, position, whether the store is empty, and the decision.
            (Role::Node, None, true, Import::Yes),
            (Role::Node, BEHIND, true, Import::Yes),
            (Role::Node, None, false, Import::IfStoreHasNoKeys),
            (Role::Node, OTHER_EPOCH, false, Import::IfStoreHasNoKeys),
            (Role::Node, BEHIND, false, Import::No),
            (Role::KeysAlone, None, true, Import::Yes),
            (Role::KeysAlone, None, false, Import::IfStoreHasNoKeys),
            (Role::KeysAlone, BEHIND, false, Import::No),
            (Role::KeysBesideDaemon, BEHIND, true, Import::Yes),
            (Role::KeysBesideDaemon, None, false, Import::No),
            (Role::Import, None, true, Import::Yes),
            (Role::Import, BEHIND, false, Import::Yes),
            (Role::Export, BEHIND, true, Import::NothingToExport),
            (Role::Export, None, false, Import::No),
        ];
        for (role, position, is_empty, expected) in table {
            assert_eq!(import(role, position, HEAD, is_empty), expected, "{role:?} {position:?} {is_empty}");
        }
    }

    #[test]
    fn a_restore_shows_as_a_position_beyond_the_head_or_in_a_gap() {
        let table = [
            // The node's epoch and sequence number, whether that is in a gap, and whether records are lost.
            (100, 150, false, false),
            (100, 200, false, false),
            (100, 201, false, true),
            (100, 150, true, true),
            // Another node has noticed already, or it is another database.
            (10, 201, false, false),
            (10, 150, true, false),
        ];
        for (epoch, seq, is_in_gap, expected) in table {
            assert_eq!(
                has_lost_records(Position { epoch, seq }, HEAD, is_in_gap),
                expected,
                "{epoch} {seq} {is_in_gap}"
            );
        }
    }

    #[test]
    fn keys_are_compared_once_for_each_process_and_epoch() {
        let compare = |known, seq| Resume::CompareKeys { known, from: Position { epoch: HEAD.epoch, seq } };
        let table = [
            // Role, position, whether the process has joined before, and the decision.
            (Role::Node, None, false, compare(None, 0)),
            (Role::Node, BEHIND, false, compare(BEHIND, 150)),
            (Role::Node, BEHIND, true, Resume::Unchanged),
            (Role::Node, STALE, true, compare(STALE, 110)),
            (Role::Node, OTHER_EPOCH, false, compare(None, 0)),
            (Role::Node, OTHER_EPOCH, true, compare(None, 0)),
            (Role::KeysAlone, None, false, compare(None, 200)),
            (Role::KeysAlone, BEHIND, false, compare(BEHIND, 200)),
            (Role::KeysAlone, BEHIND, true, Resume::Unchanged),
            (Role::Export, BEHIND, false, compare(BEHIND, 0)),
            (Role::KeysBesideDaemon, OTHER_EPOCH, false, Resume::Unchanged),
            (Role::Import, None, false, Resume::Unchanged),
        ];
        for (role, position, has_joined, expected) in table {
            assert_eq!(resume(role, position, HEAD, has_joined), expected, "{role:?} {position:?} {has_joined}");
        }
    }

    #[test]
    fn records_from_before_a_restore_are_not_in_the_epoch() {
        for (position, seq, expected) in
            [(BEHIND, 99, false), (BEHIND, 100, false), (BEHIND, 101, true), (None, 101, false)]
        {
            assert_eq!(is_in_epoch(position, seq), expected, "{position:?} {seq}");
        }
    }

    #[test]
    fn only_a_former_member_starts_without_the_store() {
        let unavailable = DatabaseError::Unavailable(String::new());
        let incompatible = DatabaseError::Incompatible(String::new());
        let table = [
            (&unavailable, Role::Node, BEHIND, true),
            (&unavailable, Role::Node, None, false),
            (&incompatible, Role::Node, BEHIND, false),
            (&unavailable, Role::KeysAlone, BEHIND, false),
            (&unavailable, Role::Export, BEHIND, false),
        ];
        for (error, role, saved, expected) in table {
            assert_eq!(starts_despite(error, role, saved), expected, "{error:?} {role:?} {saved:?}");
        }
    }
}
