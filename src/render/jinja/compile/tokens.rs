//! The parser's state, and reading tokens one by one.

use super::ast::{Block, Literal, Variable};
use super::lexer::Token;
use super::{Parsed, SyntaxError};
use crate::model::text::shorten;
use crate::render::jinja::Options;

/// Names that exist only where they are used.
const IMPLICIT: [&str; 6] = ["loop", "caller", "kwargs", "varargs", "self", "super"];

/// The tokens that are left, and what has been gathered from those before.
pub struct Parser<'s> {
    /// Those still to read, last first. The first is `End`, which is never taken.
    tokens: Vec<(Token<'s>, u32)>,
    pub salt_extensions: bool,
    pub blocks: Vec<Block>,
    /// Each use of an implicit name so far, and whether it reads the name.
    pub mentions: Vec<(&'s str, bool)>,
}

impl<'s> Parser<'s> {
    pub fn new(mut tokens: Vec<(Token<'s>, u32)>, options: &Options<'_>) -> Self {
        tokens.reverse();
        Parser { tokens, salt_extensions: options.salt_extensions, blocks: Vec::new(), mentions: Vec::new() }
    }

    pub fn peek(&self, ahead: usize) -> &Token<'s> {
        &self.tokens[self.tokens.len().saturating_sub(ahead + 1)].0
    }

    pub fn line(&self) -> u32 {
        self.tokens[self.tokens.len() - 1].1
    }

    pub fn take(&mut self) -> Token<'s> {
        self.tokens.pop_if(|(token, _)| *token != Token::End).map_or(Token::End, |(token, _)| token)
    }

    /// The name or symbol so many tokens ahead; empty for any other token.
    pub fn word(&self, ahead: usize) -> &'s str {
        match *self.peek(ahead) {
            Token::Name(word) | Token::Symbol(word) => word,
            _ => "",
        }
    }

    pub fn at(&self, word: &str) -> bool {
        self.word(0) == word
    }

    pub fn skip(&mut self, word: &str) -> bool {
        let found = self.at(word);
        if found {
            self.take();
        }
        found
    }

    pub fn expect(&mut self, word: &str) -> Parsed<()> {
        if self.skip(word) { Ok(()) } else { self.unexpected(&format!("'{word}'")) }
    }

    pub fn name(&mut self) -> Parsed<&'s str> {
        let Token::Name(name) = *self.peek(0) else { return self.unexpected("a name") };
        self.take();
        Ok(name)
    }

    pub fn variable(&mut self, name: &'s str, reads: bool) -> Variable {
        if IMPLICIT.contains(&name) {
            self.mentions.push((name, reads));
        }
        Variable::new(name)
    }

    /// Those of `names` that were read, before any assignment, since `mentions` had the length `since`.
    pub fn implicit(&self, since: usize, names: &[&str]) -> Vec<Variable> {
        let is_read = |name: &str| self.mentions[since..].iter().find(|(other, _)| *other == name).is_some_and(|m| m.1);
        names.iter().filter(|name| is_read(name)).map(|name| Variable::new(name)).collect()
    }

    /// Items with commas between them, and perhaps one after, up to and including `closer`.
    pub fn separated<T>(&mut self, closer: &str, mut item: impl FnMut(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        let mut items = Vec::new();
        while !self.skip(closer) {
            items.push(item(self)?);
            if !self.skip(",") && !self.at(closer) {
                return self.unexpected(&format!("',' or '{closer}'"));
            }
        }
        Ok(items)
    }

    pub fn unexpected<T>(&self, wanted: &str) -> Parsed<T> {
        let found = match self.peek(0) {
            Token::Name(word) | Token::Symbol(word) => format!("'{}'", shorten(word)),
            Token::Literal(Literal::Str(_)) => "a string".into(),
            Token::Literal(_) => "a number".into(),
            Token::Text(_) => "text".into(),
            Token::End => "the end of the file".into(),
        };
        self.fail(format!("expected {wanted}, found {found}"))
    }

    pub fn fail<T>(&self, cause: impl Into<String>) -> Parsed<T> {
        Err(SyntaxError { cause: cause.into(), line: self.line() })
    }
}
