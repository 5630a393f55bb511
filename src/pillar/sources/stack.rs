//! `ext_pillar: stack`: configs list YAML files, which are merged in order and each see the result so far.
//!
//! In Salt 3007: `salt.pillar.stack.ext_pillar`.

use std::path::Path;
use std::rc::Rc;

use super::Sources;
use super::file_tree::unreadable;
use crate::config::roots::ANY_ENV;
use crate::config::sources::{Stack, StackData};
use crate::model::text::{shorten, split_lines};
use crate::model::{Arena, Dict, Packed, Value, budget, lookup, merge};
use crate::render::{Document, Failure};
use crate::sls::environment::Environment;
use crate::sls::location::{Location, join, split};
use crate::sls::scope::Scope;
use crate::sls::trace::Layer;
use crate::yaml::{self, Dialect};

/// The key that names how a mapping, or the list that it starts, is merged.
const STRATEGY_KEY: &str = "__";

#[derive(Clone, Copy, PartialEq)]
enum Strategy {
    MergeLast,
    MergeFirst,
    Overwrite,
    Remove,
}

impl<'a> Sources<'_, '_, 'a> {
    pub(super) fn stack(&mut self, options: &'a Stack, pillar: &'a Dict<'a>) -> Result<&'a Dict<'a>, Failure> {
        let mut stack = self.run.arena.empty_dict();
        let plain = options.configs.iter().map(|path| (path.clone(), false));
        let chosen = self.chosen_configs(options, pillar).into_iter();
        for (path, is_per_env) in
            plain.chain(chosen.map(|path| (path.replace(ANY_ENV, self.wanted), path.contains(ANY_ENV))))
        {
            let config =
                Location::new(self.compilation, &path).map_err(|cause| self.in_configuration("stack", cause))?;
            if config.node().map_err(unreadable(&config))?.is_some() {
                stack = self.apply_config(&config, stack, pillar)?;
                continue;
            }
            let lack = format!("there is no stack config {}", shorten(&path));
            if !is_per_env {
                return Err(self.in_configuration("stack", lack));
            }
            self.lacking = Some(lack);
        }
        Ok(stack)
    }

    fn chosen_configs(&self, options: &'a Stack, pillar: &'a Dict<'a>) -> Vec<&'a String> {
        let mut chosen = Vec::new();
        for choice in &options.choices {
            let data = match choice.data {
                StackData::Pillar => pillar,
                StackData::Grains => self.compilation.grains(),
                StackData::Opts => self.opts(),
            };
            let own = Value::from(lookup::traverse(data.into(), &choice.key, ":"));
            let is_own = |packed: &'a [u8]| match Packed::parse(packed).map(|value| value.to_value(self.run.arena)) {
                Ok(Value::Str(ANY_ENV)) => own == self.wanted.into(),
                other => other.is_ok_and(|value| value == own),
            };
            chosen.extend(
                choice.configs.iter().rfind(|(value, _)| is_own(value)).into_iter().flat_map(|(_, paths)| paths),
            );
        }
        chosen
    }

    fn apply_config(
        &self,
        config: &Location<'_, 'a>,
        mut stack: &'a Dict<'a>,
        pillar: &'a Dict<'a>,
    ) -> Result<&'a Dict<'a>, Failure> {
        let run = self.run;
        let arena = self.run.arena;
        let folder = split(&config.path).0;
        let imports = Environment::of_directories(run, self.wanted, [Path::new(folder)].into_iter(), true);
        let globals = arena.dict([
            ("__opts__", self.opts().into()),
            ("__grains__", self.compilation.grains().into()),
            // The engine makes `__stack__` of this, since that also holds a function.
            ("__cfg_path__", arena.str(&config.path)),
            ("minion_id", run.request.id.as_str().into()),
            ("pillar", pillar.into()),
            ("pillarenv", self.compilation.pillarenv.into()),
        ]);
        let render = |location: &Location<'_, 'a>, stack: &'a Dict<'a>| {
            globals.insert("stack", stack.into());
            let scope = Scope::new(self.compilation, Some(&imports), location.read_source()?);
            run.evaluator
                .renderers
                .render_plain(arena, &scope, scope.file, globals)
                .map_err(|failure| scope.with_inner_abort(failure))
        };
        let listing = render(config, stack)?;
        for pattern in patterns(arena, &listing)? {
            let blame = |cause| listing.blame(Failure::new("stack", cause), listing.place_of_word(pattern));
            for layer in Location::glob(self.compilation, &join(folder, pattern)).map_err(blame)? {
                globals.insert("ymlpath", arena.str(&layer.path));
                let mut document = render(&layer, stack)?;
                document.load_yaml(arena, run.render_options.traced)?;
                let document = Rc::new(document);
                let blame =
                    |cause, word: &str| document.blame(Failure::new("stack", cause), document.place_of_word(word));
                let data = match document.value {
                    Value::None => continue,
                    Value::Dict(data) => merge::copy_dict(arena, data),
                    other => return Err(blame(format!("the file gives a {}, not a mapping", other.type_name()), "")),
                };
                run.note_document(&document);
                run.observe(|trace| trace.layers.push(Layer::of(&document, None)));
                stack = merge_dicts(arena, stack, data).map_err(|name| {
                    let known = "merge-last, merge-first, overwrite or remove";
                    blame(format!("the strategy '{}' is not one of {known}", shorten(&name)), &name)
                })?;
            }
        }
        Ok(stack)
    }
}

/// A config gives a YAML list, or else one pattern on each line.
fn patterns<'a>(arena: &'a Arena, listing: &Document<'a>) -> Result<Vec<&'a str>, Failure> {
    let patterns: Vec<_> = match yaml::load(arena, listing.text, Dialect::Plain) {
        Ok(Value::List(items)) => {
            let not_text = || Failure::new("stack", "each item must be a path").in_file(listing.file.name);
            items.iter().map(Value::as_str).collect::<Option<_>>().ok_or_else(not_text)?
        }
        _ => split_lines(listing.text, false).collect(),
    };
    Ok(patterns.into_iter().filter(|pattern| !pattern.trim().is_empty()).collect())
}

impl Strategy {
    /// The error is the name.
    fn named(name: Option<Value<'_>>) -> Result<Self, String> {
        match name.map(|name| name.to_string()).as_deref() {
            None | Some("merge-last") => Ok(Strategy::MergeLast),
            Some("merge-first") => Ok(Strategy::MergeFirst),
            Some("overwrite") => Ok(Strategy::Overwrite),
            Some("remove") => Ok(Strategy::Remove),
            Some(other) => Err(other.to_owned()),
        }
    }
}

fn merge_dicts<'a>(arena: &'a Arena, old: &'a Dict<'a>, new: &'a Dict<'a>) -> Result<&'a Dict<'a>, String> {
    let _level = budget::descend();
    let strategy = Strategy::named(new.remove(STRATEGY_KEY))?;
    if strategy == Strategy::Overwrite {
        without_strategies(new.into());
        return Ok(new);
    }
    for (key, value) in new.iter() {
        budget::spend(1);
        match (strategy, old.get(key)) {
            (Strategy::Remove, _) => old.remove(key),
            (_, None) => old.insert(key, without_strategies(value)),
            (Strategy::MergeFirst, Some(own)) => old.insert(key, merge_values(arena, without_strategies(value), own)?),
            (_, Some(own)) => old.insert(key, merge_values(arena, own, value)?),
        };
    }
    Ok(old)
}

fn merge_values<'a>(arena: &'a Arena, old: Value<'a>, new: Value<'a>) -> Result<Value<'a>, String> {
    match (old, new) {
        (Value::Dict(old), Value::Dict(new)) => Ok(merge_dicts(arena, old, new)?.into()),
        (Value::List(old), Value::List(list)) => {
            let old = old.to_vec();
            let strategy = Strategy::named(take_list_strategy(new))?;
            let items = list.to_vec();
            Ok(match strategy {
                Strategy::MergeLast => arena.list([old, items].concat()),
                Strategy::MergeFirst => arena.list([items, old].concat()),
                Strategy::Overwrite => new,
                Strategy::Remove => {
                    budget::spend(old.len() * items.len() / 4);
                    arena.list(old.into_iter().filter(|item| !items.contains(item)))
                }
            })
        }
        _ => Ok(without_strategies(new)),
    }
}

fn take_list_strategy(value: Value<'_>) -> Option<Value<'_>> {
    let Value::List(list) = value else { return None };
    let name = list.get(0)?.field(STRATEGY_KEY)?;
    list.edit(|items| items.remove(0));
    Some(name)
}

/// In place. Like Salt, it does not look into the items of a list.
fn without_strategies(value: Value<'_>) -> Value<'_> {
    let _level = budget::descend();
    take_list_strategy(value);
    if let Value::Dict(dict) = value {
        dict.remove(STRATEGY_KEY);
        for inner in dict.values() {
            _ = without_strategies(inner);
        }
    }
    value
}
