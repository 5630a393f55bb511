//! Gives each variable its slot, by Jinja's rules.
//!
//! A scope owns every name that it assigns, from its first line on. So each scope is read twice: once to
//! learn its names (`survey`), once to point its variables at them and to enter the scopes inside (`bind`).

use std::collections::{BTreeMap, BTreeSet};

use super::ast::*;
use super::{Parsed, SyntaxError};
use crate::model::budget;
use crate::render::jinja::filters;

pub fn resolve(template: &mut Template, salt_extensions: bool) -> Parsed<()> {
    let mut resolver = Resolver { salt_extensions, ..Resolver::default() };
    resolver.function(&mut template.root, &mut [], true)?;
    for block in &mut template.blocks {
        resolver.function(&mut block.function, &mut [], false)?;
    }
    template.names = resolver.assigned.into_iter().collect();
    Ok(())
}

#[derive(Default)]
struct Resolver {
    salt_extensions: bool,
    scopes: Vec<Names>,
    /// The slots used so far in each enclosing frame.
    frames: Vec<u32>,
    position: Position,
    assigned: BTreeSet<Name>,
}

#[derive(Clone, Copy, Default)]
struct Position {
    at_top: bool,
    in_loop: bool,
    /// Directly inside an `if`, where Jinja lets an unknown filter pass until it is used.
    in_branch: bool,
}

#[derive(Default)]
struct Names {
    frame: usize,
    symbols: BTreeMap<Name, Symbol>,
}

#[derive(Clone, Copy)]
struct Symbol {
    /// `None` for a name that is only read.
    slot: Option<u32>,
    start: Start,
}

#[derive(Clone, Copy, PartialEq)]
enum Start {
    Parameter,
    /// The value that the name has outside.
    Inherited,
    /// Nothing: the scope assigns it before any use, and no outer scope knows it.
    Unset,
}

impl Resolver {
    fn function(
        &mut self,
        function: &mut Function,
        parameters: &mut [(Variable, Option<Expr>)],
        at_top: bool,
    ) -> Parsed<()> {
        self.frames.push(0);
        let outer = self.open(Position { at_top, ..Position::default() });
        for name in parameters.iter_mut().map(|(name, _)| name).chain(&mut function.implicit) {
            self.declare(name);
        }
        for default in parameters.iter_mut().flat_map(|(_, default)| default) {
            self.survey_reads(default);
        }
        self.fill(&mut function.scope)?;
        parameters.iter_mut().flat_map(|(_, default)| default).try_for_each(|default| self.bind_expr(default))?;
        self.close(outer);
        function.frame_size = self.frames.pop().unwrap_or(0) as usize;
        Ok(())
    }

    fn open(&mut self, position: Position) -> Position {
        self.scopes.push(Names { frame: self.frames.len(), symbols: BTreeMap::new() });
        std::mem::replace(&mut self.position, position)
    }

    fn open_plain(&mut self) -> Position {
        self.open(Position { in_loop: self.position.in_loop, ..Position::default() })
    }

    fn close(&mut self, outer: Position) {
        self.scopes.pop();
        self.position = outer;
    }

    /// Resolves the statements of the scope that was opened last.
    fn fill(&mut self, scope: &mut Scope) -> Parsed<()> {
        self.survey(&mut scope.body, false);
        let (own, outer) = self.scopes.split_last().expect("a scope is open");
        for (name, symbol) in own.symbols.iter().filter(|(_, symbol)| symbol.start != Start::Parameter) {
            let location = self.locate(outer, name).unwrap_or(Location::Context);
            let inherited = (symbol.start == Start::Inherited).then(|| Variable { name: name.clone(), location });
            scope.entry.extend(symbol.slot.map(|slot| (slot, inherited)));
        }
        self.bind(&mut scope.body)
    }

    fn inner(&mut self, scope: &mut Scope, steps: &mut [Step]) -> Parsed<()> {
        let outer = self.open_plain();
        self.fill(scope)?;
        for step in steps {
            self.bind_step(step)?;
            self.bind_arguments(&mut step.arguments)?;
        }
        self.close(outer);
        Ok(())
    }

    fn locate(&self, scopes: &[Names], name: &str) -> Option<Location> {
        budget::spend(scopes.len());
        let (names, symbol) = scopes.iter().rev().find_map(|names| Some((names, names.symbols.get(name)?)))?;
        let frames_out = (self.frames.len() - names.frame) as u32;
        Some(symbol.slot.map_or(Location::Context, |index| Location::Slot { frames_out, index }))
    }

    fn own(&mut self) -> &mut BTreeMap<Name, Symbol> {
        &mut self.scopes.last_mut().expect("a scope is open").symbols
    }

    fn read(&mut self, name: &Name) {
        if self.locate(&self.scopes, name).is_none() {
            self.own().insert(name.clone(), Symbol { slot: None, start: Start::Inherited });
        }
    }

    fn write(&mut self, name: &Name, start: Start) {
        if self.own().get(name).is_some_and(|symbol| symbol.slot.is_some()) {
            return;
        }
        let is_known = start == Start::Unset && self.locate(&self.scopes, name).is_some();
        let used = self.frames.last_mut().expect("a frame is open");
        let symbol = Symbol { slot: Some(*used), start: if is_known { Start::Inherited } else { start } };
        *used += 1;
        self.own().insert(name.clone(), symbol);
        self.assigned.insert(name.clone());
    }

    fn declare(&mut self, variable: &mut Variable) {
        self.write(&variable.name, Start::Parameter);
        self.bind_variable(variable);
    }

    fn declare_target(&mut self, target: &mut Target) {
        self.survey_target(target, Start::Parameter);
        self.bind_target(target);
    }

    fn survey(&mut self, body: &mut [Statement], conditional: bool) {
        let start = if conditional { Start::Inherited } else { Start::Unset };
        for statement in body {
            match &mut statement.action {
                Action::Text(_) | Action::Break | Action::Continue | Action::Block { .. } | Action::Autoescape(..) => {}
                Action::Print(value) | Action::Do(value) | Action::Extends(value) => self.survey_reads(value),
                Action::If(branches, otherwise) => {
                    for (condition, body) in branches {
                        self.survey_reads(condition);
                        self.survey(body, true);
                    }
                    self.survey(otherwise, true);
                }
                Action::For(node) => self.survey_reads(&mut node.items),
                Action::Set(target, value) => {
                    self.survey_reads(value);
                    self.survey_target(target, start);
                }
                Action::SetBlock(target, ..) => self.survey_target(target, start),
                Action::FilterBlock(_, steps) => {
                    steps
                        .iter_mut()
                        .flat_map(|step| &mut step.arguments)
                        .for_each(|(_, value)| self.survey_reads(value));
                }
                Action::With(assignments, _) => assignments.iter_mut().for_each(|(_, value)| self.survey_reads(value)),
                Action::Macro(variable, _) => self.write(&variable.name, start),
                Action::CallBlock(callee, arguments, _) => {
                    self.survey_reads(callee);
                    for (_, value) in arguments.iter_mut() {
                        self.survey_reads(value);
                    }
                }
                Action::Include { source, .. } => self.survey_reads(&mut source.name),
                Action::Import(source, variable) => {
                    self.survey_reads(&mut source.name);
                    self.write(&variable.name, start);
                }
                Action::FromImport(source, names) => {
                    self.survey_reads(&mut source.name);
                    for (_, variable) in names.iter() {
                        self.write(&variable.name, start);
                    }
                }
            }
        }
    }

    fn survey_reads(&mut self, expr: &mut Expr) {
        match &mut expr.kind {
            Kind::Variable(variable) => self.read(&variable.name),
            other => other.children().into_iter().for_each(|child| self.survey_reads(child)),
        }
    }

    fn survey_target(&mut self, target: &Target, start: Start) {
        match target {
            Target::Variable { variable, .. } => self.write(&variable.name, start),
            Target::Attribute(owner, _) => self.read(&owner.name),
            Target::Tuple(targets) => targets.iter().for_each(|target| self.survey_target(target, start)),
        }
    }

    fn bind(&mut self, body: &mut [Statement]) -> Parsed<()> {
        body.iter_mut().try_for_each(|statement| self.bind_statement(statement))
    }

    fn bind_statement(&mut self, statement: &mut Statement) -> Parsed<()> {
        let misplaced = |cause: &str| Err(SyntaxError { cause: cause.into(), line: statement.line });
        match &mut statement.action {
            Action::Break | Action::Continue if !self.position.in_loop => {
                return misplaced("'break' and 'continue' work only inside a loop");
            }
            Action::Extends(_) if !self.position.at_top => return misplaced("'extends' works only at the top level"),
            Action::Text(_) | Action::Break | Action::Continue => {}
            Action::Print(value) | Action::Do(value) | Action::Extends(value) => self.bind_expr(value)?,
            Action::If(branches, otherwise) => {
                let was_in_branch = std::mem::replace(&mut self.position.in_branch, true);
                for (condition, body) in branches {
                    self.bind_expr(condition)?;
                    self.bind(body)?;
                }
                self.bind(otherwise)?;
                self.position.in_branch = was_in_branch;
            }
            Action::For(node) => self.bind_loop(node)?,
            Action::Set(target, value) => {
                self.bind_expr(value)?;
                self.bind_target(target);
            }
            Action::SetBlock(target, scope, steps) => {
                self.inner(scope, steps)?;
                self.bind_target(target);
            }
            Action::FilterBlock(scope, steps) => self.inner(scope, steps)?,
            Action::With(assignments, scope) => {
                assignments.iter_mut().try_for_each(|(_, value)| self.bind_expr(value))?;
                let outer = self.open_plain();
                for (target, _) in assignments.iter_mut() {
                    self.declare_target(target);
                }
                self.fill(scope)?;
                self.close(outer);
            }
            Action::Autoescape(enabled, scope) => {
                self.bind_expr(enabled)?;
                self.inner(scope, &mut [])?;
            }
            Action::Macro(variable, definition) => {
                self.bind_variable(variable);
                definition.exported = self.position.at_top;
                self.function(&mut definition.function, &mut definition.parameters, false)?;
            }
            Action::CallBlock(callee, arguments, body) => {
                self.bind_expr(callee)?;
                self.bind_arguments(arguments)?;
                self.function(&mut body.function, &mut body.parameters, false)?;
            }
            Action::Include { source, .. } => self.bind_source(source)?,
            Action::Import(source, variable) => {
                self.bind_source(source)?;
                self.bind_variable(variable);
            }
            Action::FromImport(source, names) => {
                self.bind_source(source)?;
                for (_, variable) in names.iter_mut() {
                    self.bind_variable(variable);
                }
            }
            Action::Block { at_top, locals, .. } => {
                *at_top = self.position.at_top;
                if let Some(locals) = locals.as_mut() {
                    *locals = self.locals();
                }
            }
        }
        Ok(())
    }

    fn bind_loop(&mut self, node: &mut For) -> Parsed<()> {
        self.bind_expr(&mut node.items)?;
        let recursive = node.frame_size.is_some();
        self.frames.extend(recursive.then_some(0));
        if let Some((target, condition)) = &mut node.condition {
            let outer = self.open_plain();
            self.declare_target(target);
            self.bind_expr(condition)?;
            self.close(outer);
        }
        let outer = self.open(Position { in_loop: true, ..Position::default() });
        if let Some(state) = node.state.as_mut() {
            self.declare(state);
        }
        self.declare_target(&mut node.target);
        self.fill(&mut node.body)?;
        self.close(Position { in_loop: outer.in_loop && !recursive, ..outer });
        self.inner(&mut node.otherwise, &mut [])?;
        self.position = outer;
        node.frame_size = self.frames.pop_if(|_| recursive).map(|size| size as usize);
        Ok(())
    }

    fn bind_source(&mut self, source: &mut Source) -> Parsed<()> {
        source.at_top = self.position.at_top;
        if let Some(locals) = source.locals.as_mut() {
            *locals = self.locals();
        }
        self.bind_expr(&mut source.name)
    }

    /// Every variable that the enclosing scopes assign.
    fn locals(&self) -> Vec<Variable> {
        let symbols = self.scopes.iter().flat_map(|names| &names.symbols);
        let names: BTreeSet<_> = symbols.filter(|(_, symbol)| symbol.slot.is_some()).map(|(name, _)| name).collect();
        budget::take(names.len() * 2 * size_of::<Variable>());
        let located = |name: &Name| Some(Variable { name: name.clone(), location: self.locate(&self.scopes, name)? });
        names.into_iter().filter_map(located).collect()
    }

    fn bind_variable(&self, variable: &mut Variable) {
        variable.location = self.locate(&self.scopes, &variable.name).unwrap_or(Location::Context);
    }

    fn bind_target(&self, target: &mut Target) {
        match target {
            Target::Variable { variable, exported } => {
                self.bind_variable(variable);
                *exported = self.position.at_top;
            }
            Target::Attribute(owner, _) => self.bind_variable(owner),
            Target::Tuple(targets) => targets.iter_mut().for_each(|target| self.bind_target(target)),
        }
    }

    fn bind_expr(&mut self, expr: &mut Expr) -> Parsed<()> {
        let outer = self.position;
        match &mut expr.kind {
            Kind::Variable(variable) => self.bind_variable(variable),
            Kind::Apply(_, step) => self.bind_step(step)?,
            Kind::Conditional { .. } => self.position.in_branch = true,
            _ => {}
        }
        expr.kind.children().into_iter().try_for_each(|child| self.bind_expr(child))?;
        self.position = outer;
        Ok(())
    }

    fn bind_arguments(&mut self, arguments: &mut Arguments) -> Parsed<()> {
        arguments.iter_mut().try_for_each(|(_, value)| self.bind_expr(value))
    }

    fn bind_step(&self, step: &mut Step) -> Parsed<()> {
        match filters::find(&step.name, step.is_test, self.salt_extensions) {
            Ok(function) => step.function = Some(function),
            Err(_) if self.position.in_branch => {}
            Err(cause) => return Err(SyntaxError { cause, line: step.line }),
        }
        Ok(())
    }
}
