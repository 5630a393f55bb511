//! `'{}'.format(value)`

use super::percent::character;
use super::spec::{Spec, ascii_only, take_number, take_one};
use super::{escape_html, like, number, str_of, text};
use crate::model::text::shorten;
use crate::model::{Value, budget};
use crate::render::jinja::run::Engine;
use crate::render::jinja::{Args, Outcome};

pub fn format<'a>(engine: &Engine<'a, '_>, format: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let escapes = matches!(format, Value::Markup(_));
    let mut formatter = Formatter { engine, args, escapes, automatic: 0, numbered: false };
    Ok(like(format, engine.arena.text(&formatter.expand(text(format)?, 2)?)))
}

struct Formatter<'a, 'f, 'e> {
    engine: &'f Engine<'a, 'e>,
    args: &'f Args<'a>,
    escapes: bool,
    /// How many `{}` there were.
    automatic: usize,
    /// Whether there was a `{0}`.
    numbered: bool,
}

impl<'a> Formatter<'a, '_, '_> {
    fn expand(&mut self, mut rest: &'a str, levels: u32) -> Outcome<String> {
        let mut out = String::new();
        while let Some(at) = rest.find(['{', '}']) {
            budget::spend(4);
            let (brace, after) = rest[at..].split_at(1);
            out.push_str(&rest[..at]);
            if let Some(after) = after.strip_prefix(brace) {
                out.push_str(brace);
                rest = after;
                continue;
            }
            let mut open = 1;
            let end = after.find(|c| {
                open += i32::from(c == '{') - i32::from(c == '}');
                open == 0
            });
            let end = end
                .filter(|_| brace == "{" && levels > 0)
                .ok_or_else(|| format!("the format has a stray '{brace}'"))?;
            out.push_str(&self.field(&after[..end], levels)?);
            budget::allow_output(out.len());
            rest = &after[end + 1..];
        }
        Ok(out + rest)
    }

    fn field(&mut self, field: &'a str, levels: u32) -> Outcome<String> {
        let arena = self.engine.arena;
        let mut in_key = false;
        let end = field.find(|c| {
            in_key = c == '[' || in_key && c != ']';
            !in_key && (c == '!' || c == ':')
        });
        let (path, rest) = field.split_at(end.unwrap_or(field.len()));
        let (conversion, spec) = rest.split_once(':').unwrap_or((rest, ""));
        let value = self.look_up(path)?;
        let value = match conversion {
            "" => value,
            "!s" => Value::Str(str_of(arena, value)?),
            "!r" => arena.str(format!("{value:?}")),
            "!a" => arena.str(ascii_only(&format!("{value:?}"))),
            _ => return Err(format!("the format has the unknown conversion '{}'", shorten(conversion))),
        };
        let text = match self.expand(spec, levels - 1)?.as_str() {
            "" => str_of(arena, value)?.to_owned(),
            spec => lay_out(value, spec)?,
        };
        Ok(if self.escapes && !matches!(value, Value::Markup(_)) { escape_html(&text) } else { text })
    }

    fn look_up(&mut self, path: &'a str) -> Outcome<Value<'a>> {
        let malformed = || format!("the format has the malformed field '{}'", shorten(path));
        let split = |text: &'a str| text.split_at(text.find(['.', '[']).unwrap_or(text.len()));
        let index_of = |text: &str| text.parse::<usize>().ok().filter(|_| !text.starts_with('+'));
        let (name, mut rest) = split(path);
        self.numbered |= index_of(path).is_some();
        self.automatic += usize::from(path.is_empty());
        if self.numbered && self.automatic > 0 {
            return Err("the format mixes '{}' with numbered fields".into());
        }
        let mut value = match index_of(name).or_else(|| path.is_empty().then(|| self.automatic - 1)) {
            Some(index) => *self.args.positional.get(index).ok_or("too few values for the format")?,
            None => {
                budget::spend(self.args.named.len() / 4);
                let found = self.args.named.iter().find(|(other, _)| *other == name);
                found.ok_or_else(|| format!("the format needs the value '{}'", shorten(name)))?.1
            }
        };
        while let Some(access) = take_one(&mut rest, ".[") {
            let part;
            (part, rest) = if access == '.' { split(rest) } else { rest.split_once(']').ok_or_else(malformed)? };
            value = match access {
                _ if part.is_empty() => return Err(malformed()),
                '.' => self.engine.attribute(value, part)?,
                _ => self.engine.item(value, index_of(part).map_or(part.into(), Value::from))?,
            };
        }
        if rest.is_empty() { Ok(value) } else { Err(malformed()) }
    }
}

fn lay_out(value: Value<'_>, written: &str) -> Outcome<String> {
    let unfit = || format!("the format '{}' does not fit a value of type '{}'", shorten(written), value.type_name());
    let spec = parse_spec(written, super::usable(value)?.is_number()).ok_or_else(unfit)?;
    let has_sign = spec.sign.is_some() || spec.alternate;
    let spec = Spec { sign: spec.sign.filter(|&sign| sign != '-'), ..spec };
    Ok(match (value.as_str(), value.as_big(), spec.kind, spec.grouping) {
        (Some(text), _, None | Some('s'), None) if !has_sign && spec.align != Some('=') => spec.text(text),
        (_, Some(_), Some('c'), None) if !has_sign && spec.precision.is_none() => {
            spec.pad("", &character(value)?.to_string(), '>')
        }
        (.., Some('n'), Some(_)) | (.., Some('b' | 'o' | 'x' | 'X'), Some(',')) => return Err(unfit()),
        (_, Some(whole), None | Some('b' | 'd' | 'n' | 'o' | 'x' | 'X'), _) => match spec.precision {
            None => spec.integer(&whole),
            Some(_) => return Err(unfit()),
        },
        (.., None | Some('e' | 'E' | 'f' | 'F' | 'g' | 'G' | 'n' | '%'), _) if value.is_number() => {
            spec.float(number(value)?)
        }
        _ => return Err(unfit()),
    })
}

fn parse_spec(mut rest: &str, is_number: bool) -> Option<Spec> {
    let mut chars = rest.chars();
    let fill = chars.next().filter(|_| chars.as_str().starts_with(['<', '>', '^', '=']));
    rest = &rest[fill.map_or(0, char::len_utf8)..];
    let align = take_one(&mut rest, "<>^=");
    let sign = take_one(&mut rest, "+- ");
    let alternate = take_one(&mut rest, "#").is_some();
    let zeros = fill.is_none() && take_one(&mut rest, "0").is_some();
    let width = take_number(&mut rest).unwrap_or(0);
    let grouping = take_one(&mut rest, ",_");
    let precision = if take_one(&mut rest, ".").is_some() { Some(take_number(&mut rest)?) } else { None };
    let kind = if rest.is_empty() { None } else { Some(rest.parse().ok()?) };
    let fill = fill.or(zeros.then_some('0'));
    let align = align.or((zeros && is_number).then_some('='));
    Some(Spec { fill, align, sign, alternate, width, grouping, precision, kind })
}
