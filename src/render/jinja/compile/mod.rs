//! Source text to a tree whose variables, filters and tests are already resolved.

pub mod ast;
mod expressions;
mod lexer;
mod scopes;
mod statements;
mod tokens;

use super::Options;
use crate::model::budget;
use ast::Template;

/// What the tree of a template costs for each token, roughly.
const BYTES_PER_TOKEN: usize = 96;

/// Why a template does not compile, and on which line.
#[derive(Debug)]
pub struct SyntaxError {
    pub cause: String,
    pub line: u32,
}

type Parsed<T> = Result<T, SyntaxError>;

/// The template and its size in bytes.
pub fn compile(source: &str, options: &Options<'_>) -> Parsed<(Template, usize)> {
    budget::scan(source.len());
    let source = lexer::with_plain_newlines(source, options.syntax);
    let tokens = lexer::tokenize(&source, options.syntax)?;
    let bytes = source.len() + tokens.len() * BYTES_PER_TOKEN;
    let mut template = tokens::Parser::new(tokens, options).template()?;
    scopes::resolve(&mut template, options.salt_extensions)?;
    Ok((template, bytes))
}
