//! Other files: `include`, `import`, `extends` and blocks.

use std::cell::Cell;
use std::sync::Arc;

use super::{Context, Engine, File, Frame, RuntimeObject};
use crate::model::merge::shallow_copy;
use crate::model::text::{normalize_path, shorten};
use crate::model::{Dict, RelPath, Value, budget};
use crate::render::jinja::compile::ast::{Function, Name, Source, Variable};
use crate::render::jinja::compile::{SyntaxError, compile};
use crate::render::jinja::output::{Maker, Origin};
use crate::render::jinja::{Outcome, python};
use crate::yaml::{self, Dialect, Provenance};

impl<'a> Engine<'a, '_> {
    pub(super) fn compile(&self, origin: &'a Origin<'a>, source: &str) -> Outcome<&'a File<'a>> {
        let mut key = Vec::with_capacity(source.len() + 32);
        key.push(self.options.salt_extensions.into());
        self.options.syntax.write_key(&mut key);
        key.extend_from_slice(source.as_bytes());
        budget::scan(key.len());
        let template = self
            .templates
            .parsed
            .get_or_make(&key, || compile(source, &self.options).map(|(template, bytes)| (Arc::new(template), bytes)));
        let template = template.map_err(|SyntaxError { cause, line }| {
            self.line.set(line);
            cause
        })?;
        Ok(self.arena.alloc(File { origin, template: self.arena.hold(template), module: Cell::new(None) }))
    }

    /// `text` is that of `source`. Its data is kept if nothing was printed into it, such as a secret.
    pub fn load_yaml(&self, source: Value<'a>, text: &str) -> Result<Value<'a>, yaml::Error> {
        match self.body_of(source).is_some_and(|body| body.is_as_written()) {
            true => self.templates.documents.load(self.arena, text, Dialect::Plain, Provenance::Written),
            false => yaml::load(self.arena, text, Dialect::Plain),
        }
    }

    pub(super) fn run_file(&self, file: &'a File<'a>, context: &'a Context<'a>) -> Outcome<()> {
        let _level = budget::descend();
        let root = &file.template.root;
        let frame = self.new_frame(root, file, context);
        for own in &root.implicit {
            frame.set(own, self.object(RuntimeObject::Blocks(context)));
        }
        let autoescape = self.autoescape.replace(false);
        self.run_scope(&root.scope, frame)?;
        self.autoescape.set(autoescape);
        frame.extends.get().map_or(Ok(()), |parent| self.visit(parent.origin, || self.run_file(parent, context)))
    }

    pub(super) fn include(&self, source: &'a Source, ignore_missing: bool, frame: &'a Frame<'a>) -> Outcome<()> {
        let names = match self.eval(&source.name, frame)? {
            name @ (Value::Str(_) | Value::Markup(_) | Value::Undefined(_)) => vec![python::text(name)?],
            none if !none.is_truthy() => Vec::new(),
            several => {
                let defined = self.collect(several)?.into_iter().filter(|name| !name.is_undefined());
                defined.map(python::text).collect::<Outcome<_>>()?
            }
        };
        let Some(file) = names.iter().find_map(|name| self.load(name).transpose()).transpose()? else {
            return if ignore_missing { Ok(()) } else { Err(self.not_found(&names)) };
        };
        if let Some(locals) = &source.locals {
            let context = self.new_context(file, self.all_variables(locals, frame));
            return self.visit(file.origin, || self.run_file(file, context));
        }
        if let Some(RuntimeObject::Module(_, body)) = self.runtime_object(self.shared_module(file)?) {
            self.write(Maker::Expression(Some(body)), |out| out.push_str(body.text));
        }
        Ok(())
    }

    pub(super) fn import(&self, source: &'a Source, frame: &'a Frame<'a>) -> Outcome<Value<'a>> {
        let file = self.require(self.eval(&source.name, frame)?)?;
        match &source.locals {
            Some(locals) => self.module(file, self.all_variables(locals, frame)),
            None => self.shared_module(file),
        }
    }

    pub(super) fn import_names(
        &self,
        source: &'a Source,
        names: &'a [(Name, Variable)],
        frame: &'a Frame<'a>,
    ) -> Outcome<()> {
        let module = self.import(source, frame)?;
        for (name, variable) in names {
            self.bind_import(source, variable, self.attribute(module, name)?, frame);
        }
        Ok(())
    }

    pub(super) fn bind_import(&self, source: &Source, variable: &'a Variable, value: Value<'a>, frame: &Frame<'a>) {
        frame.set(variable, value);
        if source.at_top {
            frame.publish(variable, value, true);
        }
    }

    /// Without context a file runs once, and its importers share its values.
    fn shared_module(&self, file: &'a File<'a>) -> Outcome<Value<'a>> {
        let module = match file.module.get() {
            Some(module) => module,
            None => self.module(file, shallow_copy(self.arena, self.loader_globals))?,
        };
        file.module.set(Some(module));
        Ok(module)
    }

    fn module(&self, file: &'a File<'a>, inherited: &'a Dict<'a>) -> Outcome<Value<'a>> {
        let context = self.new_context(file, inherited);
        let (body, ()) = self.visit(file.origin, || self.capture(|| self.run_file(file, context)))?;
        Ok(self.object(RuntimeObject::Module(context, body)))
    }

    fn all_variables(&self, locals: &'a [Variable], frame: &'a Frame<'a>) -> &'a Dict<'a> {
        let all = shallow_copy(self.arena, frame.context.inherited);
        all.update(frame.context.assigned);
        budget::spend(locals.len());
        for variable in locals {
            if let Some(value) = self.find(variable, frame) {
                all.insert(&*variable.name, value);
            }
        }
        all
    }

    pub(super) fn extend(&self, name: Value<'a>, frame: &'a Frame<'a>) -> Outcome<()> {
        if frame.extends.get().is_some() {
            return Err("a file can extend only one other".into());
        }
        let parent = self.require(name)?;
        let lineage = &frame.context.lineage;
        lineage.set(self.arena.slice(&[lineage.get(), &[parent]].concat()));
        frame.extends.set(Some(parent));
        Ok(())
    }

    pub(super) fn place_block(
        &self,
        name: &'a str,
        required: bool,
        locals: Option<&'a [Variable]>,
        frame: &'a Frame<'a>,
    ) -> Outcome<()> {
        if required && definition(frame.context, name, 1).is_none() {
            return Err(format!("the required block '{name}' is not defined"));
        }
        let Some(locals) = locals else { return self.run_block(frame.context, name, 0) };
        let context = self.new_context(frame.file, self.all_variables(locals, frame));
        context.lineage.set(frame.context.lineage.get());
        self.run_block(context, name, 0)
    }

    pub(super) fn run_block(&self, context: &'a Context<'a>, name: &'a str, depth: usize) -> Outcome<()> {
        let (file, function) = definition(context, name, depth).ok_or_else(|| format!("there is no block '{name}'"))?;
        let frame = self.new_frame(function, file, context);
        for variable in &function.implicit {
            let value = match &*variable.name {
                "self" => Some(self.object(RuntimeObject::Blocks(context))),
                _ => self.block_reference(context, name, depth + 1),
            };
            frame.set(variable, value.unwrap_or_else(|| self.undefined_because("this block overrides no other")));
        }
        self.visit(file.origin, || self.run_scope(&function.scope, frame)).map(drop)
    }

    pub(super) fn block_reference(&self, context: &'a Context<'a>, name: &'a str, depth: usize) -> Option<Value<'a>> {
        definition(context, name, depth).map(|_| self.object(RuntimeObject::Block(context, name, depth)))
    }

    fn require(&self, name: Value<'a>) -> Outcome<&'a File<'a>> {
        let name = python::text(name)?;
        self.load(name)?.ok_or_else(|| self.not_found(&[name]))
    }

    /// Jinja remembers files by the name as written, even a relative one.
    fn load(&self, name: &'a str) -> Outcome<Option<&'a File<'a>>> {
        budget::spend(self.files.borrow().len() / 4);
        if let Some(&(_, file)) = self.files.borrow().iter().find(|(other, _)| *other == name) {
            return Ok(Some(file));
        }
        let Some(path) = self.path_of(name) else { return Ok(None) };
        self.note_location(name);
        budget::spend(1000);
        let file = match RelPath::new(&normalize_path(&path)) {
            Ok(path) => self.host.load(&path)?,
            // Salt's loader takes an absolute path for a file anywhere on the master.
            Err(_) if path.starts_with('/') && self.options.salt_extensions => self.host.load_absolute(&path)?,
            Err(_) => None,
        };
        let Some(file) = file else { return Ok(None) };
        let origin = self.arena.alloc(Origin { file, header_line: None });
        let file = self.visit(origin, || self.compile(origin, file.text))?;
        self.files.borrow_mut().push((name, file));
        Ok(Some(file))
    }

    fn path_of(&self, name: &str) -> Option<String> {
        if !self.is_relative(name) {
            return Some(name.into());
        }
        let path = normalize_path(&format!("{}/{name}", self.current_directory()?));
        (path.split('/').next() != Some("..")).then_some(path)
    }

    fn is_relative(&self, name: &str) -> bool {
        self.options.salt_extensions && matches!(name.split('/').next(), Some("." | ".."))
    }

    fn current_directory(&self) -> Option<&'a str> {
        self.loader_globals.field("tpldir").or_else(|| self.variables.field("tpldir"))?.as_str()
    }

    /// Salt's loader moves `tpldir` to each file that it is asked for by a full name, found or not.
    fn note_location(&self, name: &'a str) {
        if !self.options.salt_extensions || name.is_empty() {
            return;
        }
        let own_directory = name.rsplit_once('/').map_or("", |(directory, _)| directory);
        let directory = self.current_directory().filter(|_| self.is_relative(name)).unwrap_or(own_directory);
        self.loader_globals.insert("tplfile", name.into());
        self.loader_globals.insert("tpldir", if directory.is_empty() { "." } else { directory }.into());
        self.loader_globals.insert("tpldot", self.arena.str(directory.replace('/', ".")));
    }

    fn not_found(&self, names: &[&str]) -> String {
        let describe = |name: &&str| match self.path_of(name) {
            Some(path) if path != *name => format!("'{}' (that is, '{}')", shorten(name), shorten(&path)),
            Some(_) => format!("'{}'", shorten(name)),
            None => format!("'{}', which is outside the roots", shorten(name)),
        };
        match names {
            [] => "there is no file name to include".into(),
            _ => {
                self.is_missing_file.set(true);
                format!("cannot find the file {}", names.iter().take(10).map(describe).collect::<Vec<_>>().join(" or "))
            }
        }
    }
}

/// The definition of a block that has `depth` others overriding it.
fn definition<'a>(context: &Context<'a>, name: &str, depth: usize) -> Option<(&'a File<'a>, &'a Function)> {
    let own = |&file: &&'a File<'a>| {
        budget::spend(1 + file.template.blocks.len() / 4);
        Some((file, &file.template.blocks.iter().find(|block| &*block.name == name)?.function))
    };
    context.lineage.get().iter().filter_map(own).nth(depth)
}
