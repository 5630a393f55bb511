//! What a file declares under one ID. The errors are Salt's word for word, since scripts match them.

use std::rc::Rc;

use super::requisites;
use crate::automation::templates::RenderedSls;
use crate::model::{Arena, Value};

/// A rendered file of the orchestration, kept so that an error can point into it.
pub struct File<'a> {
    pub sls: &'a str,
    pub env: &'a str,
    pub rendered: RenderedSls<'a>,
}

/// One ID, with the states under it.
#[derive(Clone)]
pub struct Declaration<'a> {
    pub id: &'a str,
    pub file: Rc<File<'a>>,
    /// The files whose `include` led here, the nearest first.
    pub included_from: Vec<&'a str>,
    pub states: Vec<State<'a>>,
}

/// A state as it is written under an ID, before it is checked.
#[derive(Clone, PartialEq)]
pub struct State<'a> {
    pub module: &'a str,
    pub items: Vec<Item<'a>>,
}

/// One entry in a state's list: its function's name, or an argument.
#[derive(Clone, Copy, PartialEq)]
pub enum Item<'a> {
    Function(&'a str),
    Argument(&'a str, Value<'a>),
}

/// Salt reports the second kind only if there is none of the first.
#[derive(Default)]
pub struct Errors {
    pub of_rendering: Vec<String>,
    pub of_form: Vec<String>,
}

impl<'a> Declaration<'a> {
    pub fn read(arena: &'a Arena, file: &Rc<File<'a>>, key: Value<'a>, body: Value<'a>, errors: &mut Errors) -> Self {
        let id = key.as_str().unwrap_or_else(|| arena.text(&key.to_string()));
        let sls = file.sls;
        let mut declaration = Declaration { id, file: file.clone(), included_from: Vec::new(), states: Vec::new() };
        if key.as_str().is_none() {
            errors.of_form.push(format!(
                "ID '{id}' in SLS '{sls}' is not formed as a string, but is a {}. It may need to be quoted.",
                key.type_name()
            ));
        }
        match body {
            Value::Dict(states) => {
                for (name, items) in states.iter() {
                    declaration.add(arena, arena.text(&name.to_string()), items, errors);
                }
            }
            _ => match body.as_str().filter(|name| name.contains('.')) {
                Some(name) => declaration.add(arena, name, arena.tuple(&[]), errors),
                None => errors.of_rendering.push(format!("ID {id} in SLS {sls} is not a dictionary")),
            },
        }
        declaration
    }

    fn add(&mut self, arena: &'a Arena, name: &'a str, list: Value<'a>, errors: &mut Errors) {
        let id = self.id;
        let sls = self.file.sls;
        if name.starts_with("__") {
            return;
        }
        let Some(list) = list.as_items() else {
            return errors.of_form.push(match list {
                Value::None => format!(
                    "ID '{id}' in SLS '{sls}' contains a short declaration ({name}) with a trailing colon. When not \
                     passing any arguments to a state, the colon must be omitted."
                ),
                _ => format!("State '{id}' in SLS '{sls}' is not formed as a list"),
            });
        };
        let (module, function) = name.split_once('.').map_or((name, None), |(module, rest)| (module, Some(rest)));
        if self.state(module).is_some() {
            let error = format!("ID '{id}' in SLS '{sls}' contains multiple state declarations of the same type");
            return errors.of_rendering.push(error);
        }
        let mut items = Vec::new();
        for item in list.into_iter().filter(|item| !item.is_none()) {
            match (item.as_str(), item.as_dict()) {
                (Some(function), _) => items.push(Item::Function(function)),
                (_, Some(arguments)) => items
                    .extend(arguments.iter().map(|(name, value)| Item::Argument(arena.text(&name.to_string()), value))),
                _ => errors.of_form.push(format!(
                    "State '{id}' in SLS '{sls}' lists a {}, which is neither a function nor 'argument: value'",
                    item.type_name()
                )),
            }
        }
        items.extend(function.map(Item::Function));
        self.states.push(State { module, items });
    }

    pub fn state(&self, module: &str) -> Option<&State<'a>> {
        self.states.iter().find(|state| state.module == module)
    }

    pub fn verify(&self, errors: &mut Vec<String>) {
        let id = self.id;
        let sls = self.file.sls;
        for state in &self.states {
            for function in state.functions().filter(|function| function.trim().contains(' ')) {
                errors.push(format!(
                    "The function \"{function}\" in state \"{id}\" in SLS \"{sls}\" has whitespace, a function with \
                     whitespace is not supported, perhaps this is an argument that is missing a \":\""
                ));
            }
            for (name, value) in state.arguments() {
                if name == "names" && value.as_items().is_none() {
                    errors.push(format!(
                        "The 'names' argument in state '{id}' in SLS '{sls}' needs to be formed as a list"
                    ));
                } else if requisites::Kind::named(name).is_some() {
                    self.verify_requisite(name, value, errors);
                }
            }
            match &state.functions().collect::<Vec<_>>()[..] {
                [] => errors.push(format!("No function declared in state '{id}' in SLS '{sls}'")),
                [_] => {}
                functions => errors.push(format!(
                    "Too many functions declared in state '{id}' in SLS '{sls}'. Please choose one of the following: {}",
                    functions.join(", ")
                )),
            }
        }
    }

    fn verify_requisite(&self, kind: &str, list: Value<'a>, errors: &mut Vec<String>) {
        let id = self.id;
        let sls = self.file.sls;
        // Salt checks only these closely.
        let is_strict = ["require", "watch", "onchanges"].contains(&kind);
        if list.as_items().is_none() && (is_strict || !list.is_none()) {
            errors.push(format!("The {kind} statement in state '{id}' in SLS '{sls}' needs to be formed as a list"));
        }
        for entry in list.as_items().unwrap_or_default() {
            match requisites::reference(entry) {
                None => errors.push(format!(
                    "Requisite declaration {entry} in SLS {sls} is not formed as a single key dictionary"
                )),
                Some((_, target)) if !target.is_hashable() => {
                    errors.push(format!("Illegal requisite \"{target}\", please check your syntax.\n"));
                }
                Some((key, _)) => errors.extend(key.split_once('.').filter(|_| is_strict).map(|(module, _)| {
                    format!(
                        "Invalid requisite type '{key}' in state '{id}', in SLS '{sls}'. Requisite types must not \
                         contain dots, did you mean '{module}'?"
                    )
                })),
            }
        }
    }

    /// `cause` with the file and the line of the ID.
    pub fn blame(&self, cause: &str) -> String {
        let place = self.file.rendered.blame("compile", self.id, cause).place;
        format!("{place}: ID '{}' in SLS '{}': {cause}", self.id, self.file.sls)
    }

    pub fn shown(&self, arena: &'a Arena) -> Value<'a> {
        let item = |item: &Item<'a>| match *item {
            Item::Function(name) => Value::from(name),
            Item::Argument(name, value) => arena.dict([(name, value)]).into(),
        };
        let body = arena.dict(self.states.iter().map(|state| (state.module, arena.list(state.items.iter().map(item)))));
        body.update(arena.dict([("__sls__", self.file.sls.into()), ("__env__", self.file.env.into())]));
        if !self.included_from.is_empty() {
            body.insert("__sls_included_from__", arena.strs(&self.included_from));
        }
        body.into()
    }
}

impl<'a> State<'a> {
    pub fn functions(&self) -> impl Iterator<Item = &'a str> {
        self.items.iter().filter_map(|item| if let Item::Function(name) = *item { Some(name) } else { None })
    }

    pub fn arguments(&self) -> impl Iterator<Item = (&'a str, Value<'a>)> {
        self.items.iter().filter_map(|item| if let Item::Argument(name, v) = *item { Some((name, v)) } else { None })
    }

    pub fn has(&self, argument: &str) -> bool {
        self.arguments().any(|(name, _)| name == argument)
    }
}
