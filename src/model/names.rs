//! Names that come from outside and end up in paths. Each is checked once, when it is made.

use std::borrow::Borrow;
use std::fmt;
use std::sync::Arc;

use super::text::shorten;

/// A name that cannot be used as its kind of name.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("'{name}' is not a valid {kind}")]
pub struct NameError {
    kind: &'static str,
    name: String,
}

macro_rules! name {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $name(Arc<str>);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                out.pad(&self.0)
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }
    };
}

name!(
    /// One file name that Salt's tools will list.
    MinionId
);
name!(
    /// Twenty digits of a time, and with `unique_jid` a process id.
    Jid
);
name!(
    /// An environment. It may hold slashes, as the branch `feature/x` does.
    SaltEnv
);
name!(
    /// A path that stays below whatever directory it is joined to.
    RelPath
);

fn checked(kind: &'static str, name: &str, valid: bool) -> Result<Arc<str>, NameError> {
    if valid { Ok(name.into()) } else { Err(NameError { kind, name: shorten(name) }) }
}

impl MinionId {
    pub fn new(id: &str) -> Result<Self, NameError> {
        let odd = |c: char| c.is_control() || c == '/' || c == '\\';
        checked("minion id", id, (1..=255).contains(&id.len()) && !id.starts_with('.') && !id.contains(odd)).map(Self)
    }
}

impl Jid {
    pub fn new(jid: &str) -> Result<Self, NameError> {
        let digits = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit());
        let (time, pid) = jid.split_once('_').unwrap_or((jid, "0"));
        checked("job id", jid, time.len() == 20 && digits(time) && (1..=10).contains(&pid.len()) && digits(pid))
            .map(Self)
    }
}

impl SaltEnv {
    pub fn new(name: &str) -> Result<Self, NameError> {
        let parts_are_names = name.split('/').all(|part| !["", ".", ".."].contains(&part));
        checked("environment", name, name.len() <= 255 && parts_are_names && !name.contains(char::is_control)).map(Self)
    }
}

impl RelPath {
    /// Drops `.` and empty parts, as the file system would.
    pub fn new(path: &str) -> Result<Self, NameError> {
        let kind = "relative path";
        let sound = path.len() < 4096 && !path.starts_with('/') && !path.contains('\0');
        checked(kind, path, sound && path.split('/').all(|part| part != "..")).and_then(|whole| {
            let is_name = |part: &&str| !["", "."].contains(part);
            if path.split('/').all(|part| is_name(&part)) {
                return Ok(Self(whole));
            }
            let tidy = path.split('/').filter(is_name).collect::<Vec<_>>().join("/");
            checked(kind, &tidy, !tidy.is_empty()).map(Self)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_name_can_leave_its_directory() {
        for bad in ["", ".", "..", "../x", "a/../../x", "/etc/passwd", "//etc/passwd", "a\0b"] {
            assert!(MinionId::new(bad).is_err(), "{bad:?}");
            assert!(Jid::new(bad).is_err(), "{bad:?}");
            assert!(SaltEnv::new(bad).is_err(), "{bad:?}");
            assert!(RelPath::new(bad).is_err(), "{bad:?}");
        }
    }

    #[test]
    fn everyday_names_pass() {
        assert!(MinionId::new("wéb 01.example.net").is_ok());
        assert!(Jid::new("20260101120000123456_77").is_ok());
        assert!(SaltEnv::new("feature/x").is_ok());
        assert_eq!(RelPath::new("a//b/./c..d").unwrap().as_str(), "a/b/c..d");
    }
}
