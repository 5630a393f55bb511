//! A file of passwords. It is read for each login, so an edit needs no reload.

use std::path::Path;

use super::{LoginError, htpasswd, same, verdict};
use crate::config::external_auth::Format;
use crate::model::Secret;
use crate::model::text::without_bom;
use crate::store::disk::{self, hex_digest};

const FILE_BYTES: u64 = 16 << 20;

/// The user's first line counts.
pub fn check(path: &Path, format: &Format, username: &str, password: &str) -> Result<(), LoginError> {
    let content = read(path).map_err(LoginError::Broken)?;
    let lines = content.expose().split(|byte| *byte == b'\n').enumerate();
    let mut lines =
        lines.filter_map(|(index, line)| Some((index + 1, without_bom(std::str::from_utf8(line).ok()?).trim())));
    let found = lines.find_map(|(number, line)| Some((number, stored_for(username, line, format)?)));
    let (number, stored) =
        found.ok_or_else(|| LoginError::Wrong(format!("{} has no line for that user", path.display())))?;
    let broken = |problem: String| LoginError::Broken(format!("{}:{number}: {problem}", path.display()));
    let digest_is_stored = |hash, text: &str| {
        let digest = hex_digest(hash, text.as_bytes()).map_err(|error| broken(error.to_string()))?;
        Ok(same(digest.as_bytes(), stored.to_ascii_lowercase().as_bytes()))
    };
    verdict(match format {
        Format::Text { hash: None, .. } => same(stored.as_bytes(), password.as_bytes()),
        Format::Text { hash: Some(hash), .. } => digest_is_stored(hash, password)?,
        Format::Htdigest { realm } => digest_is_stored("md5", &format!("{username}:{realm}:{password}"))?,
        Format::Htpasswd => htpasswd::verify(stored, password).map_err(broken)?,
    })
}

pub fn read(path: &Path) -> Result<Secret, String> {
    let content = disk::read(path, FILE_BYTES).map_err(|error| error.to_string())?;
    content.map(Secret::new).ok_or_else(|| format!("there is no file {}", path.display()))
}

fn stored_for<'l>(username: &str, line: &'l str, format: &Format) -> Option<&'l str> {
    // Or a user who was commented out could log in with the `#` before their name.
    if line.starts_with('#') {
        return None;
    }
    let after = |text: &'l str, field: &str| text.strip_prefix(field)?.strip_prefix(':');
    match format {
        Format::Text { separator, username_field, password_field, .. } => {
            let field = |index: &usize| line.split(separator).nth(*index);
            field(password_field).filter(|_| field(username_field) == Some(username))
        }
        Format::Htpasswd => line.split(':').nth(1).filter(|_| line.split(':').next() == Some(username)),
        Format::Htdigest { realm } => after(after(line, username)?, realm),
    }
}
