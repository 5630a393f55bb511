//! `owner.name` and `owner[key]`. Each falls back on the other, and only listed attributes exist.

use super::{Engine, RuntimeObject, loops, text_keys};
use crate::model::text::shorten;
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
            return Ok(Some(self.object(RuntimeObject::Method(owner, name))));
        }
        match (owner, self.runtime_object(owner)) {
            (Value::Undefined(missing), _) => Err(missing.message()),
            (_, Some(runtime_object)) if !name.starts_with('_') => self.attribute_of_object(runtime_object, name),
            _ => Ok(python::plain_attribute(owner, name)),
        }
    }

    pub fn has_method(&self, owner: Value<'a>, name: &str) -> bool {
        match self.runtime_object(owner) {
            None => python::method_names(owner).iter().any(|names| names.contains(&name)),
            Some(RuntimeObject::Loop(_)) => matches!(name, "cycle" | "changed"),
            Some(RuntimeObject::Cycler(..)) => matches!(name, "next" | "reset"),
            Some(RuntimeObject::Salt) => name == "get",
            Some(RuntimeObject::Global("dict" | "odict")) => name == "fromkeys",
            Some(_) => false,
        }
    }

    fn attribute_of_object(&self, runtime_object: RuntimeObject<'a>, name: &'a str) -> Outcome<Option<Value<'a>>> {
        let function = |name| self.object(RuntimeObject::SaltFunction(name));
        Ok(match (runtime_object, name) {
            (RuntimeObject::Namespace(attributes), _) => attributes.field(name),
            (RuntimeObject::Module(context, _), _) => {
                context.assigned.field(name).filter(|_| context.imported.field(name).is_none())
            }
            (RuntimeObject::Loop(state), _) => self.loop_attribute(state, name)?,
            (RuntimeObject::Salt, _) if name.contains('.') => self.salt_has(name)?.then(|| function(name)),
            (RuntimeObject::Salt, _) => self.salt_has(name)?.then(|| self.object(RuntimeObject::SaltModule(name))),
            (RuntimeObject::SaltModule(module), _) => {
                let name = self.arena.text(&[module, ".", name].concat());
                self.salt_has(name)?.then(|| function(name))
            }
            (RuntimeObject::Blocks(context), _) => self.block_reference(context, name, 0),
            (RuntimeObject::Block(context, block, depth), "super") => self.block_reference(context, block, depth + 1),
            (RuntimeObject::Block(_, block, _), "name") => Some(Value::Str(block)),
            (RuntimeObject::Cycler(items, position), "current") => Some(items[position.get()]),
            (RuntimeObject::Cycler(items, _), "items") => Some(Value::Tuple(items)),
            (RuntimeObject::Cycler(_, position), "pos") => Some(position.get().into()),
            (RuntimeObject::Macro { definition, .. }, _) => {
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
        self.host.note_place(self.place());
        Ok(self.host.function_names().iter().any(is_it) || self.host.lacks(name)?.is_none())
    }

    fn absent(&self, owner: Value<'a>, name: &'a str) -> Value<'a> {
        let lack = |name: &str| self.host.lacks(name).unwrap_or_else(Some).unwrap_or_default();
        let hint = match self.runtime_object(owner) {
            Some(RuntimeObject::Salt) => lack(name),
            Some(RuntimeObject::SaltModule(module)) => lack(&format!("{module}.{name}")),
            Some(RuntimeObject::Module(context, _)) => {
                format!("{} does not export '{}'", shorten(context.lineage.get()[0].origin.file.name), shorten(name))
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
        let functions = self.host.function_names().iter().copied();
        match self.runtime_object(owner) {
            Some(RuntimeObject::Namespace(attributes)) => text_keys(attributes).collect(),
            Some(RuntimeObject::Module(context, _)) => text_keys(context.assigned).collect(),
            Some(RuntimeObject::Loop(_)) => loops::ATTRIBUTES.split(' ').collect(),
            Some(RuntimeObject::Salt) => {
                functions.flat_map(|name| [name, name.split('.').next().unwrap_or(name)]).collect()
            }
            Some(RuntimeObject::SaltModule(module)) => functions.filter_map(|name| function_in(module, name)).collect(),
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
