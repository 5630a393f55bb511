//! `cachedir/saltern/state`: what lets minions carry on through a restart. `docs/storage.md` has the format.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::disk::{self, Error, Survives};

const FORMAT: u32 = 1;
const MAX_FILE_BYTES: u64 = 1 << 30;

/// The keys and the serial numbers that must outlast a restart.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Secrets {
    /// The digest of the master's public key. Secrets do not outlive the key pair.
    pub master: String,
    pub publish_key: String,
    /// Unix seconds.
    pub publish_key_made: u64,
    pub session_secret: String,
    /// No publication has had this serial or a higher one.
    pub serials_reserved: u64,
}

/// An accepted minion. A later record of the same id replaces an earlier one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub id: String,
    /// The digest of its public key.
    pub key: String,
    pub holds_publish_key: bool,
    pub on_version_3: bool,
}

/// What was read from the file.
#[derive(Default)]
pub struct Saved {
    pub secrets: Option<Secrets>,
    pub members: Vec<Member>,
    /// Part of the file could not be read, so `members` may lack some.
    pub damaged: bool,
}

/// Reads the file, appends to it, and writes it anew.
pub struct StateFile {
    path: PathBuf,
    /// `None` while the file is not known to be whole.
    appender: Option<File>,
    synced: bool,
}

#[derive(Serialize, Deserialize)]
struct Heading {
    format: u32,
}

impl StateFile {
    pub fn new(cachedir: &Path) -> Self {
        StateFile { path: cachedir.join("saltern/state"), appender: None, synced: true }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn read(&self) -> Result<Saved, Error> {
        let Some(content) = disk::read(&self.path, MAX_FILE_BYTES)? else { return Ok(Saved::default()) };
        let mut rest = content.as_slice();
        let secrets = match rmp_serde::from_read(&mut rest) {
            Ok(Heading { format: FORMAT }) => rmp_serde::from_read(&mut rest).ok(),
            Ok(Heading { format }) => {
                let reason = format!(
                    "it has format {format}, and this release reads {FORMAT}; remove it to have every minion sign in again"
                );
                return Err(Error::unusable(&self.path, reason));
            }
            Err(_) => None,
        };
        let mut saved = Saved { damaged: secrets.is_none(), secrets, members: Vec::new() };
        while !rest.is_empty() && !saved.damaged {
            match rmp_serde::from_read(&mut rest) {
                Ok(member) => saved.members.push(member),
                Err(_) => saved.damaged = true,
            }
        }
        Ok(saved)
    }

    pub fn rewrite(&mut self, secrets: &Secrets, members: impl Iterator<Item = Member>) -> Result<(), Error> {
        self.appender = None;
        let mut content = zeroize::Zeroizing::new([encode(&Heading { format: FORMAT }), encode(secrets)].concat());
        for member in members {
            content.extend(encode(&member));
        }
        self.appender = Some(disk::replace(&self.path, &content, disk::PRIVATE, Survives::PowerLoss)?);
        self.synced = true;
        Ok(())
    }

    /// After a failed write only [`StateFile::rewrite`] mends the file, and nothing is appended until then.
    pub fn is_whole(&self) -> bool {
        self.appender.is_some()
    }

    /// One short write, so that ten thousand sign-ins do not rewrite the file ten thousand times.
    pub fn append(&mut self, member: &Member) -> Result<(), Error> {
        self.synced = false;
        self.write(|file| file.write_all(&encode(member)))
    }

    pub fn sync(&mut self) -> Result<(), Error> {
        if std::mem::replace(&mut self.synced, true) { Ok(()) } else { self.write(|file| file.sync_data()) }
    }

    fn write(&mut self, action: impl FnOnce(&mut File) -> std::io::Result<()>) -> Result<(), Error> {
        let Some(mut file) = self.appender.take() else { return Ok(()) };
        action(&mut file).map_err(Error::to("write", &self.path))?;
        self.appender = Some(file);
        Ok(())
    }
}

fn encode(record: &impl Serialize) -> Vec<u8> {
    rmp_serde::to_vec_named(record).expect("these records hold only text, numbers and flags")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Format 1 as Python's msgpack writes it from the description in docs/storage.md.
    const FORMAT_1: &[u8] = b"\x81\xa6format\x01\
        \x85\xa6master\xa1m\xabpublish_key\xa1p\xb0publish_key_made\x07\xaesession_secret\xa1s\xb0serials_reserved\x09\
        \x84\xa2id\xa3web\xa3key\xa1k\xb1holds_publish_key\xc3\xacon_version_3\xc2";

    fn file_holding(content: &[u8]) -> (tempfile::TempDir, StateFile) {
        let cachedir = tempfile::tempdir().unwrap();
        let file = StateFile::new(cachedir.path());
        disk::replace(file.path(), content, disk::PRIVATE, Survives::Kill).unwrap();
        (cachedir, file)
    }

    #[test]
    fn format_1_is_read_and_written_unchanged() {
        let (_cachedir, mut file) = file_holding(FORMAT_1);
        let Saved { secrets: Some(secrets), members, damaged: false } = file.read().unwrap() else { panic!() };
        assert_eq!((secrets.publish_key.as_str(), secrets.serials_reserved), ("p", 9));
        file.rewrite(&secrets, std::iter::empty()).unwrap();
        file.append(&members[0]).unwrap();
        assert_eq!(std::fs::read(file.path()).unwrap(), FORMAT_1);
    }

    #[test]
    fn a_file_cut_inside_a_record_is_known_to_be_damaged() {
        let end_of_secrets = FORMAT_1.iter().position(|&byte| byte == 0x84).unwrap();
        for length in (0..FORMAT_1.len()).filter(|&length| length != end_of_secrets) {
            assert!(file_holding(&FORMAT_1[..length]).1.read().unwrap().damaged, "{length}");
        }
    }

    #[test]
    fn a_later_format_is_refused_by_number() {
        let error = file_holding(b"\x81\xa6format\x02").1.read().err().unwrap();
        assert!(error.to_string().contains("it has format 2"), "{error}");
    }
}
