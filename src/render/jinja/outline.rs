//! What a template shows without running: the files that it asks for, and sketches of the text that it may give.

use super::compile::ast::{Action, Expr, Kind, Literal, Source, Statement, Step, Template};
use super::output::{Buffer, Maker, Origin};
use super::python::Operator;
use super::{Output, Place};
use crate::model::{Arena, budget};

/// A sketch has this word and a number where the template prints a value.
const HOLE: &str = "zqvalue";

/// A parsed template.
pub struct Outline<'a> {
    pub(super) arena: &'a Arena,
    pub(super) template: &'a Template,
    pub(super) origin: &'a Origin<'a>,
}

/// One `include`, `import` or `extends`.
pub struct Import<'a> {
    /// With `*` for each part that is computed.
    pub name: String,
    pub place: Place<'a>,
    /// It runs whenever the template does.
    pub is_certain: bool,
    pub may_be_missing: bool,
    pub is_yaml: bool,
}

/// The body of an `if`, `else` or `for`, with those around it.
#[derive(Clone, Default)]
pub struct Branch<'a>(Vec<&'a [Statement]>);

/// Which way a sketch goes at the branches that it is not about.
#[derive(Clone, Copy, PartialEq)]
pub enum Others {
    /// Each condition is false, and each loop is empty.
    Skipped,
    /// Each first condition is true, and each loop has one turn.
    Taken,
}

/// One text that a template may give.
pub struct Sketch<'a> {
    pub output: Output<'a>,
    /// The lines of the file where text of any shape may come, such as a macro's.
    pub gaps: Vec<u32>,
    /// The lines where a value is printed.
    pub holes: Vec<u32>,
}

enum Piece<'a> {
    Text(&'a str),
    Value { may_be_long: bool },
    Gap,
}

impl<'a> Outline<'a> {
    /// `folder` is what `tpldir` and `slspath` are, if that is known.
    pub fn imports(&self, folder: Option<&str>) -> Vec<Import<'a>> {
        let mut imports = Vec::new();
        self.gather_imports(&self.template.root.scope.body, true, folder, &mut imports);
        for block in &self.template.blocks {
            self.gather_imports(&block.function.scope.body, false, folder, &mut imports);
        }
        imports
    }

    /// The text of each `load_yaml` block that has only text, with whether it is loaded whenever the template runs.
    pub fn literal_yaml(&self) -> Vec<(Output<'a>, bool)> {
        let mut found = Vec::new();
        self.gather_literal_yaml(&self.template.root.scope.body, true, &mut found);
        found
    }

    fn gather_literal_yaml(&self, body: &'a [Statement], is_certain: bool, found: &mut Vec<(Output<'a>, bool)>) {
        let _level = budget::descend();
        for action in body.iter().map(|statement| &statement.action) {
            if let Action::SetBlock(_, scope, steps) = action
                && steps.first().is_some_and(|step| &*step.name == "load_yaml")
                && scope.body.iter().all(|inner| matches!(inner.action, Action::Text(_)))
            {
                let mut buffer = Buffer::default();
                for Statement { line, action } in scope.body.iter() {
                    if let Action::Text(text) = action {
                        buffer.write(self.origin, *line, Maker::Author, |out| out.push_str(text));
                    }
                }
                found.push((buffer.take_from(0, self.arena, self.origin), is_certain));
            }
            for inner in bodies(action) {
                let is_always = always_run(action).is_some_and(|always| std::ptr::eq(always, inner));
                self.gather_literal_yaml(inner, is_certain && is_always, found);
            }
        }
    }

    /// Outer ones first.
    pub fn branches(&self) -> Vec<Branch<'a>> {
        let mut found = Vec::new();
        gather_branches(&self.template.root.scope.body, &Branch::default(), &mut found);
        found
    }

    /// `filled` is a line of the file, and what is printed on it in place of the usual word.
    pub fn sketch(&self, branch: &Branch<'a>, others: Others, filled: Option<(u32, &str)>) -> Sketch<'a> {
        let mut pieces = Vec::new();
        gather_pieces(&self.template.root.scope.body, branch, others, &mut pieces);
        let mut buffer = Buffer::default();
        let (mut gaps, mut holes) = (Vec::new(), Vec::new());
        let mut is_line_blank = true;
        let mut line_reached = 1;
        for (index, (line, piece)) in pieces.iter().enumerate() {
            let in_file = self.origin.place(*line).line;
            let ends_line = || match pieces.get(index + 1) {
                Some((_, Piece::Text(next))) => next.trim_start_matches([' ', '\t']).starts_with(['\n', '#']),
                _ => true,
            };
            match piece {
                Piece::Text(text) => {
                    buffer.write(self.origin, *line, Maker::Author, |out| out.push_str(text));
                    let last = text.rsplit_once('\n').map(|(_, last)| last);
                    is_line_blank = (is_line_blank || last.is_some()) && last.unwrap_or(text).trim().is_empty();
                    line_reached = line + text.matches('\n').count() as u32;
                }
                // Alone on its line, or behind a line break that `{{-` has removed.
                Piece::Value { .. } if (is_line_blank || *line > line_reached) && ends_line() => gaps.push(in_file),
                Piece::Value { may_be_long } => {
                    let word = filled.filter(|(at, _)| *at == in_file).map(|(_, word)| word.to_owned());
                    let word = word.unwrap_or_else(|| format!("{HOLE}{index}z"));
                    buffer.write(self.origin, *line, Maker::Expression(None), |out| out.push_str(&word));
                    is_line_blank = false;
                    holes.push(in_file);
                    gaps.extend(may_be_long.then_some(in_file));
                }
                Piece::Gap => gaps.push(in_file),
            }
        }
        Sketch { output: buffer.take_from(0, self.arena, self.origin), gaps, holes }
    }

    fn gather_imports(
        &self,
        body: &'a [Statement],
        is_certain: bool,
        folder: Option<&str>,
        found: &mut Vec<Import<'a>>,
    ) {
        let _level = budget::descend();
        for (index, Statement { line, action }) in body.iter().enumerate() {
            let (name, may_be_missing) = match action {
                Action::Include { source, ignore_missing } => (&source.name, *ignore_missing),
                Action::Import(Source { name, .. }, _) | Action::FromImport(Source { name, .. }, _) => (name, false),
                Action::Extends(name) => (name, false),
                _ => {
                    let always = always_run(action);
                    for inner in bodies(action) {
                        let is_always = always.is_some_and(|always| std::ptr::eq(always, inner));
                        self.gather_imports(inner, is_certain && is_always, folder, found);
                    }
                    continue;
                }
            };
            // The parser makes an import and then this of `import_yaml`.
            let is_yaml = matches!(
                body.get(index + 1).map(|next| &next.action),
                Some(Action::Set(_, Expr { kind: Kind::Apply(_, step), .. })) if &*step.name == "load_yaml"
            );
            let (names, is_choice) = match &name.kind {
                Kind::List(names) | Kind::Tuple(names) => (&names[..], true),
                _ => (std::slice::from_ref(name), false),
            };
            found.extend(names.iter().map(|name| Import {
                name: as_glob(name, folder),
                place: self.origin.place(*line),
                is_certain,
                may_be_missing: may_be_missing || is_choice,
                is_yaml: is_yaml && matches!(action, Action::Import(..)),
            }));
        }
    }
}

impl Branch<'_> {
    fn has(&self, body: &[Statement]) -> bool {
        self.0.iter().any(|own| std::ptr::eq(*own, body))
    }
}

/// A text of a sketch, with `*` for each printed value. `None` if it has none.
pub fn holes_as_glob(text: &str) -> Option<String> {
    let (first, rest) = text.split_once(HOLE)?;
    let after = |part: &str| format!("*{}", part.split_once('z').map_or("", |(_, after)| after));
    Some([first.to_owned()].into_iter().chain(rest.split(HOLE).map(after)).collect())
}

fn gather_branches<'a>(body: &'a [Statement], around: &Branch<'a>, found: &mut Vec<Branch<'a>>) {
    let _level = budget::descend();
    for action in body.iter().map(|statement| &statement.action) {
        match (printed_bodies(action), always_run(action)) {
            (_, Some(inner)) => gather_branches(inner, around, found),
            (bodies, None) => {
                for inner in bodies.into_iter().filter(|inner| !inner.is_empty()) {
                    let branch = Branch([&around.0[..], &[inner]].concat());
                    found.push(branch.clone());
                    gather_branches(inner, &branch, found);
                }
            }
        }
    }
}

fn gather_pieces<'a>(body: &'a [Statement], branch: &Branch<'a>, others: Others, pieces: &mut Vec<(u32, Piece<'a>)>) {
    let _level = budget::descend();
    budget::spend(body.len());
    for Statement { line, action } in body {
        match action {
            Action::Text(text) => pieces.push((*line, Piece::Text(text))),
            Action::Print(value) => pieces.push((*line, Piece::Value { may_be_long: may_be_long(value) })),
            Action::Include { .. }
            | Action::CallBlock(..)
            | Action::FilterBlock(..)
            | Action::Block { .. }
            | Action::Extends(_) => pieces.push((*line, Piece::Gap)),
            Action::Break | Action::Continue => {}
            _ => {
                let bodies = printed_bodies(action);
                let usual = if others == Others::Taken { bodies.first() } else { bodies.last() };
                let chosen = bodies.iter().find(|inner| !inner.is_empty() && branch.has(inner)).or(usual);
                if let Some(inner) = chosen.map(|chosen| always_run(action).unwrap_or(chosen)) {
                    gather_pieces(inner, branch, others, pieces);
                }
            }
        }
    }
}

/// The bodies of which one is printed. The last is the one for a false condition.
fn printed_bodies(action: &Action) -> Vec<&[Statement]> {
    match action {
        Action::If(branches, otherwise) => branches.iter().map(|(_, body)| &body[..]).chain([&otherwise[..]]).collect(),
        Action::For(each) => vec![&each.body.body, &each.otherwise.body],
        Action::With(_, scope) | Action::Autoescape(_, scope) => vec![&scope.body],
        _ => Vec::new(),
    }
}

fn bodies(action: &Action) -> Vec<&[Statement]> {
    match action {
        Action::SetBlock(_, scope, _) | Action::FilterBlock(scope, _) => vec![&scope.body],
        Action::Macro(_, inner) | Action::CallBlock(_, _, inner) => vec![&inner.function.scope.body],
        _ => printed_bodies(action),
    }
}

fn always_run(action: &Action) -> Option<&[Statement]> {
    match action {
        Action::With(_, scope) | Action::Autoescape(_, scope) => Some(&scope.body),
        Action::For(each) if each.condition.is_none() => match &each.items.kind {
            Kind::List(items) | Kind::Tuple(items) if !items.is_empty() => Some(&each.body.body),
            _ => None,
        },
        _ => None,
    }
}

/// A macro's result, or what is indented.
fn may_be_long(value: &Expr) -> bool {
    let is_lookup =
        |owner: &Expr| matches!(&owner.kind, Kind::Variable(it) if ["salt", "grains", "pillar"].contains(&&*it.name));
    match &value.kind {
        Kind::Apply(input, step) => matches!(&**step, Step { name, .. } if &**name == "indent") || may_be_long(input),
        Kind::Call(callee, _) => match &callee.kind {
            Kind::Variable(_) => true,
            Kind::Attribute(owner, _) => matches!(owner.kind, Kind::Variable(_)) && !is_lookup(owner),
            _ => false,
        },
        _ => false,
    }
}

fn as_glob(name: &Expr, folder: Option<&str>) -> String {
    match (&name.kind, folder) {
        (Kind::Literal(Literal::Str(text)), _) => text.to_string(),
        (Kind::Variable(variable), Some(folder)) if ["tpldir", "slspath"].contains(&&*variable.name) => folder.into(),
        (Kind::Concat(parts), _) => parts.iter().map(|part| as_glob(part, folder)).collect(),
        (Kind::Arithmetic(Operator::Add, parts), _) => parts.iter().map(|part| as_glob(part, folder)).collect(),
        _ => "*".into(),
    }
}
