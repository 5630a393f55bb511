//! Values that only the engine understands. A [`Value::Object`] is a handle on one.

use std::cell::Cell;

use super::iterate::Generator;
use super::loops::Loop;
use super::{Context, Engine, Frame};
use crate::model::{Dict, Object, Value, budget};
use crate::render::jinja::compile::ast::Macro;
use crate::render::jinja::{Outcome, Output};

#[derive(Clone, Copy)]
pub enum Thing<'a> {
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

impl<'a> Thing<'a> {
    pub fn is_callable(self) -> bool {
        use Thing::{Block, Global, Joiner, Loop, Macro, Method, SaltFunction};
        matches!(self, Macro { .. } | Block(..) | Loop(_) | Joiner(..) | Method(..) | Global(_) | SaltFunction(_))
    }

    fn class(self) -> &'static str {
        match self {
            Thing::Macro { .. } => "Macro",
            Thing::Module(..) => "TemplateModule",
            Thing::Blocks(_) => "TemplateReference",
            Thing::Block(..) => "BlockReference",
            Thing::Loop(_) => "LoopContext",
            Thing::Namespace(_) => "Namespace",
            Thing::Generator(_) => "generator",
            Thing::Cycler(..) => "Cycler",
            Thing::Joiner(..) => "Joiner",
            Thing::Method(..) => "method",
            Thing::Global(_) | Thing::SaltFunction(_) => "function",
            Thing::Salt => "salt",
            Thing::SaltModule(_) => "module",
        }
    }
}

impl<'a> Engine<'a, '_> {
    pub fn object(&self, thing: Thing<'a>) -> Value<'a> {
        let text = match thing {
            Thing::Module(_, body) => Some(body.text),
            _ => None,
        };
        let mut things = self.things.borrow_mut();
        let object = self.arena.alloc(Object { index: things.len(), class: thing.class(), text });
        budget::take(2 * size_of::<Thing<'_>>());
        things.push((object, thing));
        Value::Object(object)
    }

    /// `None` also for an object that another render made.
    pub fn thing(&self, value: Value<'a>) -> Option<Thing<'a>> {
        let Value::Object(object) = value else { return None };
        let (known, thing) = *self.things.borrow().get(object.index)?;
        std::ptr::eq(known, object).then_some(thing)
    }

    /// The value as code outside the engine can use it: a generator becomes a list.
    pub fn exportable(&self, value: Value<'a>) -> Outcome<Value<'a>> {
        match self.thing(value) {
            Some(Thing::Generator(_)) => Ok(self.arena.list(self.collect(value)?)),
            _ => Ok(value),
        }
    }
}
