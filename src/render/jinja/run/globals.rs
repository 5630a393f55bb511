//! The functions that every template has.

use std::cell::Cell;

use super::{Engine, Frame, RuntimeObject};
use crate::model::text::shorten;
use crate::model::{Flavor, Range, Value};
use crate::render::jinja::python::{self, integer};
use crate::render::jinja::{Args, Outcome, filters};

const OF_JINJA: [&str; 6] = ["range", "dict", "lipsum", "cycler", "joiner", "namespace"];
const OF_SALT: [&str; 4] = ["raise", "odict", "ifelse", "show_full_context"];
/// The limit of Jinja's sandbox.
const MAX_RANGE: usize = 100_000;

pub fn names<'n>() -> impl Iterator<Item = &'n str> {
    OF_JINJA.into_iter().chain(OF_SALT).chain(["salt", "opts"])
}

impl<'a> Engine<'a, '_> {
    pub(super) fn global(&self, name: &'a str) -> Option<Value<'a>> {
        let of_salt = self.options.salt_extensions;
        if name == if of_salt { "salt" } else { "__salt__" } {
            return Some(self.object(RuntimeObject::Salt));
        }
        if name == "__stack__" && !of_salt {
            let traverse = ("traverse", self.object(RuntimeObject::Global("traverse")));
            return Some(self.arena.dict([traverse, ("cfg_path", self.variables.field("__cfg_path__").into())]).into());
        }
        (OF_JINJA.contains(&name) || of_salt && OF_SALT.contains(&name))
            .then(|| self.object(RuntimeObject::Global(name)))
    }

    pub(super) fn call_global(&self, name: &str, args: Args<'a>, frame: &'a Frame<'a>) -> Outcome<Value<'a>> {
        let arena = self.arena;
        match name {
            "range" => self.range(&args).map_err(|cause| python::naming(name, cause)),
            "dict" | "odict" | "namespace" => {
                let dict = arena.new_dict(if name == "odict" { Flavor::Ordered } else { Flavor::Plain });
                python::update(self, name, dict, &args)?;
                Ok(if name == "namespace" { self.object(RuntimeObject::Namespace(dict)) } else { dict.into() })
            }
            "cycler" => match args.only_positional(name)? {
                [] => Err("cycler() needs at least one value".into()),
                items => Ok(self.object(RuntimeObject::Cycler(arena.slice(items), arena.alloc(Cell::new(0))))),
            },
            "joiner" => {
                let [separator] = args.bind(name, ["sep"], 0)?;
                Ok(self.object(RuntimeObject::Joiner(separator.unwrap_or(", ".into()), arena.alloc(Cell::new(false)))))
            }
            "raise" => Err(shorten(python::str_of(arena, args.exactly(name, ["msg"])?[0])?)),
            "traverse" => {
                let (&data, rest) = args.positional.split_first().ok_or("traverse() needs the data first")?;
                filters::find(name, false, true)?(self, data, &Args { positional: rest.to_vec(), named: args.named })
            }
            "ifelse" => self.ifelse(args),
            "lipsum" => filters::lipsum(self, &args),
            _ => {
                args.exactly(name, [])?;
                let all = arena.dict(self.host.lazy_global("opts").map(|opts| ("opts", opts)));
                [self.variables, frame.context.inherited, frame.context.assigned]
                    .iter()
                    .for_each(|some| all.update(some));
                Ok(arena.dict(all.iter().filter(|(_, value)| !matches!(value, Value::Object(_)))).into())
            }
        }
    }

    fn range(&self, args: &Args<'a>) -> Outcome<Value<'a>> {
        let range = match *args.only_positional("range")? {
            [stop] => Range { start: 0, stop: integer(stop)?, step: 1 },
            [start, stop] => Range { start: integer(start)?, stop: integer(stop)?, step: 1 },
            [start, stop, step] => Range { start: integer(start)?, stop: integer(stop)?, step: integer(step)? },
            _ => return Err("range() takes 1 to 3 arguments".into()),
        };
        if range.step == 0 {
            return Err("the step of a range() must not be zero".into());
        }
        if range.len() > MAX_RANGE {
            return Err(format!("the range() is longer than the limit of Jinja's sandbox, {MAX_RANGE} items"));
        }
        Ok(Value::Range(self.arena.alloc(range)))
    }

    /// Pairs of a target and a value, then a default: Salt's shorthand for `match.filter_by`.
    fn ifelse(&self, args: Args<'a>) -> Outcome<Value<'a>> {
        const DEFAULT: &str = "SALT_IFELSE_FUNCTION_DEFAULT";
        let (pairs, &[default]) = args.positional.as_chunks::<2>() else {
            return Err("ifelse() needs an odd number of arguments".into());
        };
        if pairs.is_empty() {
            return Ok(default);
        }
        let lookup = self.arena.empty_dict();
        for &[target, value] in pairs {
            match target {
                Value::Bool(true) => lookup.insert("*", value),
                Value::Bool(false) => None,
                _ => lookup.insert(python::hashable(target)?, value),
            };
        }
        lookup.insert(DEFAULT, default);
        let named = args.named.into_iter().chain([("default", DEFAULT.into())]).collect();
        self.call_outside("match.filter_by", Args { positional: vec![lookup.into()], named })
    }
}
