//! Walks a template's tree.
//!
//! The engine notes where it is as it goes, and a failure leaves that note alone. So a cause needs no
//! position of its own, whether it is returned or unwinds from the budget.

mod access;
mod calls;
mod expressions;
mod files;
mod globals;
mod iterate;
mod loops;
mod objects;
mod statements;

use std::cell::{Cell, RefCell};

pub use iterate::Items;
pub use objects::RuntimeObject;

use super::compile::ast::{Function, Location, Scope, Template, Variable};
use super::output::{Buffer, Maker, Origin};
use super::{Error, Options, Outcome, Output, Place, SourceFile, TemplateHost, Templates, python};
use crate::model::budget::Abort;
use crate::model::text::suggestion;
use crate::model::{Arena, Dict, Missing, Object, Value};

/// A longer chain of includes and calls is shown by its two ends.
const CHAIN_ENDS: usize = 10;
const RECENT_MISSING: usize = 8;

/// Runs one template, with all that it includes and imports.
pub struct Engine<'a, 'e> {
    pub arena: &'a Arena,
    pub host: &'e dyn TemplateHost<'a>,
    pub options: Options<'e>,
    pub autoescape: Cell<bool>,
    templates: &'e Templates,
    variables: &'a Dict<'a>,
    /// Globals that were made on first use.
    made_globals: &'a Dict<'a>,
    /// `tpldir`, `tplfile` and `tpldot`, as Salt's loader last set them.
    loader_globals: &'a Dict<'a>,
    /// The files loaded so far, by the name that was written.
    files: RefCell<Vec<(&'a str, &'a File<'a>)>>,
    things: RefCell<Vec<(&'a Object<'a>, RuntimeObject<'a>)>>,
    buffer: RefCell<Buffer<'a>>,
    last_capture: Cell<Option<&'a Output<'a>>>,
    origin: Cell<&'a Origin<'a>>,
    line: Cell<u32>,
    /// The filter that was applied last.
    filter: Cell<&'a str>,
    chain: RefCell<Vec<Place<'a>>>,
    /// The latest undefined values, newest first, so that an error about one can suggest a spelling.
    recent_missing: Cell<[Option<Miss<'a>>; RECENT_MISSING]>,
    /// Whether the error that is ending the render is that of a file which was not found.
    is_missing_file: Cell<bool>,
}

/// An undefined value, and for a variable the frame that lacked it.
type Miss<'a> = (&'a Missing<'a>, Option<&'a Frame<'a>>);

/// A compiled template within one run, with its module once it has been imported.
pub struct File<'a> {
    origin: &'a Origin<'a>,
    template: &'a Template,
    /// What importing it without context gave.
    module: Cell<Option<Value<'a>>>,
}

/// The variables of one file while it is rendered, which the files it extends share.
pub struct Context<'a> {
    /// What the importing or including file handed over.
    inherited: &'a Dict<'a>,
    /// What was assigned at the top level.
    assigned: &'a Dict<'a>,
    /// The names among those that an import bound, which are not exported.
    imported: &'a Dict<'a>,
    /// The file and then each that it extends.
    lineage: Cell<&'a [&'a File<'a>]>,
}

/// One run of a file, a block or a macro.
pub struct Frame<'a> {
    slots: &'a [Cell<Option<Value<'a>>>],
    outer: Option<&'a Frame<'a>>,
    context: &'a Context<'a>,
    file: &'a File<'a>,
    /// Once set, the file's own text is no longer written.
    extends: Cell<Option<&'a File<'a>>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Flow {
    Next,
    Break,
    Continue,
}

impl<'a, 'e> Engine<'a, 'e> {
    pub fn new(
        arena: &'a Arena,
        templates: &'e Templates,
        host: &'e dyn TemplateHost<'a>,
        options: Options<'e>,
        variables: &'a Dict<'a>,
        file: SourceFile<'a>,
        header_line: Option<u32>,
    ) -> Self {
        Engine {
            arena,
            host,
            options,
            autoescape: Cell::new(false),
            templates,
            variables,
            made_globals: arena.empty_dict(),
            loader_globals: arena.empty_dict(),
            files: RefCell::default(),
            things: RefCell::default(),
            buffer: RefCell::default(),
            last_capture: Cell::new(None),
            origin: Cell::new(arena.alloc(Origin { file, header_line })),
            line: Cell::new(1),
            filter: Cell::new(""),
            chain: RefCell::default(),
            recent_missing: Cell::default(),
            is_missing_file: Cell::new(false),
        }
    }

    pub fn render(&self, source: &str) -> Outcome<Output<'a>> {
        let file = self.compile(self.origin.get(), source)?;
        self.run_file(file, self.new_context(file, self.arena.empty_dict()))?;
        if self.options.salt_extensions && source.ends_with('\n') {
            self.line.set(memchr::memchr_iter(b'\n', source.as_bytes()).count() as u32);
            self.write(Maker::Expression(None), |out| out.push('\n'));
        }
        Ok(self.buffer.borrow_mut().take_from(0, self.arena, file.origin))
    }

    pub fn error(&self, mut cause: String, abort: Option<Abort>) -> Error<'a> {
        let mut chain = self.chain.take();
        if chain.len() > 2 * CHAIN_ENDS {
            chain.drain(CHAIN_ENDS..chain.len() - CHAIN_ENDS);
        }
        if abort.is_none() {
            cause += &crate::model::budget::catch(|| self.near_name(&cause)).ok().flatten().unwrap_or_default();
        }
        Error { cause, place: self.place(), chain, abort, is_missing_file: self.is_missing_file.get() }
    }

    /// The text of an imported file, or of a body that was rendered just now.
    fn body_of(&self, value: Value<'a>) -> Option<&'a Output<'a>> {
        match self.runtime_object(value) {
            Some(RuntimeObject::Module(_, body)) => Some(body),
            _ => {
                self.last_capture.get().filter(|body| value.as_str().is_some_and(|text| std::ptr::eq(body.text, text)))
            }
        }
    }

    /// Moves the blame for the coming error into `text`, if it is known where that was written.
    pub fn blame_within(&self, text: Value<'a>, offset: usize) -> bool {
        let Some(body) = self.body_of(text) else { return false };
        let Place { file, line } = body.place_of(offset);
        if file.name != self.place().file.name {
            self.chain.borrow_mut().push(self.place());
        }
        self.origin.set(self.arena.alloc(Origin { file, header_line: None }));
        self.line.set(line);
        true
    }

    pub fn undefined(&self, owner: Value<'a>, name: Value<'a>) -> Value<'a> {
        self.missing(
            Missing { owner: Some(owner), name, hint: None, strict: self.options.strict, is_fault: false },
            None,
        )
    }

    pub fn undefined_because(&self, hint: &'a str) -> Value<'a> {
        self.missing(
            Missing { owner: None, name: Value::None, hint: Some(hint), strict: self.options.strict, is_fault: false },
            None,
        )
    }

    fn missing(&self, missing: Missing<'a>, frame: Option<&'a Frame<'a>>) -> Value<'a> {
        let missing = self.arena.alloc(missing);
        let mut recent = self.recent_missing.get();
        recent.rotate_right(1);
        recent[0] = Some((missing, frame));
        self.recent_missing.set(recent);
        Value::Undefined(missing)
    }

    fn near_name(&self, cause: &str) -> Option<String> {
        let mut recent = self.recent_missing.get().into_iter().flatten();
        let (missing, frame) = recent.find(|(missing, _)| missing.message() == cause)?;
        let known: Vec<&str> = match (missing.owner, frame) {
            (Some(owner), _) => self.attribute_names(owner),
            (None, frame) => {
                let Frame { context, file, .. } = frame?;
                let given = [context.inherited, context.assigned, self.variables].into_iter().flat_map(text_keys);
                file.template.names.iter().map(|name| &**name).chain(given).chain(globals::names()).collect()
            }
        };
        Some(suggestion(missing.name.as_str()?, known))
    }

    fn place(&self) -> Place<'a> {
        self.origin.get().place(self.line.get())
    }

    /// Runs code of `file` on behalf of the current line.
    fn visit<T>(&self, origin: &'a Origin<'a>, work: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
        self.chain.borrow_mut().push(self.place());
        let caller = self.origin.replace(origin);
        let line = self.line.get();
        let result = work()?;
        self.chain.borrow_mut().pop();
        self.origin.set(caller);
        self.line.set(line);
        Ok(result)
    }

    fn write(&self, maker: Maker<'a>, write: impl FnOnce(&mut String)) {
        self.buffer.borrow_mut().write(self.origin.get(), self.line.get(), maker, write);
    }

    /// What `work` writes, which is kept from the output.
    fn capture<T>(&self, work: impl FnOnce() -> Outcome<T>) -> Outcome<(&'a Output<'a>, T)> {
        let start = self.buffer.borrow_mut().start_body();
        let result = work()?;
        let output = self.arena.alloc(self.buffer.borrow_mut().take_from(start, self.arena, self.origin.get()));
        self.last_capture.set(Some(output));
        Ok((output, result))
    }

    /// Rendered text as a value: it needs no more escaping.
    pub fn rendered(&self, text: &'a str) -> Value<'a> {
        if self.autoescape.get() { Value::Markup(text) } else { Value::Str(text) }
    }

    fn new_context(&self, file: &'a File<'a>, inherited: &'a Dict<'a>) -> &'a Context<'a> {
        let arena = self.arena;
        let lineage = Cell::new(arena.slice(&[file]));
        arena.alloc(Context { inherited, assigned: arena.empty_dict(), imported: arena.empty_dict(), lineage })
    }

    fn new_frame(&self, function: &Function, file: &'a File<'a>, context: &'a Context<'a>) -> &'a Frame<'a> {
        let slots = self.arena.cells(function.frame_size);
        self.arena.alloc(Frame { slots, outer: None, context, file, extends: Cell::new(None) })
    }

    /// A frame for code that was written inside that of `outer`.
    fn inner_frame(&self, size: usize, outer: &'a Frame<'a>) -> &'a Frame<'a> {
        let slots = self.arena.cells(size);
        let extends = Cell::new(None);
        self.arena.alloc(Frame { slots, outer: Some(outer), context: outer.context, file: outer.file, extends })
    }

    fn enter(&self, scope: &'a Scope, frame: &'a Frame<'a>) {
        for (slot, inherited) in &scope.entry {
            frame.slots[*slot as usize].set(inherited.as_ref().and_then(|variable| self.find(variable, frame)));
        }
    }

    fn find(&self, variable: &'a Variable, frame: &'a Frame<'a>) -> Option<Value<'a>> {
        if let Some(slot) = frame.slot(variable) {
            return slot.get();
        }
        let name = &*variable.name;
        let context = frame.context;
        let given = [context.assigned, context.inherited, self.variables, self.made_globals];
        given.into_iter().find_map(|names| names.field(name)).or_else(|| {
            let value = self.host.lazy_global(name).or_else(|| self.global(name))?;
            self.made_globals.insert(name, value);
            Some(value)
        })
    }

    fn read(&self, variable: &'a Variable, frame: &'a Frame<'a>) -> Value<'a> {
        self.find(variable, frame).unwrap_or_else(|| {
            let name = Value::Str(&variable.name);
            self.missing(
                Missing { owner: None, name, hint: None, strict: self.options.strict, is_fault: false },
                Some(frame),
            )
        })
    }

    /// HTML-escaped, unless it is marked as safe.
    pub fn escape(&self, value: Value<'a>) -> Outcome<Value<'a>> {
        python::escape(self.arena, value).map(Value::Markup)
    }
}

impl<'a> Frame<'a> {
    fn slot(&self, variable: &Variable) -> Option<&'a Cell<Option<Value<'a>>>> {
        let Location::Slot { frames_out, index } = variable.location else { return None };
        (0..frames_out).try_fold(self, |frame, _| frame.outer)?.slots.get(index as usize)
    }

    fn set(&self, variable: &Variable, value: Value<'a>) {
        self.slot(variable).expect("every assigned variable was given a slot").set(Some(value));
    }

    /// Makes a top-level variable visible to blocks and, unless it was `imported`, to importers.
    fn publish(&self, variable: &'a Variable, value: Value<'a>, imported: bool) {
        let name = &*variable.name;
        self.context.assigned.insert(name, value);
        match imported {
            true => self.context.imported.insert(name, Value::None),
            false => self.context.imported.remove(name),
        };
    }
}

fn text_keys<'a>(dict: &'a Dict<'a>) -> impl Iterator<Item = &'a str> {
    dict.keys().filter_map(Value::as_str)
}
