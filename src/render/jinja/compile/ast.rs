//! The tree of a parsed template.

use crate::render::jinja::filters::Filter;
use crate::render::jinja::python::Operator;

/// An identifier in a template.
pub type Name = Box<str>;

/// One compiled file.
pub struct Template {
    pub root: Function,
    pub blocks: Vec<Block>,
    /// Every name that it assigns, for suggestions.
    pub names: Vec<Name>,
}

/// Code that runs in a frame of its own.
#[derive(Default)]
pub struct Function {
    pub frame_size: usize,
    pub scope: Scope,
    /// Those of `self`, `super`, `caller`, `kwargs` and `varargs` that it uses.
    pub implicit: Vec<Variable>,
}

/// Statements whose assignments end with them.
#[derive(Default)]
pub struct Scope {
    /// What each slot that the scope assigns holds on entry.
    pub entry: Vec<(u32, Option<Variable>)>,
    pub body: Vec<Statement>,
}

/// A name, with where its value is found at run time.
#[derive(Clone)]
pub struct Variable {
    pub name: Name,
    pub location: Location,
}

/// Where a variable lives: in the template's context, or in a slot of a frame.
#[derive(Clone, Copy, PartialEq)]
pub enum Location {
    /// Looked up by name among what the template was given.
    Context,
    Slot {
        frames_out: u32,
        index: u32,
    },
}

/// A `{% block %}`.
pub struct Block {
    pub name: Name,
    pub function: Function,
}

/// One tag, `{{ ... }}` or run of text, with its line.
pub struct Statement {
    pub line: u32,
    pub action: Action,
}

/// What a statement does.
pub enum Action {
    Text(Box<str>),
    Print(Expr),
    Do(Expr),
    If(Vec<(Expr, Vec<Statement>)>, Vec<Statement>),
    For(Box<For>),
    Break,
    Continue,
    Set(Target, Expr),
    SetBlock(Target, Scope, Vec<Step>),
    FilterBlock(Scope, Vec<Step>),
    With(Vec<(Target, Expr)>, Scope),
    Autoescape(Expr, Scope),
    Macro(Variable, Box<Macro>),
    CallBlock(Box<Expr>, Arguments, Box<Macro>),
    Include { source: Source, ignore_missing: bool },
    Import(Source, Variable),
    FromImport(Source, Vec<(Name, Variable)>),
    Extends(Expr),
    Block { name: Name, required: bool, at_top: bool, locals: Option<Vec<Variable>> },
}

/// A file to include or import. `locals` is set when it gets the context.
pub struct Source {
    pub name: Expr,
    pub locals: Option<Vec<Variable>>,
    pub at_top: bool,
}

/// A `{% for %}` loop.
pub struct For {
    pub target: Target,
    pub items: Expr,
    /// The condition sees the item through variables of its own, since it may run ahead of the body.
    pub condition: Option<(Target, Expr)>,
    pub body: Scope,
    pub otherwise: Scope,
    /// `loop`, if the body uses it.
    pub state: Option<Variable>,
    /// The size of each level's frame, if the loop is recursive.
    pub frame_size: Option<usize>,
}

/// A `{% macro %}`.
pub struct Macro {
    pub name: Name,
    pub parameters: Vec<(Variable, Option<Expr>)>,
    pub function: Function,
    pub exported: bool,
}

/// The left side of an assignment.
#[derive(Clone)]
pub enum Target {
    /// One assigned outside every scope is `exported` to importers.
    Variable {
        variable: Variable,
        exported: bool,
    },
    Attribute(Variable, Name),
    Tuple(Vec<Target>),
}

/// An expression, with its line and the depth of its tree.
pub struct Expr {
    pub line: u32,
    pub height: u32,
    pub kind: Kind,
}

/// The forms of an expression.
pub enum Kind {
    Literal(Literal),
    Variable(Variable),
    List(Vec<Expr>),
    Tuple(Vec<Expr>),
    Dict(Vec<(Expr, Expr)>),
    Attribute(Box<Expr>, Name),
    Item(Box<[Expr; 2]>),
    Slice(Box<Expr>, Box<[Option<Expr>; 3]>),
    Call(Box<Expr>, Arguments),
    Apply(Box<Expr>, Box<Step>),
    Not(Box<Expr>),
    Sign { negative: bool, operand: Box<Expr> },
    Arithmetic(Operator, Box<[Expr; 2]>),
    And(Box<[Expr; 2]>),
    Or(Box<[Expr; 2]>),
    Concat(Vec<Expr>),
    Compare(Box<Expr>, Vec<(Comparison, Expr)>),
    Conditional { then: Box<Expr>, condition: Box<Expr>, otherwise: Option<Box<Expr>> },
}

/// A constant that is written out in the template.
#[derive(Clone, PartialEq)]
pub enum Literal {
    None,
    Bool(bool),
    Int(i64),
    Big(Box<str>),
    Float(f64),
    Str(Box<str>),
}

/// An operator that compares, or tests for membership.
#[derive(Clone, Copy, PartialEq)]
pub enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    In,
    NotIn,
}

/// One filter or test, with its arguments.
pub struct Step {
    pub line: u32,
    pub name: Name,
    pub is_test: bool,
    /// An unknown name is allowed in a branch that does not run.
    pub function: Option<Filter>,
    pub arguments: Arguments,
}

/// The arguments of a call, as written.
pub type Arguments = Vec<(Passing, Expr)>;

/// How an argument is passed: by position, by name, as `*list` or as `**dict`.
#[derive(PartialEq)]
pub enum Passing {
    Positional,
    Named(Name),
    /// `*items`
    Spread,
    /// `**entries`
    SpreadNamed,
}

impl Variable {
    pub fn new(name: &str) -> Self {
        Variable { name: name.into(), location: Location::Context }
    }
}

impl Kind {
    /// The operands, in the order written.
    pub fn children(&mut self) -> Vec<&mut Expr> {
        fn values<T>(pairs: &mut [(T, Expr)]) -> impl Iterator<Item = &mut Expr> {
            pairs.iter_mut().map(|(_, value)| value)
        }
        match self {
            Kind::Literal(_) | Kind::Variable(_) => Vec::new(),
            Kind::List(items) | Kind::Tuple(items) | Kind::Concat(items) => items.iter_mut().collect(),
            Kind::Dict(entries) => entries.iter_mut().flat_map(|(key, value)| [key, value]).collect(),
            Kind::Attribute(operand, _) | Kind::Not(operand) | Kind::Sign { operand, .. } => vec![operand],
            Kind::Item(pair) | Kind::Arithmetic(_, pair) | Kind::And(pair) | Kind::Or(pair) => {
                pair.iter_mut().collect()
            }
            Kind::Slice(owner, bounds) => [&mut **owner].into_iter().chain(bounds.iter_mut().flatten()).collect(),
            Kind::Call(callee, arguments) => [&mut **callee].into_iter().chain(values(arguments)).collect(),
            Kind::Apply(input, step) => [&mut **input].into_iter().chain(values(&mut step.arguments)).collect(),
            Kind::Compare(first, rest) => [&mut **first].into_iter().chain(values(rest)).collect(),
            Kind::Conditional { then, condition, otherwise } => {
                [then, condition].into_iter().chain(otherwise).map(|operand| &mut **operand).collect()
            }
        }
    }
}
