//! Opening a file to certain users and nobody else, with a POSIX access list.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use parking_lot::Mutex;
use rustix::fs::{XattrFlags, getxattr, setxattr};
use rustix::io::Errno;

use super::disk::Error;

pub const READ: u16 = 4;
pub const WRITE: u16 = 2;
pub const ENTER: u16 = 1;

/// Linux keeps the list in this attribute: a version, then for each entry its tag, rights and id, sorted.
const ATTRIBUTE: &str = "system.posix_acl_access";
const VERSION: [u8; 4] = 2_u32.to_le_bytes();
const MAX_ATTRIBUTE_BYTES: usize = 64 << 10;
const USER_TAG: u16 = 0x02;
const OWNER: Holder = (0x01, u32::MAX);
const GROUP: Holder = (0x04, u32::MAX);
const MASK: Holder = (0x10, u32::MAX);
const OTHERS: Holder = (0x20, u32::MAX);

/// A tag and an id.
type Holder = (u16, u32);

/// Who, besides its owner, is let into a file.
#[derive(Clone, Copy, PartialEq)]
pub enum Guest {
    User(u32),
    /// The file's own.
    Group,
}

impl Guest {
    fn holder(self) -> Holder {
        match self {
            Guest::User(uid) => (USER_TAG, uid),
            Guest::Group => GROUP,
        }
    }
}

/// Adds to what the file allows already.
pub fn allow(path: &Path, guests: &[Guest], rights: u16) -> Result<(), Error> {
    change(path, |entries| {
        // A user's own entry replaces what others may do, and the mask limits it.
        let rights = rights | entries.get(&OTHERS).unwrap_or(&0);
        let group = entries.get(&GROUP).copied().unwrap_or(0);
        *entries.entry(MASK).or_insert(group) |= rights;
        for guest in guests.iter() {
            *entries.entry(guest.holder()).or_default() |= rights;
        }
    })
}

/// Leaves them only what their groups, or everybody, may do.
pub fn withdraw(path: &Path, guests: &[Guest]) -> Result<(), Error> {
    change(path, |entries| {
        for guest in guests.iter() {
            _ = entries.remove(&guest.holder());
        }
        // No list may lack this entry.
        entries.entry(GROUP).or_default();
    })
}

fn change(path: &Path, edit: impl FnOnce(&mut BTreeMap<Holder, u16>)) -> Result<(), Error> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let failed = Error::to("set the access list of", path);
    let mut entries = read(path).map_err(failed)?;
    edit(&mut entries);
    let mut list = VERSION.to_vec();
    for ((tag, id), rights) in entries {
        list.extend([&tag.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat());
    }
    setxattr(path, ATTRIBUTE, &list, XattrFlags::empty()).map_err(|errno| failed(errno.into()))
}

fn read(path: &Path) -> io::Result<BTreeMap<Holder, u16>> {
    let mut list = vec![0; MAX_ATTRIBUTE_BYTES];
    match getxattr(path, ATTRIBUTE, &mut list[..]) {
        Ok(length) => {
            let (entries, _) = list.get(VERSION.len()..length).unwrap_or_default().as_chunks();
            let entries = entries.iter().map(|&entry| u64::from_le_bytes(entry));
            Ok(entries.map(|entry| ((entry as u16, (entry >> 32) as u32), (entry >> 16) as u16)).collect())
        }
        Err(Errno::NODATA) => {
            let mode = path.metadata()?.mode() as u16;
            Ok([(OWNER, (mode >> 6) & 7), (GROUP, (mode >> 3) & 7), (OTHERS, mode & 7)].into())
        }
        Err(errno) => Err(errno.into()),
    }
}
