//! The form that most of our own files have: one msgpack map, in which `format` gives the version of the other fields.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::disk::Error;
use crate::model::Fields;
use crate::model::pack::Map;

const FORMAT_FIELD: &str = "format";

/// The content of such a file, known to be well-formed and of the expected format.
pub(super) struct Versioned<'f> {
    path: &'f Path,
    content: &'f [u8],
    fields: Fields<'f>,
}

/// The content for a file: `format`, and then the fields of `record`, which is a struct.
pub(super) fn map(format: i64, record: &impl Serialize) -> Map {
    Map::new().with(FORMAT_FIELD, format).with_fields(record)
}

impl<'f> Versioned<'f> {
    /// `path` is only for errors.
    pub fn parse(path: &'f Path, content: &'f [u8], format: i64) -> Result<Self, Error> {
        let fields = Fields::parse(content).map_err(|error| Error::unusable(path, error))?;
        if fields.int(FORMAT_FIELD) != Some(format) {
            return Err(Error::unusable(path, format!("its format is not {format}")));
        }
        Ok(Versioned { path, content, fields })
    }

    /// Fields that `T` does not have are skipped.
    pub fn record<T: Deserialize<'f>>(&self) -> Result<T, Error> {
        rmp_serde::from_slice(self.content).map_err(|error| Error::unusable(self.path, error))
    }

    /// A field that a minion filled. It stays packed, since `serde` would not give back the same bytes.
    pub fn payload(&self, name: &str) -> Option<Vec<u8>> {
        self.fields.get(name).map(|value| value.raw().to_vec())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::pack::Verbatim;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Sample {
        time: i64,
    }

    #[test]
    fn a_record_is_read_past_any_payload() {
        // A number as key, text that is not UTF-8, an extension type, and deep nesting.
        let payload = [b"\x82\x01\xa1\xff\xd5\x4eab".as_slice(), &[0x91; 240], b"\xc0"].concat();
        let content = map(1, &Sample { time: 7 }).with("grains", Verbatim(&payload)).finish();
        let file = Versioned::parse(Path::new("f"), &content, 1).unwrap();
        assert_eq!(file.record::<Sample>().unwrap(), Sample { time: 7 });
        assert_eq!(file.payload("grains"), Some(payload));
    }

    #[test]
    fn another_format_is_refused() {
        let content = map(2, &Sample { time: 7 }).finish();
        assert!(Versioned::parse(Path::new("f"), &content, 1).is_err());
    }
}
