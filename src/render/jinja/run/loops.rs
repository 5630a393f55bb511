//! `for` and its `loop` variable.

use std::cell::Cell;

use super::{Engine, Flow, Frame, Items, RuntimeObject};
use crate::model::{List, Value};
use crate::render::jinja::compile::ast::For;
use crate::render::jinja::output::Maker;
use crate::render::jinja::python::truth;
use crate::render::jinja::{Args, Outcome};

pub const ATTRIBUTES: &str =
    "index index0 revindex revindex0 first last length previtem nextitem depth depth0 cycle changed";

/// The state of a running loop, which templates see as `loop`.
pub struct Loop<'a> {
    node: &'a For,
    frame: &'a Frame<'a>,
    depth: usize,
    /// A condition sees what earlier passes did, so items are read no sooner than they must be.
    unread: Cell<Items<'a>>,
    /// Items that were read early, and how many of those have had their pass.
    early: Cell<Option<(&'a List<'a>, usize)>>,
    length: Cell<Option<usize>>,
    passes: Cell<usize>,
    previous: Cell<Option<Value<'a>>>,
    last_changed: Cell<Option<Value<'a>>>,
}

impl<'a> Engine<'a, '_> {
    pub(super) fn for_loop(&self, node: &'a For, frame: &'a Frame<'a>) -> Outcome<Flow> {
        let items = self.eval(&node.items, frame)?;
        if node.frame_size.is_none() {
            return self.run_loop(node, frame, items, 0);
        }
        let text = self.recurse(node, frame, items, 0)?;
        self.write(Maker::Expression(self.last_capture.get()), |out| out.push_str(text));
        Ok(Flow::Next)
    }

    fn recurse(&self, node: &'a For, outer: &'a Frame<'a>, items: Value<'a>, depth: usize) -> Outcome<&'a str> {
        let frame = self.inner_frame(node.frame_size.unwrap_or(0), outer);
        frame.extends.set(outer.extends.get());
        Ok(self.capture(|| self.run_loop(node, frame, items, depth))?.0.text)
    }

    fn run_loop(&self, node: &'a For, frame: &'a Frame<'a>, items: Value<'a>, depth: usize) -> Outcome<Flow> {
        let state = Loop {
            node,
            frame,
            depth,
            unread: Cell::new(self.iterate(items)?),
            early: Cell::new(None),
            length: Cell::new(node.state.as_ref().filter(|_| node.condition.is_none()).and_then(|_| items.length())),
            passes: Cell::new(0),
            previous: Cell::new(None),
            last_changed: Cell::new(None),
        };
        let state = match &node.state {
            Some(variable) => {
                let state = self.arena.alloc(state);
                frame.set(variable, self.object(RuntimeObject::Loop(state)));
                state
            }
            None => &state,
        };
        // As in Jinja, a pass that ends in `break` or `continue` does not keep `else` from running.
        let mut completed_any = false;
        while let Some(item) = self.advance(state)? {
            state.passes.set(state.passes.get() + 1);
            self.assign(&node.target, item, frame)?;
            match self.run_scope(&node.body, frame)? {
                Flow::Break => break,
                Flow::Continue => {}
                Flow::Next => completed_any = true,
            }
            state.previous.set(Some(item));
        }
        if completed_any { Ok(Flow::Next) } else { self.run_scope(&node.otherwise, frame) }
    }

    fn advance(&self, state: &Loop<'a>) -> Outcome<Option<Value<'a>>> {
        self.line.set(state.node.items.line);
        match state.early.get() {
            Some((early, used)) if used < early.len() => {
                state.early.set(Some((early, used + 1)));
                Ok(early.get(used))
            }
            _ => self.read_item(state),
        }
    }

    fn read_item(&self, state: &Loop<'a>) -> Outcome<Option<Value<'a>>> {
        loop {
            let mut unread = state.unread.get();
            let Some(item) = unread.next().transpose()? else { return Ok(None) };
            state.unread.set(unread);
            let Some((target, condition)) = &state.node.condition else { return Ok(Some(item)) };
            self.assign(target, item, state.frame)?;
            if truth(self.eval(condition, state.frame)?)? {
                return Ok(Some(item));
            }
        }
    }

    /// Reads until `wanted` items are waiting or none is left. Gives the next one and the number waiting.
    fn look_ahead(&self, state: &Loop<'a>, wanted: usize) -> Outcome<(Option<Value<'a>>, usize)> {
        let (early, used) = state.early.get().unwrap_or_else(|| (self.arena.new_list(), 0));
        state.early.set(Some((early, used)));
        while early.len() - used < wanted
            && let Some(item) = self.read_item(state)?
        {
            early.push(item);
        }
        Ok((early.get(used), early.len() - used))
    }

    pub fn loop_length(&self, state: &Loop<'a>) -> Outcome<usize> {
        let length = match state.length.get() {
            Some(length) => length,
            None => state.passes.get() + self.look_ahead(state, usize::MAX)?.1,
        };
        state.length.set(Some(length));
        Ok(length)
    }

    pub(super) fn loop_attribute(&self, state: &Loop<'a>, name: &str) -> Outcome<Option<Value<'a>>> {
        let index = state.passes.get() as i64;
        Ok(Some(match name {
            "index" => index.into(),
            "index0" => (index - 1).into(),
            "first" => (index == 1).into(),
            "last" => self.look_ahead(state, 1)?.0.is_none().into(),
            "length" => self.loop_length(state)?.into(),
            "revindex" => (self.loop_length(state)? as i64 - index + 1).into(),
            "revindex0" => (self.loop_length(state)? as i64 - index).into(),
            "depth" => (state.depth + 1).into(),
            "depth0" => state.depth.into(),
            "previtem" => state.previous.get().unwrap_or_else(|| self.undefined_because("there is no previous item")),
            "nextitem" => {
                self.look_ahead(state, 1)?.0.unwrap_or_else(|| self.undefined_because("there is no next item"))
            }
            _ => return Ok(None),
        }))
    }

    pub(super) fn loop_method(&self, state: &Loop<'a>, name: &str, args: &Args<'a>) -> Outcome<Value<'a>> {
        let values = args.only_positional(name)?;
        if name == "changed" {
            let values = Some(self.arena.tuple(values));
            return Ok((state.last_changed.replace(values) != values).into());
        }
        let position = state.passes.get().saturating_sub(1).checked_rem(values.len());
        Ok(values[position.ok_or("loop.cycle() needs at least one value")?])
    }

    pub(super) fn call_loop(&self, state: &Loop<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
        let [items] = args.exactly("loop", ["iterable"])?;
        let outer = state.frame.outer.filter(|_| state.node.frame_size.is_some());
        let outer = outer.ok_or("only a loop that is marked 'recursive' can be called")?;
        let text = self.visit(outer.file.origin, || self.recurse(state.node, outer, items, state.depth + 1))?;
        Ok(self.rendered(text))
    }
}
