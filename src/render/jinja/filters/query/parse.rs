//! The grammar of JMESPath.

use crate::model::text::shorten;
use crate::model::{Arena, Value, budget, json};
use crate::render::jinja::Outcome;

/// Each operator and how tightly it binds. A longer one comes before its prefix.
#[rustfmt::skip]
const OPERATORS: [(&str, u8); 14] = [
    ("||", 2), ("|", 1), ("&&", 3), ("==", 5), ("!=", 5), ("<=", 5), (">=", 5), ("<", 5), (">", 5),
    ("[]", 9), ("[?", 21), (".", 40), ("[", 55), ("(", 60),
];
const WILDCARD: u8 = 20;
const NOT: u8 = 45;
/// An operator looser than this ends a projection.
const PROJECTION: u8 = 10;

/// A parsed JMESPath expression.
#[derive(Clone, Copy)]
pub enum Node<'a> {
    Current,
    Literal(Value<'a>),
    Field(&'a str),
    Index(Value<'a>),
    /// The second applied to the result of the first.
    Then(&'a [Node<'a>; 2]),
    /// The second applied to each item that the selection takes from the result of the first.
    Project(&'a Selection<'a>, &'a [Node<'a>; 2]),
    Binary(&'static str, &'a [Node<'a>; 2]),
    Not(&'a Node<'a>),
    List(&'a [Node<'a>]),
    Mapping(&'a [(&'a str, Node<'a>)]),
    Call(&'a str, &'a [Node<'a>]),
    /// `&expression`, which a function evaluates for each item.
    Reference(&'a Node<'a>),
}

/// The items to which a projection applies its right side.
pub enum Selection<'a> {
    Items,
    Values,
    Flattened,
    Slice([Value<'a>; 3]),
    Where(Node<'a>),
}

pub fn parse<'a>(arena: &'a Arena, query: &'a str) -> Outcome<Node<'a>> {
    let mut parser = Parser { arena, rest: query };
    let node = parser.expression(0).filter(|_| parser.rest.trim().is_empty());
    node.ok_or_else(|| format!("the query '{}' is malformed before '{}'", shorten(query), shorten(parser.rest)))
}

struct Parser<'a> {
    arena: &'a Arena,
    rest: &'a str,
}

impl<'a> Parser<'a> {
    fn expression(&mut self, above: u8) -> Option<Node<'a>> {
        let _level = budget::descend();
        let mut left = self.operand()?;
        while let Some((operator, power)) = self.operator().filter(|&(_, power)| power > above) {
            self.eat(operator)?;
            left = match (operator, left) {
                (".", _) if self.eat("*").is_some() => self.project(left, Selection::Values, power)?,
                (".", _) => Node::Then(self.arena.alloc([left, self.after_dot(power)?])),
                ("|", _) => Node::Then(self.arena.alloc([left, self.expression(power)?])),
                ("[]" | "[?" | "[", _) => self.bracketed(left, operator, power)?,
                ("(", Node::Field(name)) => Node::Call(name, self.separated(")", |parser| parser.expression(0))?),
                ("(", _) => return None,
                _ => Node::Binary(operator, self.arena.alloc([left, self.expression(power)?])),
            };
        }
        Some(left)
    }

    fn operand(&mut self) -> Option<Node<'a>> {
        self.rest = self.rest.trim_start();
        let first = self.rest.chars().next().filter(|&c| "[@*!&({'`".contains(c));
        let Some(first) = first else { return self.name().map(Node::Field) };
        let inside = self.rest[1..].trim_start();
        let is_subscript = self.rest.starts_with("[]")
            || inside.starts_with(|c: char| c.is_ascii_digit() || "-:?".contains(c))
            || inside.strip_prefix('*').is_some_and(|rest| rest.trim_start().starts_with(']'));
        match first {
            '[' if is_subscript => {
                let (operator, power) = self.operator()?;
                self.eat(operator)?;
                return self.bracketed(Node::Current, operator, power);
            }
            '\'' => return Some(Node::Literal(self.arena.str(self.quoted('\'')?[1..].replace("\\'", "'")))),
            '`' => {
                let text = self.quoted('`')?[1..].replace("\\`", "`");
                let value = json::parse(self.arena, &text)
                    .or_else(|_| json::parse(self.arena, &format!("\"{}\"", text.trim_start())));
                return value.ok().map(Node::Literal);
            }
            _ => self.rest = inside,
        }
        Some(match first {
            '@' => Node::Current,
            '*' => self.project(Node::Current, Selection::Values, WILDCARD)?,
            '!' => Node::Not(self.arena.alloc(self.expression(NOT)?)),
            '&' => Node::Reference(self.arena.alloc(self.expression(0)?)),
            '(' => self.expression(0).filter(|_| self.eat(")").is_some())?,
            '[' => Node::List(self.separated("]", |parser| parser.expression(0))?),
            _ => Node::Mapping(self.separated("}", |parser| {
                let name = parser.name()?;
                parser.eat(":")?;
                Some((name, parser.expression(0)?))
            })?),
        })
    }

    fn bracketed(&mut self, left: Node<'a>, operator: &str, power: u8) -> Option<Node<'a>> {
        let selection = match operator {
            "[]" => Selection::Flattened,
            "[?" => Selection::Where(self.expression(0).filter(|_| self.eat("]").is_some())?),
            _ => return self.subscript(left),
        };
        self.project(left, selection, power)
    }

    fn subscript(&mut self, left: Node<'a>) -> Option<Node<'a>> {
        let selection = if self.eat("*").is_some() {
            Selection::Items
        } else {
            let start = self.number();
            if self.eat(":").is_none() {
                self.eat("]")?;
                return Some(Node::Then(self.arena.alloc([left, Node::Index(start?.into())])));
            }
            Selection::Slice([start, self.number(), self.eat(":").and_then(|()| self.number())].map(Value::from))
        };
        self.eat("]")?;
        self.project(left, selection, WILDCARD)
    }

    fn project(&mut self, left: Node<'a>, selection: Selection<'a>, power: u8) -> Option<Node<'a>> {
        let right = match self.operator().filter(|&(_, power)| power >= PROJECTION) {
            None => Node::Current,
            Some((".", _)) => self.eat(".").and_then(|()| self.after_dot(power))?,
            Some(_) => self.expression(power)?,
        };
        Some(Node::Project(self.arena.alloc(selection), self.arena.alloc([left, right])))
    }

    fn after_dot(&mut self, power: u8) -> Option<Node<'a>> {
        if self.eat("[").is_some() {
            return self.separated("]", |parser| parser.expression(0)).map(Node::List);
        }
        match self.rest.chars().next()? {
            '{' => self.operand(),
            c if c.is_ascii_alphabetic() || "_\"*".contains(c) => self.expression(power),
            _ => None,
        }
    }

    fn separated<T: Copy>(&mut self, closer: &str, item: impl Fn(&mut Self) -> Option<T>) -> Option<&'a [T]> {
        let mut items = vec![item(self)?];
        while self.eat(closer).is_none() {
            self.eat(",")?;
            budget::take(size_of::<T>());
            items.push(item(self)?);
        }
        Some(self.arena.slice(&items))
    }

    fn operator(&self) -> Option<(&'static str, u8)> {
        OPERATORS.into_iter().find(|(operator, _)| self.rest.trim_start().starts_with(operator))
    }

    fn eat(&mut self, symbol: &str) -> Option<()> {
        self.rest = self.rest.trim_start();
        self.rest = self.rest.strip_prefix(symbol)?;
        Some(())
    }

    fn take_while(&mut self, belongs: fn(char) -> bool) -> &'a str {
        let rest = self.rest.trim_start();
        self.rest = rest.trim_start_matches(belongs);
        &rest[..rest.len() - self.rest.len()]
    }

    fn number(&mut self) -> Option<i64> {
        self.take_while(|c| c.is_ascii_digit() || c == '-').parse().ok()
    }

    fn name(&mut self) -> Option<&'a str> {
        match self.take_while(|c| c.is_ascii_alphanumeric() || c == '_') {
            "" if self.rest.starts_with('"') => {
                json::parse(self.arena, &format!("{}\"", self.quoted('"')?)).ok()?.as_str()
            }
            name => Some(name).filter(|name| name.starts_with(|c: char| !c.is_ascii_digit())),
        }
    }

    /// From the opening quote up to the closing one, which is dropped.
    fn quoted(&mut self, quote: char) -> Option<&'a str> {
        let mut escaped = false;
        let end = 1 + self.rest[1..].find(|c| {
            let closes = c == quote && !escaped;
            escaped = c == '\\' && !escaped;
            closes
        })?;
        let (text, rest) = self.rest.split_at(end);
        self.rest = &rest[1..];
        Some(text)
    }
}
