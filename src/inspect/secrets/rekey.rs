//! Encrypting the secrets of a working copy to other keys. Only ciphertext is ever written.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};

use foldhash::HashMap;
use tempfile::{Builder, TempPath};

use super::{Messages, place_in, recipients_within, stray_at};
use crate::config::Limits;
use crate::host::interrupts::Interrupts;
use crate::inspect::Progress;
use crate::render::gpg::{self, KeyRing, Recipient};
use crate::source::Checkout;

const DRAFT_PREFIX: &str = ".rekey-";
const SCANNED_BYTES: u64 = 1 << 20;

/// The result of `master secret rekey`.
#[derive(Default)]
pub struct Rekeyed {
    pub files: Vec<String>,
    pub secrets: usize,
    /// The secrets that were encrypted to just those keys already.
    pub kept: usize,
}

/// A file's new content and its old, each ready to take its place by a rename.
struct Draft {
    path: PathBuf,
    new: TempPath,
    old: TempPath,
}

/// An error names every secret that stands in the way. No file is changed then.
pub fn rekey(
    checkout: &Checkout,
    ring: &KeyRing,
    recipients: &[Recipient],
    limits: &Limits,
    progress: Progress<'_>,
    warn: &dyn Fn(&str),
) -> Result<Rekeyed, String> {
    let tree = &*checkout.tree(Path::new(""));
    let mut rekeyer = Rekeyer { ring, recipients, limits, done: HashMap::default(), outcome: Rekeyed::default() };
    let mut faults = Vec::new();
    // It outlives the drafts, which remove their files.
    let interrupts = Interrupts::put_off();
    let go_on = || if interrupts.has_come() { Err("interrupted; no file was changed") } else { Ok(()) };
    let mut drafts: Vec<Draft> = Vec::new();
    let top = checkout.path().canonicalize().map_err(|error| format!("{}: {error}", checkout.path().display()))?;
    let files = tree.files()?;
    for (done, name) in files.iter().enumerate() {
        progress(done + 1, files.len());
        go_on()?;
        if name.as_str().rsplit('/').next().is_some_and(|last| last.starts_with(DRAFT_PREFIX)) {
            warn(&format!("{} is a draft of a rekey that was killed; delete it", tree.location(name.as_str())));
            continue;
        }
        let old = match tree.read(name, limits.pillar_file_bytes) {
            Ok(Some(old)) if gpg::mentions_message(&old) => old,
            Ok(_) => continue,
            Err(_) if matches!(mentions_message(&top.join(name.as_str())), Ok(false)) => continue,
            Err(cause) => {
                faults.push(cause);
                continue;
            }
        };
        let shown = tree.location(name.as_str());
        let path = top.join(name.as_str()).canonicalize().map_err(|error| format!("{shown}: {error}"))?;
        let messages = Messages::within(&old);
        if path != top.join(name.as_str()) {
            // A link within the tree leads to a file that has its own turn.
            let is_out = !path.starts_with(&top) && !messages.spans.is_empty();
            faults.extend(is_out.then(|| format!("{shown} has secrets, and is a link that leads out of the tree")));
            continue;
        }
        messages.strays.iter().for_each(|&at| warn(&stray_at(&place_in(tree, name, &old, at))));
        let mut new = Vec::new();
        let mut copied = 0;
        for span in messages.spans {
            new.extend_from_slice(&old[copied..span.start]);
            copied = span.end;
            match rekeyer.message(&old[span.clone()]) {
                Ok(message) => new.extend(message),
                Err(cause) => faults.push(format!("{}: {cause}", place_in(tree, name, &old, span.start))),
            }
        }
        new.extend_from_slice(&old[copied..]);
        if faults.is_empty() && new != *old {
            let draft = Draft::write(path, &new, &old).map_err(|error| format!("cannot write {shown}: {error}"));
            draft.map(|draft| drafts.push(draft)).unwrap_or_else(|fault| faults.push(fault));
            rekeyer.outcome.files.push(shown);
        }
    }
    if !faults.is_empty() {
        return Err(format!("{}\nno file was changed", faults.join("\n")));
    }
    go_on()?;
    put_in_place(drafts)?;
    Ok(rekeyer.outcome)
}

/// For a file of any size.
fn mentions_message(path: &Path) -> io::Result<bool> {
    let file = File::open(path)?;
    let mut window = Vec::new();
    while (&file).take(SCANNED_BYTES).read_to_end(&mut window)? > 0 {
        if gpg::mentions_message(&window) {
            return Ok(true);
        }
        window.drain(..window.len().saturating_sub(gpg::BEGIN.len()));
    }
    Ok(false)
}

struct Rekeyer<'r> {
    ring: &'r KeyRing,
    recipients: &'r [Recipient],
    limits: &'r Limits,
    /// By the old message's words, so that the copies of a message stay copies.
    done: HashMap<Vec<u8>, String>,
    outcome: Rekeyed,
}

impl Rekeyer<'_> {
    fn message(&mut self, old: &[u8]) -> Result<Vec<u8>, String> {
        let ids = gpg::recipients_of(old).map_err(|error| error.to_string())?;
        let words: Vec<_> = old.iter().copied().filter(|byte| !byte.is_ascii_whitespace()).collect();
        let opened = (!self.done.contains_key(&words)).then(|| gpg::open(self.ring, old, self.limits.secret_bytes));
        if let Some(Ok(secret)) = &opened
            && !recipients_within(secret.expose(), self.ring, self.limits).into_iter().all(|ids| self.are_wanted(ids))
        {
            return Err(
                "it holds other messages, which would keep their keys; decrypt it into a directory in memory, \
                rekey that, and encrypt it again"
                    .into(),
            );
        }
        if self.are_wanted(ids) {
            self.outcome.kept += 1;
            return Ok(old.to_vec());
        }
        if let Some(secret) = opened.transpose().map_err(|error| error.to_string())? {
            self.done.insert(words.clone(), gpg::encrypt(self.recipients, secret.expose())?);
        }
        self.outcome.secrets += 1;
        laid_out_like(old, &self.done[&words])
    }

    fn are_wanted(&self, mut ids: Vec<String>) -> bool {
        ids.sort();
        ids.into_iter().eq(self.recipients.iter().map(Recipient::id))
    }
}

/// `new` with what `old` has between its lines: a newline and an indent, say, or a `\n` within quotes.
fn laid_out_like(old: &[u8], new: &str) -> Result<Vec<u8>, String> {
    let body = &old[..old.len() - gpg::END.len()];
    let mut rest = body;
    while let [before @ .., b'\\', b'n' | b'r'] | [before @ .., b' ' | b'\t' | b'\r' | b'\n' | b'#' | b'\\'] = rest {
        rest = before;
    }
    // Blanks at the end of the last line are no part of it, and YAML refuses a line with only a tab.
    let gap = &body[rest.len()..];
    let gap = &gap[gap.iter().take_while(|byte| matches!(byte, b' ' | b'\t')).count()..];
    if !gap.contains(&b'\n') && memchr::memmem::find(gap, b"\\n").is_none() {
        return Err("its END line does not stand alone; write the message as a YAML `|` block".into());
    }
    let unindented = gap.iter().rposition(|byte| !matches!(byte, b' ' | b'\t')).map_or(gap, |last| &gap[..=last]);
    let mut lines = new.lines();
    let mut out = Vec::from(lines.next().unwrap_or_default());
    for line in lines {
        out.extend_from_slice(if line.is_empty() { unindented } else { gap });
        out.extend_from_slice(line.as_bytes());
    }
    Ok(out)
}

impl Draft {
    fn write(path: PathBuf, new: &[u8], old: &[u8]) -> io::Result<Draft> {
        let metadata = path.metadata()?;
        let beside = |content: &[u8]| {
            let mut file = Builder::new().prefix(DRAFT_PREFIX).tempfile_in(path.parent().unwrap_or(&path))?;
            file.write_all(content)?;
            let written: &File = file.as_file();
            // Only root can give a file away, and anyone else's is their own already or as good as.
            _ = fchown(written, Some(metadata.uid()), Some(metadata.gid()));
            written.set_permissions(metadata.permissions())?;
            written.sync_all()?;
            Ok::<_, io::Error>(file.into_temp_path())
        };
        Ok(Draft { new: beside(new)?, old: beside(old)?, path })
    }

    fn put_in_place(&self) -> io::Result<()> {
        if fs::read(&self.path)? != fs::read(&self.old)? {
            return Err(io::Error::other("it was changed meanwhile"));
        }
        fs::rename(&self.new, &self.path)
    }
}

fn put_in_place(drafts: Vec<Draft>) -> Result<(), String> {
    for (count, draft) in drafts.iter().enumerate() {
        let Err(error) = draft.put_in_place() else { continue };
        let stuck = drafts[..count].iter().filter(|done| fs::rename(&done.old, &done.path).is_err());
        let stuck: Vec<_> = stuck.map(|done| done.path.display().to_string()).collect();
        let outcome =
            if stuck.is_empty() { "no file was changed".into() } else { format!("changed: {}", stuck.join(", ")) };
        return Err(format!("cannot replace {}: {error}\n{outcome}", draft.path.display()));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_message_is_written_as_the_old_one_was() {
        let message = |first: &str, gap: &str, body: &str| {
            format!("-----BEGIN PGP MESSAGE-----{first}{gap}{body}{gap}=Abcn{gap}-----END PGP MESSAGE-----")
        };
        for (first, gap) in [("\n", "\n    "), ("\r\n", "\r\n\t"), ("\\n", "\\n"), ("\n#", "\n# ")] {
            let new = laid_out_like(message(first, gap, "old").as_bytes(), &message("\n", "\n", "new")).unwrap();
            assert_eq!(String::from_utf8(new).unwrap(), message(first, gap, "new"));
        }
        let new = laid_out_like(message("\n", "\t\n  ", "old").as_bytes(), &message("\n", "\n", "new")).unwrap();
        assert_eq!(String::from_utf8(new).unwrap(), message("\n", "\n  ", "new"));
        assert!(laid_out_like(message(" ", " ", "old").as_bytes(), "").is_err());
    }
}
