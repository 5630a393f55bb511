//! Runs tags and writes text.

use super::{Engine, Flow, Frame, RuntimeObject};
use crate::model::{Value, budget, print};
use crate::render::jinja::Outcome;
use crate::render::jinja::compile::ast::{Action, Macro, Scope, Statement, Step, Target};
use crate::render::jinja::output::Maker;
use crate::render::jinja::python::{self, truth};

impl<'a> Engine<'a, '_> {
    pub(super) fn run_scope(&self, scope: &'a Scope, frame: &'a Frame<'a>) -> Outcome<Flow> {
        self.enter(scope, frame);
        self.run(&scope.body, frame)
    }

    pub(super) fn run(&self, body: &'a [Statement], frame: &'a Frame<'a>) -> Outcome<Flow> {
        let _level = budget::descend();
        budget::spend(body.len());
        for statement in body {
            self.line.set(statement.line);
            match self.statement(statement, frame)? {
                Flow::Next => {}
                jump => return Ok(jump),
            }
        }
        Ok(Flow::Next)
    }

    fn statement(&self, statement: &'a Statement, frame: &'a Frame<'a>) -> Outcome<Flow> {
        match &statement.action {
            Action::Text(_) | Action::Print(_) | Action::Block { at_top: true, .. }
                if frame.extends.get().is_some() => {}
            Action::Text(text) => self.write(Maker::Author, |out| out.push_str(text)),
            Action::Print(expr) => {
                self.last_capture.set(None);
                let value = self.eval(expr, frame)?;
                self.line.set(statement.line);
                self.print(value)?;
            }
            Action::Do(expr) => _ = self.eval(expr, frame)?,
            Action::If(branches, otherwise) => {
                for (condition, body) in branches {
                    if truth(self.eval(condition, frame)?)? {
                        return self.run(body, frame);
                    }
                }
                return self.run(otherwise, frame);
            }
            Action::For(node) => return self.for_loop(node, frame),
            Action::Break => return Ok(Flow::Break),
            Action::Continue => return Ok(Flow::Continue),
            Action::Set(target, value) => self.assign(target, self.eval(value, frame)?, frame)?,
            Action::SetBlock(target, scope, steps) => {
                let extends = frame.extends.take();
                let outcome = self.filtered_body(scope, steps, frame)?;
                frame.extends.set(extends);
                match outcome {
                    Ok(value) => self.assign(target, value, frame)?,
                    Err(jump) => return Ok(jump),
                }
            }
            Action::FilterBlock(scope, steps) => match self.filtered_body(scope, steps, frame)? {
                Ok(value) => self.write_body(value)?,
                Err(jump) => return Ok(jump),
            },
            Action::With(assignments, scope) => {
                for (target, value) in assignments {
                    self.assign(target, self.eval(value, frame)?, frame)?;
                }
                return self.run_scope(scope, frame);
            }
            Action::Autoescape(enabled, scope) => {
                let outer = self.autoescape.replace(truth(self.eval(enabled, frame)?)?);
                let flow = self.run_scope(scope, frame);
                self.autoescape.set(outer);
                return flow;
            }
            Action::Macro(variable, definition) => {
                let value = self.define(definition, frame);
                frame.set(variable, value);
                if definition.exported {
                    frame.publish(variable, value, false);
                }
            }
            Action::CallBlock(callee, arguments, body) => {
                let callee = self.eval(callee, frame)?;
                let mut args = self.arguments(arguments, frame)?;
                args.named.push(("caller", self.define(body, frame)));
                self.write_body(self.call(callee, args, frame)?)?;
            }
            Action::Include { source, ignore_missing } => self.include(source, *ignore_missing, frame)?,
            Action::Import(source, variable) => {
                let module = self.import(source, frame)?;
                self.bind_import(source, variable, module, frame);
            }
            Action::FromImport(source, names) => self.import_names(source, names, frame)?,
            Action::Extends(name) => self.extend(self.eval(name, frame)?, frame)?,
            Action::Block { name, required, locals, .. } => {
                self.place_block(name, *required, locals.as_deref(), frame)?
            }
        }
        Ok(Flow::Next)
    }

    fn print(&self, value: Value<'a>) -> Outcome<()> {
        let value = match python::usable(value)? {
            Value::Object(object) if object.text.is_none() => self.arena.str(self.describe(value)?),
            _ => value,
        };
        let render = |out: &mut String| print::write_output(out, value);
        let maker = Maker::Expression(self.last_capture.get());
        if self.autoescape.get() && !matches!(value, Value::Markup(_) | Value::Object(_)) {
            let mut text = String::new();
            render(&mut text);
            let escaped = python::escape(self.arena, self.arena.str(text))?;
            self.write(maker, |out| out.push_str(escaped));
        } else {
            self.write(maker, render);
        }
        Ok(())
    }

    /// Python would print most objects as a memory address, which is never what the author meant.
    fn describe(&self, object: Value<'a>) -> Outcome<String> {
        match self.runtime_object(object) {
            Some(RuntimeObject::Namespace(attributes)) => Ok(format!("<Namespace {}>", Value::Dict(attributes))),
            Some(RuntimeObject::Macro { definition, .. }) => Ok(format!("<Macro '{}'>", definition.name)),
            Some(RuntimeObject::Generator(_)) => Err("a generator cannot be printed; add '| list'".into()),
            Some(RuntimeObject::Method(_, name)) => Err(format!(
                "the method '{name}' cannot be printed; call it, or write ['{name}'] for a key of that name"
            )),
            _ => Err(format!("a '{}' object cannot be printed", object.type_name())),
        }
    }

    fn write_body(&self, value: Value<'a>) -> Outcome<()> {
        let text = python::text(value)?;
        self.write(Maker::Expression(self.last_capture.get()), |out| out.push_str(text));
        Ok(())
    }

    /// The body's text after the filters, or the jump that left it early.
    fn filtered_body(
        &self,
        scope: &'a Scope,
        steps: &'a [Step],
        frame: &'a Frame<'a>,
    ) -> Outcome<Result<Value<'a>, Flow>> {
        let (body, flow) = self.capture(|| self.run_scope(scope, frame))?;
        if flow != Flow::Next {
            return Ok(Err(flow));
        }
        steps.iter().try_fold(self.rendered(body.text), |value, step| self.apply(step, value, frame)).map(Ok)
    }

    fn define(&self, definition: &'a Macro, closure: &'a Frame<'a>) -> Value<'a> {
        self.object(RuntimeObject::Macro { definition, closure, autoescape: self.autoescape.get() })
    }

    pub(super) fn assign(&self, target: &'a Target, value: Value<'a>, frame: &'a Frame<'a>) -> Outcome<()> {
        match target {
            Target::Variable { variable, exported } => {
                frame.set(variable, value);
                if *exported {
                    frame.publish(variable, value, false);
                }
            }
            Target::Attribute(owner, name) => match self.runtime_object(python::usable(self.read(owner, frame))?) {
                Some(RuntimeObject::Namespace(attributes)) => _ = attributes.insert(&**name, value),
                _ => return Err(format!("cannot assign to '{0}.{name}': '{0}' is not a namespace()", owner.name)),
            },
            Target::Tuple(targets) => {
                for (target, &item) in targets.iter().zip(self.unpack(value, targets.len())?) {
                    self.assign(target, item, frame)?;
                }
            }
        }
        Ok(())
    }
}
