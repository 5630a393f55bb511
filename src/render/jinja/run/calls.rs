//! Calls of macros, methods and functions.

use super::{Engine, Frame, RuntimeObject};
use crate::model::text::{shorten, suggestion};
use crate::model::{Flavor, Value};
use crate::render::jinja::compile::ast::Macro;
use crate::render::jinja::python::{self, wrong_type};
use crate::render::jinja::{Args, Outcome};

impl<'a> Engine<'a, '_> {
    pub(super) fn call(&self, callee: Value<'a>, args: Args<'a>, frame: &'a Frame<'a>) -> Outcome<Value<'a>> {
        match self.runtime_object(callee) {
            Some(RuntimeObject::Macro { definition, closure, autoescape }) => {
                let outer = self.autoescape.replace(autoescape);
                let text = self.call_macro(definition, closure, args)?;
                self.autoescape.set(outer);
                Ok(self.rendered(text))
            }
            Some(RuntimeObject::SaltFunction(name)) => self.call_outside(name, args),
            Some(RuntimeObject::Method(owner, name)) => self.call_method(owner, name, &args),
            Some(RuntimeObject::Global(name)) => self.call_global(name, args, frame),
            Some(RuntimeObject::Loop(state)) => self.call_loop(state, &args),
            Some(RuntimeObject::Block(context, name, depth)) => {
                args.exactly(name, [])?;
                Ok(self.rendered(self.capture(|| self.run_block(context, name, depth))?.0.text))
            }
            Some(RuntimeObject::Joiner(separator, used)) => {
                args.exactly("joiner", [])?;
                Ok(if used.replace(true) { separator } else { Value::Str("") })
            }
            _ => Err(wrong_type("something to call", callee)),
        }
    }

    pub fn call_outside(&self, function: &str, mut args: Args<'a>) -> Outcome<Value<'a>> {
        for value in args.positional.iter_mut().chain(args.named.iter_mut().map(|(_, value)| value)) {
            *value = self.exportable(*value)?;
        }
        self.host.note_place(self.place());
        self.host.call(function, args)
    }

    pub fn filter_outside(&self, filter: &str, args: Args<'a>) -> Outcome<Value<'a>> {
        self.host.note_place(self.place());
        self.host.filter(filter, args)
    }

    pub fn call_method(&self, owner: Value<'a>, name: &str, args: &Args<'a>) -> Outcome<Value<'a>> {
        match self.runtime_object(owner) {
            Some(RuntimeObject::Loop(state)) => self.loop_method(state, name, args),
            Some(RuntimeObject::Cycler(items, position)) => {
                args.exactly(name, [])?;
                let next = name == "next";
                let current = position.get();
                position.set(if next { (current + 1) % items.len() } else { 0 });
                Ok(if next { items[current] } else { Value::None })
            }
            Some(RuntimeObject::Salt) => {
                let ([key], [default]) = args.split(name, ["key"], ["default"])?;
                Ok(self.true_attribute(owner, python::text(key)?)?.or(default).into())
            }
            Some(RuntimeObject::Global(class)) => {
                let flavor = if class == "odict" { Flavor::Ordered } else { Flavor::Plain };
                python::call_method(self, self.arena.new_dict(flavor).into(), name, args)
            }
            _ => python::call_method(self, owner, name, args).map_err(|cause| python::naming(name, cause)),
        }
    }

    fn call_macro(&self, definition: &'a Macro, closure: &'a Frame<'a>, args: Args<'a>) -> Outcome<&'a str> {
        let Macro { parameters, function, .. } = definition;
        let frame = self.inner_frame(function.frame_size, closure);
        self.pass_arguments(definition, frame, args)?;
        self.visit(closure.file.origin, || {
            self.enter(&function.scope, frame);
            for (parameter, default) in parameters.iter().filter(|(name, _)| self.find(name, frame).is_none()) {
                let unset = || self.arena.text(&format!("the parameter '{}' was not given", parameter.name));
                let value = default.as_ref().map(|default| self.eval(default, frame)).transpose()?;
                frame.set(parameter, value.unwrap_or_else(|| self.undefined_because(unset())));
            }
            Ok(self.capture(|| self.run(&function.scope.body, frame))?.0.text)
        })
    }

    fn pass_arguments(&self, definition: &'a Macro, frame: &'a Frame<'a>, mut args: Args<'a>) -> Outcome<()> {
        let Macro { name, parameters, function, .. } = definition;
        for (index, (parameter, _)) in parameters.iter().enumerate() {
            if let Some(value) = args.positional.get(index).copied().or_else(|| args.take_named(&parameter.name)) {
                frame.set(parameter, value);
            }
        }
        for variable in &function.implicit {
            let value = match &*variable.name {
                "kwargs" => self.arena.dict(args.named.drain(..)).into(),
                "varargs" => self.arena.tuple(&args.positional.split_off(parameters.len().min(args.positional.len()))),
                _ => (args.take_named("caller").filter(|caller| !caller.is_none()))
                    .unwrap_or_else(|| self.undefined_because("there is no caller: this is not a 'call' block")),
            };
            frame.set(variable, value);
        }
        let mut names = parameters.iter().map(|(parameter, _)| &*parameter.name);
        match args.named.first() {
            Some(("caller", _)) => Err(format!("the macro '{name}' is given a body, but does not use caller()")),
            Some((extra, _)) if names.clone().any(|name| name == *extra) => {
                Err(format!("the macro '{name}' got two values for '{extra}'"))
            }
            Some((extra, _)) => Err(format!(
                "the macro '{name}' has no parameter '{}'{}",
                shorten(extra),
                suggestion(extra, &mut names)
            )),
            None if args.positional.len() > parameters.len() => {
                Err(format!("the macro '{name}' takes at most {} argument(s)", parameters.len()))
            }
            None => Ok(()),
        }
    }
}
