//! Rendered text, and where the author wrote each part of it.

use std::sync::Arc;

use super::{Place, SourceFile};
use crate::model::{Arena, budget};

/// A longer output is handed to the arena, and not copied into it.
const LONG_BYTES: usize = 64 << 10;

/// A template's text, with marks that lead back to its source.
#[derive(Clone, Copy)]
pub struct Output<'a> {
    pub text: &'a str,
    origin: Origin<'a>,
    marks: &'a [Mark<'a>],
}

/// A file whose lines are counted without its `#jinja2:` line.
#[derive(Clone, Copy)]
pub(super) struct Origin<'a> {
    pub file: SourceFile<'a>,
    pub header_line: Option<u32>,
}

/// Where the text from `offset` up to the next mark came from.
#[derive(Clone, Copy)]
struct Mark<'a> {
    offset: usize,
    origin: &'a Origin<'a>,
    line: u32,
    maker: Maker<'a>,
}

/// Whether a piece of output was written by the author or printed by an expression.
#[derive(Clone, Copy)]
pub(super) enum Maker<'a> {
    /// Text copied from the file, line for line.
    Author,
    /// The same, with values printed in that have no line break. One mark then serves a whole run of lines.
    Both,
    /// A printed value, and the last body that was rendered to compute it, such as a macro's.
    Expression(Option<&'a Output<'a>>),
}

/// The text so far. A body that is being captured lies at its end.
#[derive(Default)]
pub(super) struct Buffer<'a> {
    text: String,
    marks: Vec<Mark<'a>>,
    /// The line of its file that the last mark has reached, if more text may join it.
    open_line: Option<u32>,
}

impl<'a> Output<'a> {
    /// A file that no template stage has changed.
    pub fn verbatim(file: SourceFile<'a>) -> Self {
        Output { text: file.text, origin: Origin { file, header_line: None }, marks: &[] }
    }

    pub fn place_of(&self, byte_offset: usize) -> Place<'a> {
        let text = self.text.as_bytes();
        let offset = byte_offset.min(self.text.len());
        let next = self.marks.partition_point(|mark| mark.offset <= offset);
        let Some(mark) = self.marks[..next].last() else { return self.origin.place(1 + breaks(&text[..offset])) };
        let lines_in = breaks(&text[mark.offset..offset]);
        match mark.maker {
            Maker::Author | Maker::Both => mark.origin.place(mark.line + lines_in),
            Maker::Expression(body) => {
                let printed = &text[mark.offset..self.marks.get(next).map_or(text.len(), |mark| mark.offset)];
                let place = body.and_then(|body| body.place_in_copy(printed, offset - mark.offset));
                place.unwrap_or_else(|| mark.origin.place(mark.line))
            }
        }
    }

    /// Whether the author wrote all of it, with no value printed in.
    pub(super) fn is_as_written(&self) -> bool {
        self.marks.iter().all(|mark| matches!(mark.maker, Maker::Author))
    }

    /// `copy` counts as this text if it has as many lines, as it does after `indent` or `trim`.
    fn place_in_copy(&self, copy: &[u8], offset: usize) -> Option<Place<'a>> {
        let own = self.text.as_bytes();
        if own == copy {
            return Some(self.place_of(offset));
        }
        let leading = |text: &[u8]| breaks(&text[..text.len() - text.trim_ascii_start().len()]);
        let lines = breaks(own.trim_ascii());
        if lines == 0 || lines != breaks(copy.trim_ascii()) {
            return None;
        }
        let line = (breaks(&copy[..offset]) + leading(own)).checked_sub(leading(copy))?;
        let start: usize = own.split(|&byte| byte == b'\n').take(line as usize).map(|line| line.len() + 1).sum();
        Some(self.place_of(own.len() - own.get(start..)?.trim_ascii_start().len()))
    }
}

impl<'a> Origin<'a> {
    pub fn place(&self, line: u32) -> Place<'a> {
        Place { file: self.file, line: line + u32::from(self.header_line.is_some_and(|header| line >= header)) }
    }
}

impl<'a> Buffer<'a> {
    /// Gives the place for [`Buffer::take_from`].
    pub fn start_body(&mut self) -> usize {
        self.open_line = None;
        self.text.len()
    }

    pub fn write(&mut self, origin: &'a Origin<'a>, line: u32, maker: Maker<'a>, write: impl FnOnce(&mut String)) {
        let offset = self.text.len();
        write(&mut self.text);
        budget::allow_output(self.text.len());
        let written = &self.text.as_bytes()[offset..];
        budget::scan(written.len());
        if written.is_empty() {
            return;
        }
        let lines = breaks(written);
        let follows_file = match maker {
            Maker::Author | Maker::Both => true,
            Maker::Expression(body) => body.is_none() && lines == 0,
        };
        let is_open = std::mem::replace(&mut self.open_line, follows_file.then(|| line + lines)) == Some(line);
        let maker = if follows_file && !matches!(maker, Maker::Author) { Maker::Both } else { maker };
        if let Some(last) = self.marks.last_mut()
            && is_open
            && follows_file
            && std::ptr::eq(last.origin, origin)
        {
            if matches!(maker, Maker::Both) {
                last.maker = maker;
            }
            return;
        }
        let capacity = self.marks.capacity();
        self.marks.push(Mark { offset, origin, line, maker });
        budget::take((self.marks.capacity() - capacity) * size_of::<Mark<'_>>());
    }

    /// Moves all that was written since the length was `start` into the arena.
    pub fn take_from(&mut self, start: usize, arena: &'a Arena, origin: &Origin<'a>) -> Output<'a> {
        let first = self.marks.partition_point(|mark| mark.offset < start);
        for mark in self.marks[first..].iter_mut() {
            mark.offset -= start;
        }
        let text = if start == 0 && self.text.len() > LONG_BYTES {
            budget::take(self.text.len());
            arena.hold(Arc::new(std::mem::take(&mut self.text))).as_str()
        } else {
            arena.text(&self.text[start..])
        };
        let output = Output { text, origin: *origin, marks: arena.slice(&self.marks[first..]) };
        self.open_line = None;
        self.text.truncate(start);
        self.marks.truncate(first);
        output
    }
}

fn breaks(text: &[u8]) -> u32 {
    match text.len() {
        // Most pieces of output are too short for `memchr` to pay.
        ..32 => text.iter().map(|&byte| u32::from(byte == b'\n')).sum(),
        _ => memchr::memchr_iter(b'\n', text).count() as u32,
    }
}
