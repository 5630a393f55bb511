//! What the reactor would do about one event: renders the files, reads their reactions and puts them in order.

use std::time::Duration;

use super::reaction::{Action, Written};
use super::{USER, spill};
use crate::automation::first_fetch::await_files;
use crate::automation::templates::{self, OwnSls, RenderedSls, Source};
use crate::master::Master;
use crate::model::budget::Budget;
use crate::model::text::shorten;
use crate::model::{Arena, Packed, Value, glob};
use crate::sls::Evaluator;
use crate::store::pillar_errors::{Place, Report};

const STAGE: &str = "reaction";
/// Where Salt puts `order: last`, and from where it counts negative orders.
const LAST: f64 = 1e6;

/// The reactions to one event, and the files that they came from.
#[derive(Default)]
pub struct Response<'a> {
    pub files: Vec<File<'a>>,
    /// In the order in which they start.
    pub reactions: Vec<Reaction<'a>>,
}

/// One reaction file as it rendered for the event, with what was wrong in it.
pub struct File<'a> {
    /// As the map names it, but for a glob.
    pub name: String,
    pub errors: Vec<Report>,
    pub warnings: Vec<Report>,
    rendered: Option<RenderedSls<'a>>,
}

/// One reaction that a file declares, with the request that it makes.
pub struct Reaction<'a> {
    /// Its index in [`Response::files`].
    pub file: usize,
    pub id: &'a str,
    pub kind: &'a str,
    pub function: &'a str,
    pub action: Action,
    order: Value<'a>,
    /// Decides between equal orders.
    label: String,
}

impl<'a> Response<'a> {
    pub fn to(master: &'a Master, arena: &'a Arena, tag: &'a str, data: Packed<'a>) -> Self {
        let mut response = Response::default();
        // Each render has its own clock.
        let budget = Budget { time: Duration::MAX, ..master.config.limits.render_budget() };
        for reference in master.reactor.files_for(tag) {
            let names = files_named(&master.pillar.evaluator, arena, &reference).unwrap_or_else(|report| {
                response.files.push(File { errors: vec![*report], ..File::new(reference) });
                Vec::new()
            });
            for name in names {
                let mut file = File::new(name);
                let read = budget.run(|| response.read(master, arena, &mut file, tag, data));
                let read = read.unwrap_or_else(|abort| Err(fault_of(&file.name, abort.to_string())));
                file.errors.extend(read.err().map(|report| *report));
                response.files.push(file);
            }
        }
        response.sort();
        response
    }

    fn read(
        &mut self,
        master: &'a Master,
        arena: &'a Arena,
        file: &mut File<'a>,
        tag: &'a str,
        data: Packed<'a>,
    ) -> Result<(), Box<Report>> {
        let (source, saltenv) = source_of(&file.name);
        let variables = arena.dict([("tag", tag.into()), ("data", data.to_value(arena))]);
        let sls = OwnSls { source, saltenv, pillar: None, variables: Some(variables) };
        if matches!(sls.source, Source::Served(_)) {
            await_files(master).map_err(|cause| fault_of(&file.name, cause))?;
        }
        let mut rendered = templates::render(master, arena, USER, &sls)?.ok_or_else(|| missing(&file.name))?;
        file.warnings = std::mem::take(&mut rendered.warnings);
        let ids = rendered.document.value;
        let output = rendered.document.text;
        if let Some(offset) = variables.values().find_map(|value| spill::find(output, value)) {
            let cause = "text from the event has a line break and is printed as it is, so YAML would read it as part \
                         of the file. Print it with '| json'";
            return Err(rendered.blame_at(STAGE, offset, cause).into());
        }
        let ids = ids.as_dict().ok_or_else(|| rendered.blame(STAGE, "", "the file must be a mapping of IDs"))?;
        file.rendered = Some(rendered);
        for (id, body) in ids.iter() {
            match id.as_str() {
                Some(id) if id.starts_with("__") => {}
                Some(id) => self.read_id(master, arena, file, id, body),
                None => file.errors.push(file.blame(&id.to_string(), "the ID is not text; put it in quotes")),
            }
        }
        Ok(())
    }

    fn read_id(&mut self, master: &Master, arena: &'a Arena, file: &mut File<'a>, id: &'a str, body: Value<'a>) {
        let index = self.files.len();
        // One file has each ID once, and most events have one file.
        let earlier = self.reactions.iter().take_while(|other| other.file < index).find(|other| other.id == id);
        if let Some(earlier) = earlier.map(|earlier| &self.files[earlier.file].name) {
            if *earlier != file.name {
                file.warnings.push(file.blame(id, format!("it replaces the one with the same ID in {earlier}")));
            }
            self.reactions.retain(|other| other.id != id);
        }
        let mut declarations: Vec<_> = match body {
            Value::Dict(body) if !body.is_empty() => {
                body.iter().map(|(name, items)| (name.to_string(), items)).collect()
            }
            Value::Str(name) => vec![(name.to_owned(), Value::List(arena.new_list()))],
            _ => return file.errors.push(file.blame(id, "it must hold a reaction, such as 'local.test.ping'")),
        };
        declarations.sort_by(|(one, _), (other, _)| one.cmp(other));
        let first = self.reactions.len();
        for (name, items) in declarations.into_iter().filter(|(name, _)| !name.starts_with("__")) {
            let read = declared(arena, arena.text(&name), items).and_then(|(kind, written)| {
                if self.reactions[first..].iter().any(|other| other.kind == kind) {
                    return Err(format!(
                        "'{}' needs an ID of its own: one ID has one reaction of each type",
                        shorten(&name)
                    ));
                }
                let function = written.function;
                let order = written.keys.remove("order").into();
                let label = format!("{kind}{}{function}", written.keys.field("name").unwrap_or(id.into()));
                let action = written.action(kind, &master.config)?;
                let unused = written.unused().collect::<Vec<_>>().join(". ");
                if !unused.is_empty() {
                    file.warnings.push(file.blame(id, unused));
                }
                Ok(Reaction { file: index, id, kind, function, action, order, label })
            });
            match read {
                Ok(reaction) => self.reactions.push(reaction),
                Err(cause) => file.errors.push(file.blame(id, cause)),
            }
        }
    }

    /// As in Salt, the place in the file does not count, and those without an `order` follow those with one.
    fn sort(&mut self) {
        let numbers = self.reactions.iter().filter_map(|reaction| reaction.order.as_int()).map(|order| order as f64);
        let usual = numbers.fold(1.0, |usual, order| if order >= usual { order + 100.0 } else { usual });
        let rank = |reaction: &Reaction<'_>| match (reaction.order.as_float(), reaction.order.as_str()) {
            (Some(order), _) if order < 0.0 => usual + LAST + order,
            (Some(order), _) => order,
            (_, Some("first")) => 0.0,
            (_, Some("last")) => usual + LAST,
            _ => usual,
        };
        self.reactions
            .sort_by(|one, other| rank(one).total_cmp(&rank(other)).then_with(|| one.label.cmp(&other.label)));
    }
}

impl File<'_> {
    fn new(name: String) -> Self {
        File { name, errors: Vec::new(), warnings: Vec::new(), rendered: None }
    }

    /// A fault of the reaction with that ID.
    pub fn blame(&self, id: &str, cause: impl AsRef<str>) -> Report {
        let cause = about(id, cause.as_ref());
        match &self.rendered {
            Some(rendered) => rendered.blame(STAGE, id, cause),
            None => *fault_of(&self.name, cause),
        }
    }
}

pub fn about(id: &str, cause: &str) -> String {
    format!("the reaction '{}': {cause}", shorten(id))
}

/// The type and the rest of `local.test.ping: [...]`, which may also be written `local: [test.ping, ...]`.
fn declared<'a>(arena: &'a Arena, name: &'a str, items: Value<'a>) -> Result<(&'a str, Written<'a>), String> {
    let (kind, mut function) = name.split_once('.').map_or((name, None), |(kind, function)| (kind, Some(function)));
    let not_a_list = || format!("'{}' must be followed by a list of arguments, or by [] for none", shorten(name));
    let keys = arena.empty_dict();
    for item in items.as_items().ok_or_else(not_a_list)? {
        match item {
            Value::Dict(item) => keys.update(item),
            Value::Str(word) if function.is_none() => function = Some(word),
            _ => return Err(format!("each argument of '{}' must be 'name: value'; is a ':' missing?", shorten(name))),
        }
    }
    let function = function.filter(|function| !function.is_empty());
    Ok((
        kind,
        Written { arena, function: function.ok_or_else(|| format!("'{}' names no function", shorten(name)))?, keys },
    ))
}

/// The files that an entry of the map stands for. Only a path may be a glob, as in Salt.
pub fn files_named(evaluator: &Evaluator, arena: &Arena, reference: &str) -> Result<Vec<String>, Box<Report>> {
    if reference.starts_with("salt://") || !glob::has_magic(reference) {
        return Ok(vec![reference.to_owned()]);
    }
    let paths = evaluator.own_paths_matching(arena, reference).map_err(|cause| fault_of(reference, cause))?;
    if paths.is_empty() { Err(fault_of(reference, "no file matches".into())) } else { Ok(paths) }
}

/// With the saltenv.
pub fn source_of(name: &str) -> (Source<'_>, &str) {
    let Some(url) = name.strip_prefix("salt://") else { return (Source::Path(name), "base") };
    let (path, saltenv) = url.split_once("?saltenv=").unwrap_or((url, "base"));
    (Source::Served(path.trim_start_matches('/')), saltenv)
}

pub fn missing(name: &str) -> Box<Report> {
    let advice = match source_of(name) {
        (Source::Served(path), _) if glob::has_magic(path) => "; only a path on the master's disk may be a glob",
        (Source::Path(path), _) if !path.starts_with('/') => "; name it by its absolute path, or with salt://",
        _ => "",
    };
    fault_of(name, format!("there is no such file{advice}"))
}

pub fn fault_of(name: &str, cause: String) -> Box<Report> {
    let place = Place { path: Some(name.to_owned()), ..Place::default() };
    Box::new(Report { kind: "render".into(), stage: STAGE.into(), place, cause, ..Report::default() })
}
