//! Plain Jinja and then YAML, without Salt's pipeline, as the `stack` source reads its files.

use super::jinja::{self, SourceFile, Syntax, TemplateHost};
use super::{Document, Failure, Renderers};
use crate::model::text::without_bom;
use crate::model::{Arena, Dict};
use crate::yaml::{self, Dialect, KeyOffsets};

impl Renderers {
    /// The document's value is the text that the template gave.
    pub fn render_plain<'a>(
        &self,
        arena: &'a Arena,
        outside: &dyn TemplateHost<'a>,
        file: SourceFile<'a>,
        variables: &'a Dict<'a>,
    ) -> Result<Document<'a>, Failure> {
        let file = SourceFile { text: without_bom(file.text), ..file };
        let options = jinja::Options { syntax: &Syntax::default(), strict: false, salt_extensions: false };
        let output = jinja::render(arena, &self.templates, outside, file, &options, variables)?;
        Ok(Document::of_output(file, output))
    }
}

impl<'a> Document<'a> {
    pub fn of_output(file: SourceFile<'a>, output: jinja::Output<'a>) -> Self {
        Document { value: output.text.into(), text: output.text, output, ..Document::unrendered(file) }
    }

    /// Makes the value that of the text. With `traced`, keeps where each key was written.
    pub fn load_yaml(&mut self, arena: &'a Arena, traced: bool) -> Result<(), Failure> {
        self.offsets = traced.then(KeyOffsets::default);
        let loaded = yaml::load_with_offsets(arena, self.text, Dialect::Plain, self.offsets.as_mut());
        self.value = loaded.map_err(|error| self.parser_failure("yaml", &error.problem, error.offset))?;
        Ok(())
    }
}
