use std::fmt;

use zeroize::Zeroizing;

/// The fields of a request, or of its `kwargs`, that prove who sent it.
pub const CREDENTIALS: [&str; 5] = ["key", "eauth", "username", "password", "token"];

/// Bytes that do not print, and are zeroed when dropped.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(Zeroizing<Vec<u8>>);

impl Secret {
    pub fn new(bytes: impl Into<Vec<u8>>) -> Self {
        Secret(Zeroizing::new(bytes.into()))
    }

    pub fn expose(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("<secret>")
    }
}
