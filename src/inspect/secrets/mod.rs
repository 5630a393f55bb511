//! Finding the PGP messages in the files of a tree, and choosing the keys to encrypt to.

mod rekey;

use std::ops::Range;
use std::path::Path;

pub use self::rekey::{Rekeyed, rekey};
use super::Progress;
use crate::config::Limits;
use crate::host::gpg_home::GpgHome;
use crate::model::text::shorten;
use crate::model::{RelPath, Secret};
use crate::render::gpg::{self, KeyFile, KeyFormat, KeyRing, Recipient};
use crate::source::Snapshot;
use crate::store::disk;
use crate::store::pillar_errors::Place;

const MOST_KEY_FILE_BYTES: u64 = 16 << 20;
/// Between the markers of an example in a manual, there are fewer letters and digits than this.
const LEAST_DIGITS: usize = 32;

/// One line of `master secret list`.
pub struct Listed {
    pub place: Place,
    pub recipients: Vec<String>,
    /// Why the key ring does not open it.
    pub problem: Option<String>,
}

/// The messages in a file, as it is written.
struct Messages {
    spans: Vec<Range<usize>>,
    /// Where a BEGIN or END line stands that belongs to none of them.
    strays: Vec<usize>,
}

impl Messages {
    fn within(text: &[u8]) -> Self {
        let digits = |span: &Range<usize>| text[span.clone()].iter().filter(|it| it.is_ascii_alphanumeric()).count();
        let of_markers = gpg::BEGIN.iter().chain(gpg::END).filter(|it| it.is_ascii_alphanumeric()).count();
        let (spans, examples): (Vec<_>, Vec<_>) =
            gpg::messages(text).partition(|span| digits(span) >= of_markers + LEAST_DIGITS);
        let markers = [gpg::BEGIN, gpg::END].into_iter().flat_map(|marker| memchr::memmem::find_iter(text, marker));
        let strays = markers.filter(|at| !spans.iter().chain(&examples).any(|span| span.contains(at))).collect();
        Messages { spans, strays }
    }
}

/// `warn` is told of what looks like a part of a message.
pub fn list(
    tree: &dyn Snapshot,
    ring: &KeyRing,
    limits: &Limits,
    progress: Progress<'_>,
    warn: &dyn Fn(&str),
) -> Result<Vec<Listed>, String> {
    let mut listed = Vec::new();
    let files = tree.files()?;
    for (done, path) in files.iter().enumerate() {
        let text = read(tree, path, limits, warn).unwrap_or_default();
        let place = |at| place_in(tree, path, &text, at);
        let messages = Messages::within(&text);
        messages.strays.iter().for_each(|&at| warn(&stray_at(&place(at))));
        for span in messages.spans {
            let entry = |recipients, problem| Listed { place: place(span.start), recipients, problem };
            let opened = gpg::open(ring, &text[span.clone()], limits.secret_bytes);
            let problem = opened.as_ref().err().map(ToString::to_string);
            listed.push(entry(gpg::recipients_of(&text[span.clone()]).unwrap_or_default(), problem));
            let inner = opened.iter().flat_map(|secret| recipients_within(secret.expose(), ring, limits));
            listed.extend(inner.map(|recipients| entry(recipients, None)));
        }
        progress(done + 1, files.len());
    }
    Ok(listed)
}

/// Those of each message in a plaintext that the ring opens, as `#!gpg|yaml|gpg` does. Any other is a value like any text.
fn recipients_within(plaintext: &[u8], ring: &KeyRing, limits: &Limits) -> Vec<Vec<String>> {
    let messages = Messages::within(plaintext).spans.into_iter().map(|span| &plaintext[span]);
    let own = messages.filter(|message| gpg::open(ring, message, limits.secret_bytes).is_ok());
    own.flat_map(gpg::recipients_of).collect()
}

/// The keys of the home that it can also decrypt with.
pub fn keys_of_master(home: &GpgHome) -> Result<Vec<Recipient>, String> {
    let ring = home.key_ring();
    let own = ring.ids();
    let keys = Recipient::all_in(&home.files()?, |id| own.iter().any(|known| known == id))?;
    if keys.is_empty() {
        let cause = ring.problems().first().map_or("it has no secret key, or that has expired", String::as_str);
        return Err(format!("{} has no key to encrypt to: {cause}", home.directory().display()));
    }
    Ok(keys)
}

/// The one public key in the home that has this name.
pub fn key_called(home: &GpgHome, name: &str) -> Result<Vec<Recipient>, String> {
    let (called, others): (Vec<_>, Vec<_>) =
        Recipient::all_in(&home.files()?, |_| true)?.into_iter().partition(|key| key.is_called(name));
    let choices = |keys: &[Recipient]| keys.iter().map(|key| format!("\n  {key}")).collect::<String>();
    let [name, home] = [shorten(name), home.directory().display().to_string()];
    match called.len() {
        1 => Ok(called),
        0 => Err(format!("'{name}' is no file, and no key in {home} that can be encrypted to{}", choices(&others))),
        _ => Err(format!("several keys in {home} fit '{name}'; give the id of one{}", choices(&called))),
    }
}

/// Those of `gpg --export`, with or without armor.
pub fn keys_in_file(path: &Path) -> Result<Vec<Recipient>, String> {
    let content = Secret::new(disk::read_any(path, MOST_KEY_FILE_BYTES).map_err(|error| error.to_string())?);
    let file = KeyFile { name: path.display().to_string(), format: KeyFormat::Packets, content };
    let keys = Recipient::all_in(&[file], |_| true)?;
    if keys.is_empty() {
        return Err(format!("{} has no PGP public key that can be encrypted to, or that has expired", path.display()));
    }
    Ok(keys)
}

fn read(tree: &dyn Snapshot, path: &RelPath, limits: &Limits, warn: &dyn Fn(&str)) -> Option<std::sync::Arc<Vec<u8>>> {
    tree.read(path, limits.pillar_file_bytes).inspect_err(|cause| warn(&format!("left out a file: {cause}"))).ok()?
}

fn place_in(tree: &dyn Snapshot, path: &RelPath, text: &[u8], offset: usize) -> Place {
    let line = memchr::memchr_iter(b'\n', &text[..offset]).count() as u32 + 1;
    Place { path: Some(tree.location(path.as_str())), line: Some(line), source: tree.origin().map(String::from) }
}

fn stray_at(place: &Place) -> String {
    format!("{place}: this BEGIN or END line belongs to no whole PGP message, so it counts as plain text")
}
