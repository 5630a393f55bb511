//! Values that only the engine understands. A [`Value::Object`] is a handle on one.

use std::cell::Cell;

use super::iterate::Generator;
use super::loops::Loop;
use super::{Context, Engine, Frame};
use crate::model::{Dict, Object, Value, budget};
use crate::render::jinja::compile::ast::Macro;
use crate::render::jinja::{Outcome, Output};

/// A macro, a loop, a generator or another object that exists only while a template runs.
#[derive(Clone, Copy)]
pub enum RuntimeObject<'a> {
    Macro {
        definition: &'a Macro,
        closure: &'a Frame<'a>,
        autoescape: bool,
    },
    /// An imported file.
    Module(&'a Context<'a>, &'a Output<'a>),
    /// `self`
    Blocks(&'a Context<'a>),
    /// The definition of a block that has so many others overriding it.
    Block(&'a Context<'a>, &'a str, usize),
    Loop(&'a Loop<'a>),
    Namespace(&'a Dict<'a>),
    Generator(&'a Generator<'a>),
    Cycler(&'a [Value<'a>], &'a Cell<usize>),
    Joiner(Value<'a>, &'a Cell<bool>),
    Method(Value<'a>, &'a str),
    Global(&'a str),
    Salt,
    /// `salt.grains`
    SaltModule(&'a str),
    SaltFunction(&'a str),
}

impl<'a> RuntimeObject<'a> {
    pub fn is_callable(self) -> bool {
        use RuntimeObject::{Block, Global, Joiner, Loop, Macro, Method, SaltFunction};
        matches!(self, Macro { .. } | Block(..) | Loop(_) | Joiner(..) | Method(..) | Global(_) | SaltFunction(_))
    }

    fn class(self) -> &'static str {
        match self {
            RuntimeObject::Macro { .. } => "Macro",
            RuntimeObject::Module(..) => "TemplateModule",
            RuntimeObject::Blocks(_) => "TemplateReference",
            RuntimeObject::Block(..) => "BlockReference",
            RuntimeObject::Loop(_) => "LoopContext",
            RuntimeObject::Namespace(_) => "Namespace",
            RuntimeObject::Generator(_) => "generator",
            RuntimeObject::Cycler(..) => "Cycler",
            RuntimeObject::Joiner(..) => "Joiner",
            RuntimeObject::Method(..) => "method",
            RuntimeObject::Global(_) | RuntimeObject::SaltFunction(_) => "function",
            RuntimeObject::Salt => "salt",
            RuntimeObject::SaltModule(_) => "module",
        }
    }
}

impl<'a> Engine<'a, '_> {
    pub fn object(&self, runtime_object: RuntimeObject<'a>) -> Value<'a> {
        let text = match runtime_object {
            RuntimeObject::Module(_, body) => Some(body.text),
            _ => None,
        };
        let mut things = self.things.borrow_mut();
        let object = self.arena.alloc(Object { index: things.len(), class: runtime_object.class(), text });
        budget::take(2 * size_of::<RuntimeObject<'_>>());
        things.push((object, runtime_object));
        Value::Object(object)
    }

    /// `None` also for an object that another render made.
    pub fn runtime_object(&self, value: Value<'a>) -> Option<RuntimeObject<'a>> {
        let Value::Object(object) = value else { return None };
        let (known, runtime_object) = *self.things.borrow().get(object.index)?;
        std::ptr::eq(known, object).then_some(runtime_object)
    }

    /// The value as code outside the engine can use it: a generator becomes a list.
    pub fn exportable(&self, value: Value<'a>) -> Outcome<Value<'a>> {
        match self.runtime_object(value) {
            Some(RuntimeObject::Generator(_)) => Ok(self.arena.list(self.collect(value)?)),
            _ => Ok(value),
        }
    }
}
