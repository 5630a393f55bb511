//! The grammar of tags: Jinja's, and those that Salt adds.

use super::ast::*;
use super::lexer::Token;
use super::tokens::Parser;
use super::{Parsed, SyntaxError};
use crate::model::budget;
use crate::model::text::{shorten, suggestion};

const JINJA_TAGS: &str = "for if block extends print macro include from import set with autoescape call filter raw";
const SALT_TAGS: &str = "do break continue import_yaml import_json import_text load_yaml load_json load_text profile";
const CONSTANTS: [&str; 6] = ["true", "True", "false", "False", "none", "None"];

/// The tag whose body is being read: its name, its line, and the tags that may end the body.
#[derive(Clone, Copy)]
struct Open<'o>(&'o str, u32, &'o [&'o str]);

impl<'s> Parser<'s> {
    pub fn template(mut self) -> Parsed<Template> {
        let (body, _) = self.statements(None)?;
        let root = function(body, self.implicit(0, &["self"]));
        Ok(Template { root, blocks: self.blocks, names: Vec::new() })
    }

    /// The statements, and the name of the tag that ended them.
    fn statements(&mut self, open: Option<Open<'_>>) -> Parsed<(Vec<Statement>, &'s str)> {
        let _level = budget::descend();
        let mut body = Vec::new();
        loop {
            let line = self.line();
            match (self.take(), open) {
                (Token::Text(text), _) => body.push(Statement { line, action: Action::Text(text) }),
                (Token::Symbol("{{"), _) => {
                    body.push(Statement { line, action: Action::Print(self.tuple(Self::expression)?) });
                    self.expect("}}")?;
                }
                (Token::End, None) => return Ok((body, "")),
                (Token::End, Some(Open(tag, line, ends))) => {
                    return Err(SyntaxError { cause: format!("this '{tag}' has no '{}'", ends[0]), line });
                }
                _ => {
                    let tag = self.name()?;
                    if open.is_some_and(|open| open.2.contains(&tag)) {
                        return Ok((body, tag));
                    }
                    self.check_tag(tag, open)?;
                    self.tag(tag, line, &mut body)?;
                    self.expect("%}")?;
                }
            }
        }
    }

    fn check_tag(&self, tag: &str, open: Option<Open<'_>>) -> Parsed<()> {
        let is_loaded = |tag: &&str| self.salt_extensions || !["break", "continue"].contains(tag);
        let known = JINJA_TAGS.split(' ').chain(SALT_TAGS.split(' ').filter(is_loaded));
        if known.clone().any(|other| other == tag) {
            return Ok(());
        }
        let near = suggestion(tag, known.chain(open.iter().flat_map(|open| open.2.iter().copied())));
        let inside = open.map(|Open(name, line, ends)| format!(" (the '{name}' of line {line} needs '{}')", ends[0]));
        self.fail(format!("unknown tag '{}'{}{near}", shorten(tag), inside.unwrap_or_default()))
    }

    /// The rest of the opening tag, then the body.
    fn body_until(&mut self, open: Open<'_>) -> Parsed<(Vec<Statement>, &'s str)> {
        self.skip(":");
        self.expect("%}")?;
        self.statements(Some(open))
    }

    fn scope(&mut self, tag: &str, line: u32, end: &str) -> Parsed<Scope> {
        Ok(Scope { entry: Vec::new(), body: self.body_until(Open(tag, line, &[end]))?.0 })
    }

    fn tag(&mut self, tag: &'s str, line: u32, body: &mut Vec<Statement>) -> Parsed<()> {
        let mut add = |action| body.push(Statement { line, action });
        match tag {
            "if" => add(self.conditional(line)?),
            "for" => add(self.for_loop(line)?),
            "set" => add(self.set(line)?),
            "do" => add(Action::Do(self.tuple(Self::expression)?)),
            "break" => add(Action::Break),
            "continue" => add(Action::Continue),
            "with" => add(self.with(line)?),
            "block" => add(self.block(line)?),
            "extends" => add(Action::Extends(self.expression()?)),
            "autoescape" => add(Action::Autoescape(self.expression()?, self.scope(tag, line, "endautoescape")?)),
            "print" => self.up_to_tag_end(Self::expression)?.into_iter().for_each(|value| add(Action::Print(value))),
            "filter" => {
                let first = self.step(false)?;
                let steps = self.more_filters(vec![first])?;
                add(Action::FilterBlock(self.scope(tag, line, "endfilter")?, steps));
            }
            "macro" => {
                let name = self.assignable_name()?;
                let parameters = self.parameters()?;
                add(Action::Macro(Variable::new(name), self.macro_body(name, parameters, tag, line)?));
            }
            "call" => {
                let parameters = if self.at("(") { self.parameters()? } else { Vec::new() };
                let Kind::Call(callee, arguments) = self.expression()?.kind else {
                    return self.fail("'call' must be followed by a call of a macro");
                };
                add(Action::CallBlock(callee, arguments, self.macro_body("caller", parameters, tag, line)?));
            }
            "include" => {
                let name = self.expression()?;
                let ignore_missing = self.word(1) == "missing" && self.skip("ignore") && self.skip("missing");
                add(Action::Include { source: source(name, self.context_clause().unwrap_or(true)), ignore_missing });
            }
            "from" => add(self.import_names()?),
            "import" | "import_yaml" | "import_json" | "import_text" => {
                let name = self.expression()?;
                self.expect("as")?;
                let variable = Variable::new(self.assignable_name()?);
                add(Action::Import(source(name, self.context_clause().unwrap_or(false)), variable.clone()));
                if let Some(format) = tag.strip_prefix("import_") {
                    let module = self.node(line, Kind::Variable(variable.clone()))?;
                    let load = Kind::Apply(module.into(), bare_filter(&format!("load_{format}"), line).into());
                    add(Action::Set(Target::Variable { variable, exported: false }, self.node(line, load)?));
                }
            }
            "load_yaml" | "load_json" | "load_text" => {
                self.expect("as")?;
                let target = self.targets(false)?;
                add(Action::SetBlock(target, self.scope(tag, line, "endload")?, vec![bare_filter(tag, line)]));
            }
            "profile" => {
                self.expect("as")?;
                add(Action::Do(self.expression()?));
                body.extend(self.scope(tag, line, "endprofile")?.body);
            }
            _ => return self.fail(format!("the tag '{tag}' is malformed")),
        }
        Ok(())
    }

    fn conditional(&mut self, line: u32) -> Parsed<Action> {
        let mut branches = Vec::new();
        loop {
            let condition = self.tuple(Self::unconditional)?;
            let (body, end) = self.body_until(Open("if", line, &["endif", "elif", "else"]))?;
            branches.push((condition, body));
            match end {
                "endif" => return Ok(Action::If(branches, Vec::new())),
                "else" => return Ok(Action::If(branches, self.scope("if", line, "endif")?.body)),
                _ => {}
            }
        }
    }

    fn for_loop(&mut self, line: u32) -> Parsed<Action> {
        let start = self.mentions.len();
        let target = self.targets(false)?;
        self.expect("in")?;
        let items = self.tuple(Self::unconditional)?;
        let condition = if self.skip("if") { Some((target.clone(), self.expression()?)) } else { None };
        let recursive = self.skip("recursive");
        let body_start = self.mentions.len();
        let (body, end) = self.body_until(Open("for", line, &["endfor", "else"]))?;
        let state = self.implicit(body_start, &["loop"]).pop().or(recursive.then(|| Variable::new("loop")));
        let otherwise = if end == "else" { self.scope("for", line, "endfor")? } else { Scope::default() };
        if self.mentions[start..].contains(&("loop", false)) {
            return Err(SyntaxError { cause: "'loop' cannot be assigned within a loop".into(), line });
        }
        let body = Scope { entry: Vec::new(), body };
        let frame_size = recursive.then_some(0);
        Ok(Action::For(For { target, items, condition, body, otherwise, state, frame_size }.into()))
    }

    fn set(&mut self, line: u32) -> Parsed<Action> {
        let target = self.targets(true)?;
        if self.skip("=") {
            return Ok(Action::Set(target, self.tuple(Self::expression)?));
        }
        if self.at("[") {
            return self.fail("'set' cannot assign to an item; use {% do mapping.update({key: value}) %}");
        }
        let steps = self.more_filters(Vec::new())?;
        Ok(Action::SetBlock(target, self.scope("set", line, "endset")?, steps))
    }

    fn with(&mut self, line: u32) -> Parsed<Action> {
        let assignments = self.up_to_tag_end(|parser| {
            let target = parser.targets(false)?;
            parser.expect("=")?;
            Ok((target, parser.expression()?))
        })?;
        Ok(Action::With(assignments, self.scope("with", line, "endwith")?))
    }

    fn block(&mut self, line: u32) -> Parsed<Action> {
        let name = self.name()?;
        let scoped = self.skip("scoped");
        let required = self.skip("required");
        let start = self.mentions.len();
        let body = self.scope("block", line, "endblock")?.body;
        self.skip(name);
        let is_blank =
            |statement: &Statement| matches!(&statement.action, Action::Text(text) if text.trim().is_empty());
        if required && !body.iter().all(is_blank) {
            return self.fail("a required block may hold only comments and white space");
        }
        budget::spend(self.blocks.len());
        if self.blocks.iter().any(|block| &*block.name == name) {
            return Err(SyntaxError { cause: format!("the block '{}' is defined twice", shorten(name)), line });
        }
        self.blocks
            .push(Block { name: name.into(), function: function(body, self.implicit(start, &["self", "super"])) });
        self.mentions.truncate(start);
        self.mentions.extend(scoped.then_some(("loop", true)));
        Ok(Action::Block { name: name.into(), required, at_top: false, locals: scoped.then(Vec::new) })
    }

    fn parameters(&mut self) -> Parsed<Vec<(Variable, Option<Expr>)>> {
        self.expect("(")?;
        let mut earlier: Vec<(&str, bool)> = Vec::new();
        self.separated(")", |parser| {
            let name = parser.assignable_name()?;
            let variable = parser.variable(name, false);
            let default = if parser.skip("=") { Some(parser.expression()?) } else { None };
            if parser.at(",") && parser.word(1) == ")" {
                return parser.fail("the last parameter cannot have a comma after it");
            }
            budget::spend(earlier.len());
            if earlier.iter().any(|&(other, has_default)| other == name || has_default && default.is_none()) {
                return parser.fail(format!("the parameter '{}' is repeated or needs a default", shorten(name)));
            }
            earlier.push((name, default.is_some()));
            Ok((variable, default))
        })
    }

    fn macro_body(
        &mut self,
        name: &str,
        parameters: Vec<(Variable, Option<Expr>)>,
        tag: &str,
        line: u32,
    ) -> Parsed<Box<Macro>> {
        let start = self.mentions.len();
        let body = self.scope(tag, line, &format!("end{tag}"))?.body;
        let mut implicit = self.implicit(start, &["caller", "kwargs", "varargs"]);
        implicit.retain(|variable| parameters.iter().all(|(parameter, _)| parameter.name != variable.name));
        Ok(Macro { name: name.into(), parameters, function: function(body, implicit), exported: false }.into())
    }

    fn import_names(&mut self) -> Parsed<Action> {
        let file = self.expression()?;
        self.expect("import")?;
        let mut names = Vec::new();
        let with_context = loop {
            if let Some(with_context) = self.context_clause() {
                break with_context;
            }
            let name = self.assignable_name()?;
            if name.starts_with('_') {
                return self.fail("a name that starts with an underscore cannot be imported");
            }
            let alias = if self.skip("as") { self.assignable_name()? } else { name };
            names.push((name.into(), Variable::new(alias)));
            if !self.skip(",") {
                break self.context_clause().unwrap_or(false);
            }
        };
        Ok(Action::FromImport(source(file, with_context), names))
    }

    /// `with context` or `without context`.
    fn context_clause(&mut self) -> Option<bool> {
        let with = self.at("with");
        (self.word(1) == "context" && (self.skip("with") || self.skip("without")) && self.skip("context"))
            .then_some(with)
    }

    fn targets(&mut self, allows_attributes: bool) -> Parsed<Target> {
        let first = self.target(allows_attributes)?;
        if !self.at(",") {
            return Ok(first);
        }
        let mut targets = vec![first];
        while self.skip(",") && !matches!(self.word(0), "%}" | ")") {
            targets.push(self.target(allows_attributes)?);
        }
        Ok(Target::Tuple(targets))
    }

    fn target(&mut self, allows_attributes: bool) -> Parsed<Target> {
        if self.skip("(") {
            let _level = budget::descend();
            let inner = if self.at(")") { Target::Tuple(Vec::new()) } else { self.targets(false)? };
            self.expect(")")?;
            return Ok(inner);
        }
        let name = self.assignable_name()?;
        if allows_attributes && self.skip(".") {
            return Ok(Target::Attribute(Variable::new(name), self.name()?.into()));
        }
        Ok(Target::Variable { variable: self.variable(name, false), exported: false })
    }

    fn assignable_name(&mut self) -> Parsed<&'s str> {
        let name = self.name()?;
        if CONSTANTS.contains(&name) { self.fail(format!("cannot assign to '{name}'")) } else { Ok(name) }
    }

    fn more_filters(&mut self, mut steps: Vec<Step>) -> Parsed<Vec<Step>> {
        while self.skip("|") {
            steps.push(self.step(false)?);
        }
        Ok(steps)
    }

    fn up_to_tag_end<T>(&mut self, item: impl Fn(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        let mut items = Vec::new();
        while !self.at("%}") {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }
}

fn function(body: Vec<Statement>, implicit: Vec<Variable>) -> Function {
    Function { frame_size: 0, scope: Scope { entry: Vec::new(), body }, implicit }
}

fn source(name: Expr, with_context: bool) -> Source {
    Source { name, locals: with_context.then(Vec::new), at_top: false }
}

fn bare_filter(name: &str, line: u32) -> Step {
    Step { line, name: name.into(), is_test: false, function: None, arguments: Vec::new() }
}
