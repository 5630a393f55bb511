//! Rendered text, and where the author wrote each part of it.

use super::{Place, SourceFile};

#[derive(Clone, Copy)]
pub struct Output<'a> {
    pub text: &'a str,
    file: SourceFile<'a>,
}

impl<'a> Output<'a> {
    /// A file that no template stage has changed.
    pub fn verbatim(file: SourceFile<'a>) -> Self {
        Output { text: file.text, file }
    }

    pub fn place_of(&self, byte_offset: usize) -> Place<'a> {
        let breaks = self.text.bytes().take(byte_offset).filter(|&byte| byte == b'\n').count();
        Place { file: self.file, line: breaks as u32 + 1 }
    }
}
