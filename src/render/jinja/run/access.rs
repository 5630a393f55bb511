//! `owner.name` and `owner[key]`. Each falls back on the other, and only listed attributes exist.

use super::{Engine, Thing, loops, text_keys};
use crate::model::text::brief;
use crate::model::{Missing, Value};
use crate::render::jinja::{Outcome, python};

impl<'a> Engine<'a, '_> {
    pub fn attribute(&self, owner: Value<'a>, name: &'a str) -> Outcome<Value<'a>> {
        let found = self.true_attribute(owner, name)?.or_else(|| owner.field(name));
        Ok(found.unwrap_or_else(|| self.absent(owner, name)))
    }

    pub fn item(&self, owner: Value<'a>, key: Value<'a>) -> Outcome<Value<'a>> {
        if let Some(found) = python::item(owner, key)? {
            return Ok(found);
        }
        let Some(name) = key.as_str() else {
            return Ok(if key.is_undefined() { key } else { self.undefined(owner, key) });
        };
        Ok(self.true_attribute(owner, name)?.unwrap_or_else(|| self.absent(owner, name)))
    }

    /// Python's `getattr`, within what the sandbox allows.
    pub fn true_attribute(&self, owner: Value<'a>, name: &'a str) -> Outcome<Option<Value<'a>>> {
        if self.has_method(owner, name) {
            return Ok(Some(self.object(Thing::Method(owner, name))));
        }
        match (owner, self.thing(owner)) {
            (Value::Undefined(missing), _) => Err(missing.message()),
            (_, Some(thing)) if !name.starts_with('_') => self.attribute_of_thing(thing, name),
            _ => Ok(python::plain_attribute(owner, name)),
        }
    }

    pub fn has_method(&self, owner: Value<'a>, name: &str) -> bool {
        match self.thing(owner) {
            None => python::method_names(owner).iter().any(|names| names.contains(&name)),
            Some(Thing::Loop(_)) => matches!(name, "cycle" | "changed"),
            Some(Thing::Cycler(..)) => matches!(name, "next" | "reset"),
            Some(Thing::Salt) => name == "get",
            Some(Thing::Global("dict" | "odict")) => name == "fromkeys",
            Some(_) => false,
        }
    }

    fn attribute_of_thing(&self, thing: Thing<'a>, name: &'a str) -> Outcome<Option<Value<'a>>> {
        let function = |name| self.object(Thing::SaltFunction(name));
        Ok(match (thing, name) {
            (Thing::Namespace(attributes), _) => attributes.field(name),
            (Thing::Module(context, _), _) => {
                context.assigned.field(name).filter(|_| context.imported.field(name).is_none())
            }
            (Thing::Loop(state), _) => self.loop_attribute(state, name)?,
            (Thing::Salt, _) if name.contains('.') => self.salt_has(name)?.then(|| function(name)),
            (Thing::Salt, _) => self.salt_has(name)?.then(|| self.object(Thing::SaltModule(name))),
            (Thing::SaltModule(module), _) => {
                let name = self.arena.text(&[module, ".", name].concat());
                self.salt_has(name)?.then(|| function(name))
            }
            (Thing::Blocks(context), _) => self.block_reference(context, name, 0),
            (Thing::Block(context, block, depth), "super") => self.block_reference(context, block, depth + 1),
            (Thing::Block(_, block, _), "name") => Some(Value::Str(block)),
            (Thing::Cycler(items, position), "current") => Some(items[position.get()]),
            (Thing::Cycler(items, _), "items") => Some(Value::Tuple(items)),
            (Thing::Cycler(_, position), "pos") => Some(position.get().into()),
            (Thing::Macro { definition, .. }, _) => {
                let uses = |name| Some(definition.function.implicit.iter().any(|used| &*used.name == name).into());
                let parameters = definition.parameters.iter().map(|(parameter, _)| Value::Str(&parameter.name));
                match name {
                    "name" => Some(Value::Str(&definition.name)),
                    "arguments" => Some(self.arena.tuple(&parameters.collect::<Vec<_>>())),
                    "catch_kwargs" => uses("kwargs"),
                    "catch_varargs" => uses("varargs"),
                    "caller" => uses("caller"),
                    _ => None,
                }
            }
            _ => None,
        })
    }

    /// `name` is a function's or a module's.
    pub(super) fn salt_has(&self, name: &str) -> Outcome<bool> {
        let is_it = |other: &&str| *other == name || function_in(name, other).is_some();
        self.outside.note_place(self.place());
        Ok(self.outside.function_names().iter().any(is_it) || self.outside.lacks(name)?.is_none())
    }

    fn absent(&self, owner: Value<'a>, name: &'a str) -> Value<'a> {
        let lack = |name: &str| self.outside.lacks(name).unwrap_or_else(Some).unwrap_or_default();
        let hint = match self.thing(owner) {
            Some(Thing::Salt) => lack(name),
            Some(Thing::SaltModule(module)) => lack(&format!("{module}.{name}")),
            Some(Thing::Module(context, _)) => {
                format!("{} does not export '{}'", brief(context.lineage.get()[0].origin.file.name), brief(name))
            }
            _ => return self.undefined(owner, name.into()),
        };
        let hint = Some(self.arena.text(&hint));
        self.missing(
            Missing { owner: Some(owner), name: name.into(), hint, strict: self.options.strict, is_fault: false },
            None,
        )
    }

    /// For suggestions.
    pub(super) fn attribute_names(&self, owner: Value<'a>) -> Vec<&str> {
        let functions = self.outside.function_names().iter().copied();
        match self.thing(owner) {
            Some(Thing::Namespace(attributes)) => text_keys(attributes).collect(),
            Some(Thing::Module(context, _)) => text_keys(context.assigned).collect(),
            Some(Thing::Loop(_)) => loops::ATTRIBUTES.split(' ').collect(),
            Some(Thing::Salt) => functions.flat_map(|name| [name, name.split('.').next().unwrap_or(name)]).collect(),
            Some(Thing::SaltModule(module)) => functions.filter_map(|name| function_in(module, name)).collect(),
            _ => {
                let methods = python::method_names(owner).into_iter().flatten().copied();
                owner.as_dict().into_iter().flat_map(text_keys).chain(methods).collect()
            }
        }
    }
}

fn function_in<'n>(module: &str, full_name: &'n str) -> Option<&'n str> {
    full_name.strip_prefix(module)?.strip_prefix('.')
}
