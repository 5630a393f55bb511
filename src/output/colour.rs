//! Salt's palette.

use crate::model::text::sanitize;

/// One of the colours that Salt's outputters use.
#[derive(Clone, Copy)]
pub enum Colour {
    Red,
    Green,
    Blue,
    Magenta,
    Cyan,
    LightRed,
    LightGreen,
    LightYellow,
    LightBlue,
    LightMagenta,
}

/// Colours text, unless colour is off.
#[derive(Clone, Copy)]
pub struct Painter {
    pub enabled: bool,
}

impl Painter {
    /// One line of outside text, made harmless.
    pub fn line(self, colour: Colour, text: &str) -> String {
        self.wrap(colour, &sanitize(text))
    }

    /// For text that is harmless already.
    pub fn wrap(self, colour: Colour, text: &str) -> String {
        [&self.start(colour), text, self.end()].concat()
    }

    /// What goes before coloured text.
    pub fn start(self, colour: Colour) -> String {
        let code = match colour {
            Colour::Red => "31",
            Colour::Green => "32",
            Colour::Blue => "34",
            Colour::Magenta => "35",
            Colour::Cyan => "36",
            Colour::LightRed => "1;31",
            Colour::LightGreen => "1;32",
            Colour::LightYellow => "1;33",
            Colour::LightBlue => "1;34",
            Colour::LightMagenta => "1;35",
        };
        if self.enabled { format!("\x1b[0;{code}m") } else { String::new() }
    }

    /// What goes after it.
    pub fn end(self) -> &'static str {
        if self.enabled { "\x1b[0;0m" } else { "" }
    }
}
