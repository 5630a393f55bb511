//! The grammar of expressions, from the loosest operator to the tightest.

use super::Parsed;
use super::ast::{Arguments, Comparison, Expr, Kind, Literal, Passing, Step};
use super::lexer::Token;
use super::tokens::Parser;
use crate::model::budget;
use crate::render::jinja::python::Operator;

/// Trees are walked and dropped by recursion. Python gives up well before this.
const MAX_HEIGHT: u32 = 500;

impl Parser<'_> {
    /// An expression, or several with commas, which make a tuple.
    pub fn tuple(&mut self, item: fn(&mut Self) -> Parsed<Expr>) -> Parsed<Expr> {
        let line = self.line();
        let first = item(self)?;
        if !self.at(",") {
            return Ok(first);
        }
        let mut items = vec![first];
        while self.skip(",") && !matches!(self.word(0), "}}" | "%}" | ")") {
            items.push(item(self)?);
        }
        self.node(line, Kind::Tuple(items))
    }

    pub fn expression(&mut self) -> Parsed<Expr> {
        let _level = budget::descend();
        let mut result = self.unconditional()?;
        while self.skip("if") {
            let line = self.line();
            let condition = self.unconditional()?.into();
            let otherwise = if self.skip("else") { Some(self.expression()?.into()) } else { None };
            result = self.node(line, Kind::Conditional { then: result.into(), condition, otherwise })?;
        }
        Ok(result)
    }

    /// An expression without an inline `if`.
    pub fn unconditional(&mut self) -> Parsed<Expr> {
        let conjunction = |parser: &mut Self| parser.chain(&["and"], Self::negation);
        self.chain(&["or"], conjunction)
    }

    fn chain(&mut self, operators: &[&str], operand: fn(&mut Self) -> Parsed<Expr>) -> Parsed<Expr> {
        let mut left = operand(self)?;
        while operators.contains(&self.word(0)) {
            let line = self.line();
            let word = self.word(0);
            self.take();
            let pair = Box::new([left, operand(self)?]);
            let kind = match Operator::written(word) {
                Some(Operator::Power) => self.power(line, *pair)?,
                Some(operator) => Kind::Arithmetic(operator, pair),
                None if word == "and" => Kind::And(pair),
                None => Kind::Or(pair),
            };
            left = self.node(line, kind)?;
        }
        Ok(left)
    }

    /// Jinja hands Python a negative constant without brackets, so `-2 ** 2` is 4 but `-2 ** n` is negative.
    fn power(&self, line: u32, [mut base, mut exponent]: [Expr; 2]) -> Parsed<Kind> {
        let loses_sign = is_constant(&mut base) && !is_constant(&mut exponent);
        Ok(match base.kind {
            Kind::Sign { negative: true, operand } if loses_sign && matches!(operand.kind, Kind::Literal(_)) => {
                let power = self.node(line, Kind::Arithmetic(Operator::Power, [*operand, exponent].into()))?;
                Kind::Sign { negative: true, operand: power.into() }
            }
            _ => Kind::Arithmetic(Operator::Power, [base, exponent].into()),
        })
    }

    fn negation(&mut self) -> Parsed<Expr> {
        let line = self.line();
        if !self.skip("not") {
            return self.comparison();
        }
        let _level = budget::descend();
        let operand = self.negation()?;
        self.node(line, Kind::Not(operand.into()))
    }

    fn comparison(&mut self) -> Parsed<Expr> {
        let line = self.line();
        let first = self.sum()?;
        let mut rest = Vec::new();
        loop {
            let comparison = match self.word(0) {
                "==" => Comparison::Equal,
                "!=" => Comparison::NotEqual,
                "<" => Comparison::Less,
                "<=" => Comparison::LessOrEqual,
                ">" => Comparison::Greater,
                ">=" => Comparison::GreaterOrEqual,
                "in" => Comparison::In,
                "not" if self.word(1) == "in" => Comparison::NotIn,
                _ if rest.is_empty() => return Ok(first),
                _ => return self.node(line, Kind::Compare(first.into(), rest)),
            };
            self.skip("not");
            self.take();
            rest.push((comparison, self.sum()?));
        }
    }

    fn sum(&mut self) -> Parsed<Expr> {
        self.chain(&["+", "-"], Self::concatenation)
    }

    fn concatenation(&mut self) -> Parsed<Expr> {
        let line = self.line();
        let first = self.product()?;
        if !self.at("~") {
            return Ok(first);
        }
        let mut parts = vec![first];
        while self.skip("~") {
            parts.push(self.product()?);
        }
        self.node(line, Kind::Concat(parts))
    }

    fn product(&mut self) -> Parsed<Expr> {
        let power = |parser: &mut Self| parser.chain(&["**"], Self::filtered);
        self.chain(&["*", "/", "//", "%"], power)
    }

    fn filtered(&mut self) -> Parsed<Expr> {
        let mut result = self.signed()?;
        loop {
            let line = self.line();
            result = if self.skip("|") {
                let step = self.step(false)?;
                self.node(line, Kind::Apply(result.into(), step.into()))?
            } else if self.skip("is") {
                let negated = self.skip("not");
                let step = self.step(true)?;
                let test = self.node(line, Kind::Apply(result.into(), step.into()))?;
                if negated { self.node(line, Kind::Not(test.into()))? } else { test }
            } else if self.skip("(") {
                let arguments = self.arguments()?;
                self.node(line, Kind::Call(result.into(), arguments))?
            } else {
                return Ok(result);
            };
        }
    }

    /// A filter or a test, from its name on.
    pub fn step(&mut self, is_test: bool) -> Parsed<Step> {
        let line = self.line();
        let mut name = self.name()?.to_owned();
        while self.skip(".") {
            name.extend([".", self.name()?]);
        }
        let has_bare_argument = match *self.peek(0) {
            Token::Name("is") if is_test => return self.fail("tests cannot be chained with 'is'"),
            Token::Name(word) => !["else", "or", "and"].contains(&word),
            Token::Literal(_) | Token::Symbol("[" | "{") => true,
            _ => false,
        };
        let arguments = match self.skip("(") {
            true => self.arguments()?,
            false if is_test && has_bare_argument => vec![(Passing::Positional, self.postfixed()?)],
            false => Vec::new(),
        };
        Ok(Step { line, name: name.into(), is_test, function: None, arguments })
    }

    fn signed(&mut self) -> Parsed<Expr> {
        let line = self.line();
        let negative = self.at("-");
        if !self.skip("-") && !self.skip("+") {
            return self.postfixed();
        }
        let _level = budget::descend();
        let operand = self.signed()?.into();
        self.node(line, Kind::Sign { negative, operand })
    }

    fn postfixed(&mut self) -> Parsed<Expr> {
        let mut result = self.primary()?;
        loop {
            let line = self.line();
            let kind = if self.skip(".") {
                match self.peek(0) {
                    Token::Literal(Literal::Int(_) | Literal::Big(_)) => Kind::Item([result, self.primary()?].into()),
                    _ => Kind::Attribute(result.into(), self.name()?.into()),
                }
            } else if self.skip("[") {
                self.subscript(result)?
            } else if self.skip("(") {
                Kind::Call(result.into(), self.arguments()?)
            } else {
                return Ok(result);
            };
            result = self.node(line, kind)?;
        }
    }

    fn subscript(&mut self, owner: Expr) -> Parsed<Kind> {
        let line = self.line();
        let bound = |parser: &mut Self| match parser.word(0) {
            ":" | "]" => Ok(None),
            _ => parser.expression().map(Some),
        };
        let start = bound(self)?;
        if self.skip(":") {
            let stop = bound(self)?;
            let step = if self.skip(":") { bound(self)? } else { None };
            self.expect("]")?;
            return Ok(Kind::Slice(owner.into(), [start, stop, step].into()));
        }
        let key = match start {
            Some(key) if !self.at(",") => key,
            first => {
                let mut keys = Vec::from_iter(first);
                while self.skip(",") {
                    keys.push(self.expression()?);
                }
                self.node(line, Kind::Tuple(keys))?
            }
        };
        self.expect("]")?;
        Ok(Kind::Item([owner, key].into()))
    }

    /// After the opening parenthesis.
    fn arguments(&mut self) -> Parsed<Arguments> {
        let mut arguments = self.separated(")", |parser| {
            let passing = if parser.skip("*") {
                Passing::Spread
            } else if parser.skip("**") {
                Passing::SpreadNamed
            } else if parser.word(1) == "=" {
                let name = parser.name()?;
                parser.take();
                Passing::Named(name.into())
            } else {
                Passing::Positional
            };
            Ok((passing, parser.expression()?))
        })?;
        for (index, (passing, _)) in arguments.iter().enumerate().skip(1) {
            let mut earlier = arguments[..index].iter().rev().map(|(other, _)| other);
            let misplaced = match passing {
                Passing::Positional => earlier.next() != Some(passing),
                _ => {
                    budget::spend(index);
                    earlier.any(|other| other == passing || *other == Passing::SpreadNamed)
                }
            };
            if misplaced {
                return self.fail(format!("argument {} is repeated or out of order", index + 1));
            }
        }
        arguments.shrink_to_fit();
        Ok(arguments)
    }

    fn primary(&mut self) -> Parsed<Expr> {
        let line = self.line();
        if !matches!(self.peek(0), Token::Name(_) | Token::Literal(_) | Token::Symbol("(" | "[" | "{")) {
            return self.unexpected("an expression");
        }
        let kind = match self.take() {
            Token::Name("true" | "True") => Kind::Literal(Literal::Bool(true)),
            Token::Name("false" | "False") => Kind::Literal(Literal::Bool(false)),
            Token::Name("none" | "None") => Kind::Literal(Literal::None),
            Token::Name(name) => Kind::Variable(self.variable(name, true)),
            Token::Literal(Literal::Str(first)) => {
                let mut text = String::from(first);
                while let Token::Literal(Literal::Str(more)) = self.peek(0) {
                    text.push_str(more);
                    self.take();
                }
                Kind::Literal(Literal::Str(text.into()))
            }
            Token::Literal(number) => Kind::Literal(number),
            Token::Symbol("[") => Kind::List(self.separated("]", Self::expression)?),
            Token::Symbol("{") => Kind::Dict(self.separated("}", |parser| {
                let key = parser.expression()?;
                parser.expect(":")?;
                Ok((key, parser.expression()?))
            })?),
            _ if self.skip(")") => Kind::Tuple(Vec::new()),
            _ => {
                let inner = self.tuple(Self::expression)?;
                self.expect(")")?;
                return Ok(inner);
            }
        };
        self.node(line, kind)
    }

    pub fn node(&self, line: u32, mut kind: Kind) -> Parsed<Expr> {
        let height = 1 + kind.children().iter().map(|child| child.height).max().unwrap_or(0);
        if height > MAX_HEIGHT {
            return self.fail(format!("the expression is nested deeper than the limit of {MAX_HEIGHT} levels"));
        }
        Ok(Expr { line, height, kind })
    }
}

fn is_constant(expr: &mut Expr) -> bool {
    budget::spend(1);
    !matches!(expr.kind, Kind::Variable(_) | Kind::Call(..)) && expr.kind.children().into_iter().all(is_constant)
}
