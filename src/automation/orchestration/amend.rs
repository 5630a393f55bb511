//! What one declaration does to another: `extend`, the `_in` requisites, `use` and `exclude`.

use super::declaration::{Declaration, File, Item, State};
use super::requisites::{Kind, reference};
use super::tree::{Declarations, Tree};
use super::{Orchestration, Refusal};
use crate::model::argument::listed;
use crate::model::{Arena, Value, budget, glob};

/// Items for the state `module` of the declaration `id`.
struct Amendment<'a> {
    id: &'a str,
    state: State<'a>,
}

/// The declarations that are to run.
pub fn settle<'a>(
    orchestration: &Orchestration<'_>,
    arena: &'a Arena,
    tree: Tree<'a>,
) -> Result<Declarations<'a>, Refusal> {
    let Tree { mut declarations, extensions, exclusions, errors: found, .. } = tree;
    let mut files = orchestration.order.exclude.clone();
    let mut ids = Vec::new();
    let mut errors = Vec::new();
    for entry in exclusions {
        files.extend(entry.as_str().map(Value::from).or(entry.field("sls")).map(|sls| sls.to_string()));
        ids.extend(entry.field("id").map(|id| id.to_string()));
    }
    for extension in extensions {
        let module = extension.states.first().map_or("", |state| state.module);
        let declared = declarations.get(extension.id).map(|declaration| declaration.id);
        match declared.or_else(|| by_argument(&declarations, module, extension.id)) {
            None => errors.push(cannot_extend(extension.id, &extension.file)),
            Some(_) if files.iter().any(|sls| sls == extension.file.sls) => {}
            Some(id) => {
                extension.states.into_iter().for_each(|state| Amendment { id, state }.apply(arena, &mut declarations))
            }
        }
    }
    errors.extend(found.of_form);
    for declaration in declarations.values() {
        declaration.verify(&mut errors);
    }
    if errors.is_empty() {
        let amendments = declarations
            .values()
            .flat_map(|declaration| amendments_by(orchestration, arena, &declarations, declaration, &mut errors));
        for amendment in amendments.collect::<Vec<_>>() {
            amendment.apply(arena, &mut declarations);
        }
    }
    if !errors.is_empty() {
        return Err(Refusal::Faulty(errors));
    }
    declarations.retain(|id, declaration| {
        !ids.iter().any(|excluded| excluded == id) && !files.iter().any(|sls| glob::matches(sls, declaration.file.sls))
    });
    Ok(declarations)
}

fn amendments_by<'a>(
    orchestration: &Orchestration<'_>,
    arena: &'a Arena,
    all: &Declarations<'a>,
    declaration: &Declaration<'a>,
    errors: &mut Vec<String>,
) -> Vec<Amendment<'a>> {
    let mut amendments = Vec::new();
    for own in &declaration.states {
        for (name, entries) in own.arguments().filter(|(_, entries)| !entries.is_none()) {
            let kind = name.strip_suffix("_in").filter(|kind| Kind::named(kind).is_some());
            if kind.is_none() && !["use", "use_in"].contains(&name) {
                continue;
            }
            let entries = match entries {
                Value::Dict(pairs) => pairs.iter().map(|pair| arena.dict([pair]).into()).collect(),
                _ => listed(entries),
            };
            for entry in entries {
                let (key, target) = reference(entry).unwrap_or(("id", entry));
                let target = target.to_string();
                let others = targets(all, key, &target);
                // Salt passes over these in silence.
                if others.is_empty() && (kind.is_none() || key == "sls" || entry.as_dict().is_none()) {
                    orchestration.warn(declaration.blame(&format!("'{name}' names '{target}', which is not there")));
                } else if others.is_empty() {
                    errors.push(cannot_extend(&target, &declaration.file));
                }
                amendments.extend(others.into_iter().map(|(id, other)| match kind {
                    Some(kind) => {
                        let back = arena.list([arena.dict([(own.module, declaration.id.into())])]);
                        Amendment { id, state: State { module: other.module, items: vec![Item::Argument(kind, back)] } }
                    }
                    None if name == "use" => Amendment { id: declaration.id, state: borrowed(other, own) },
                    None => Amendment { id, state: borrowed(own, other) },
                }));
            }
        }
    }
    amendments
}

/// The states that `key: name` stands for. As in Salt, an ID comes before a name, and here there are no globs.
fn targets<'d, 'a>(all: &'d Declarations<'a>, key: &str, name: &str) -> Vec<(&'a str, &'d State<'a>)> {
    let states = |declaration: &'d Declaration<'a>| declaration.states.iter().map(|state| (declaration.id, state));
    if key == "sls" {
        return all.values().filter(|declaration| declaration.file.sls == name).flat_map(states).collect();
    }
    let suits = |state: &State<'_>| key == "id" || state.module == key;
    if let Some(found) = all.get(name).into_iter().flat_map(states).find(|(_, state)| suits(state)) {
        return vec![found];
    }
    let is_named = |state: &State<'_>| state.arguments().any(|(key, v)| key == "name" && v.as_str() == Some(name));
    budget::spend(all.len());
    let named: Vec<_> = all.values().flat_map(states).filter(|(_, state)| suits(state) && is_named(state)).collect();
    if named.len() == 1 { named } else { Vec::new() }
}

fn by_argument<'a>(all: &Declarations<'a>, module: &str, name: &str) -> Option<&'a str> {
    targets(all, module, name).first().map(|(id, _)| *id)
}

/// The arguments that `use` passes on.
fn borrowed<'a>(lender: &State<'a>, borrower: &State<'a>) -> State<'a> {
    const KEPT: [&str; 8] = ["name", "names", "use", "require", "watch", "onfail", "onchanges", "prereq"];
    let is_passed = |name: &str| !KEPT.contains(&name.strip_suffix("_in").unwrap_or(name)) && !borrower.has(name);
    let arguments = lender.arguments().filter(|(name, _)| is_passed(name));
    State { module: borrower.module, items: arguments.map(|(name, value)| Item::Argument(name, value)).collect() }
}

fn cannot_extend(id: &str, File { env, sls, .. }: &File<'_>) -> String {
    format!(
        "Cannot extend ID '{id}' in '{env}:{sls}'. It is not part of the high state.\nThis is likely due to a missing \
         include statement or an incorrectly typed ID.\nEnsure that a state with an ID of '{id}' is available\nin \
         environment '{env}' and to SLS '{sls}'"
    )
}

impl<'a> Amendment<'a> {
    /// Requisites are added to, and everything else is replaced.
    fn apply(self, arena: &'a Arena, all: &mut Declarations<'a>) {
        let Some(declaration) = all.get_mut(self.id) else { return };
        let Some(state) = declaration.states.iter_mut().find(|state| state.module == self.state.module) else {
            return declaration.states.push(self.state);
        };
        for new in self.state.items {
            let replaced = state.items.iter_mut().rfind(|old| match (**old, new) {
                (Item::Function(_), Item::Function(_)) => true,
                (Item::Argument(old, _), Item::Argument(new, _)) => old == new || (old, new) == ("names", "name"),
                _ => false,
            });
            match (replaced, new) {
                (Some(Item::Argument(_, old)), Item::Argument(name, more)) if Kind::named(name).is_some() => {
                    *old = arena.list([*old, more].into_iter().filter(|list| !list.is_none()).flat_map(listed));
                }
                (Some(old), _) => *old = new,
                (None, _) => state.items.push(new),
            }
        }
    }
}
