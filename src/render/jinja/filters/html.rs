//! Jinja's filters for HTML and URLs.

use super::{Table, bare};
use crate::model::argument::given;
use crate::model::regex::Regex;
use crate::model::text::{is_space, shorten};
use crate::model::{Value, budget, print};
use crate::render::jinja::python::{self, escape, escape_html, flag, mapping, str_of, text, truth};
use crate::render::jinja::run::Engine;
use crate::render::jinja::{Args, Outcome};

const WEB_ADDRESS: &str = concat!(
    r"(?i)((https?://|www\.)([\w%-]+\.)*([a-z]{2,63}|xn--[\w%]{2,59})",
    r"|([\w%-]{2,63}\.)+(com|net|int|edu|gov|org|info|mil)",
    r"|https?://(\d{1,3}(\.\d{1,3}){3}|\[([\da-f]{0,4}:){2}([\da-f]{0,4}:?){1,6}\]))(:\d{1,5})?([/?#]\S*)?\Z"
);
const MAIL_ADDRESS: &str = r"\S+@\w[\w.-]*\.\w+\Z";

pub const JINJA: Table = &[
    ("safe", |engine, value, args| bare("safe", args, Value::Markup(str_of(engine.arena, value)?))),
    ("escape e", |engine, value, args| bare("escape", args, engine.escape(value)?)),
    ("forceescape", |engine, value, args| {
        bare("forceescape", args, engine.escape(str_of(engine.arena, value)?.into())?)
    }),
    ("striptags", striptags),
    ("urlencode", urlencode),
    ("urlize", urlize),
    ("xmlattr", xmlattr),
];

fn striptags<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let mut rest = str_of(engine.arena, value)?;
    let mut kept = String::new();
    while let Some((before, tag)) = rest.split_once('<')
        && let Some((_, after)) =
            tag.strip_prefix("!--").map_or(tag.split_once('>'), |comment| comment.split_once("-->"))
    {
        kept.push_str(before);
        rest = after;
    }
    kept.push_str(rest);
    let words = python::join(engine.arena, " ", kept.split(is_space).filter(|word| !word.is_empty()).map(Ok))?;
    bare("striptags", args, engine.arena.str(unescape(words)?))
}

fn unescape(text: &str) -> Outcome<String> {
    let mut parts = text.split('&');
    let mut out = String::from(parts.next().unwrap_or_default());
    for part in parts {
        let is_name =
            |name: &str| name.len() > 1 && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'#');
        let Some((name, after)) = part.split_once(';').filter(|(name, _)| is_name(name)) else {
            out.extend(["&", part]);
            continue;
        };
        let code = match name.strip_prefix("#x").or(name.strip_prefix("#X")) {
            Some(digits) => u32::from_str_radix(digits, 16).ok(),
            None => name.strip_prefix('#').and_then(|digits| digits.parse().ok()),
        };
        let named = [("amp", '&'), ("lt", '<'), ("gt", '>'), ("quot", '"'), ("apos", '\''), ("nbsp", '\u{a0}')];
        let found = code.and_then(char::from_u32).or(named.iter().find(|(other, _)| *other == name).map(|(_, c)| *c));
        out.push(found.ok_or_else(|| format!("striptags() does not know the entity '&{};'", shorten(name)))?);
        out.push_str(after);
    }
    Ok(out)
}

fn urlencode<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let quote = |value: Value<'a>, in_query: bool| -> Outcome<String> {
        let mut out = String::new();
        for &byte in value.as_bytes().map_or_else(|| str_of(engine.arena, value).map(str::as_bytes), Ok)? {
            budget::spend(1);
            match byte {
                b' ' if in_query => out.push('+'),
                b'/' if !in_query => out.push('/'),
                _ if byte.is_ascii_alphanumeric() || b"_.-~".contains(&byte) => out.push(byte.into()),
                _ => print::push(&mut out, format_args!("%{byte:02X}")),
            }
        }
        Ok(out)
    };
    if value.as_str().is_some() || !engine.is_iterable(value)? {
        return bare("urlencode", args, engine.arena.str(quote(value, false)?));
    }
    let pairs = python::dict_entries(engine, value)?.into_iter();
    let pairs = pairs.map(|(key, value)| Ok(format!("{}={}", quote(key, true)?, quote(value, true)?)));
    bare("urlencode", args, python::join(engine.arena, "&", pairs)?)
}

fn xmlattr<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let leads_with_space = args.bind("xmlattr", ["autospace"], 0)?[0].map_or(Ok(true), truth)?;
    let present = mapping(value)?.iter().filter(|(_, value)| !value.is_none() && !value.is_undefined());
    let attributes = present.map(|(name, value)| {
        if text(name)?.contains(|c| matches!(c, '\t'..='\r' | ' ' | '/' | '>' | '=')) {
            return Err(format!("'{}' cannot be the name of an attribute", shorten(text(name)?)));
        }
        Ok(format!(" {}=\"{}\"", escape(engine.arena, name)?, escape(engine.arena, value)?))
    });
    let all = python::join(engine.arena, "", attributes)?;
    Ok(engine.rendered(if leads_with_space { all } else { all.strip_prefix(' ').unwrap_or(all) }))
}

fn urlize<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let [most, nofollow, target, rel, schemes] =
        args.bind("urlize", ["trim_url_limit", "nofollow", "target", "rel", "extra_schemes"], 0)?;
    let most = given(most).map_or(Ok(usize::MAX), python::count)?;
    let schemes = given(schemes).map_or(Ok(Vec::new()), |schemes| engine.collect(schemes))?;
    let schemes = schemes.into_iter().map(text).collect::<Outcome<Vec<_>>>()?;
    let mut relations: std::collections::BTreeSet<_> = given(rel).map_or(Ok(""), text)?.split_whitespace().collect();
    relations.extend(flag(nofollow)?.then_some("nofollow").into_iter().chain(["noopener"]));
    let mut attributes = format!(" rel=\"{}\"", escape_html(&Vec::from_iter(relations).join(" ")));
    if flag(target)? {
        attributes += &format!(" target=\"{}\"", escape(engine.arena, target.into())?);
    }
    let words = escape(engine.arena, value)?.split_inclusive(is_space).map(|word| {
        let (before, core, after) = split_punctuation(word);
        let mail = core
            .strip_prefix("mailto:")
            .or((!core.starts_with("www.") && !core.starts_with('@') && !core.contains(':')).then_some(core));
        let link = if Regex::matches_start(WEB_ADDRESS, core)? {
            let scheme = if core.starts_with("http://") || core.starts_with("https://") { "" } else { "https://" };
            let shown = python::char_range(core, 0, most);
            format!("<a href=\"{scheme}{core}\"{attributes}>{shown}{}</a>", if shown == core { "" } else { "..." })
        } else if let Some(mail) = mail.filter(|mail| Regex::matches_start(MAIL_ADDRESS, mail) == Ok(true)) {
            format!("<a href=\"mailto:{mail}\">{mail}</a>")
        } else if schemes.iter().any(|scheme| core.starts_with(scheme) && core != *scheme) {
            format!("<a href=\"{core}\"{attributes}>{core}</a>")
        } else {
            core.into()
        };
        Ok([before, &link, after].concat())
    });
    Ok(engine.rendered(python::join(engine.arena, "", words)?))
}

/// What may be an address, between the punctuation around it. A bracket that it opened stays with it.
fn split_punctuation(word: &str) -> (&str, &str, &str) {
    let mut rest = word;
    while let Some(shorter) = ["(", "<", "&lt;"].iter().find_map(|mark| rest.strip_prefix(mark)) {
        rest = shorter;
    }
    let mut core = rest.trim_end_matches(is_space);
    while let Some(shorter) = [")", ">", ".", ",", "&gt;"].iter().find_map(|mark| core.strip_suffix(mark)) {
        core = shorter;
    }
    for (open, close) in [("(", ")"), ("<", ">"), ("&lt;", "&gt;")] {
        let opened = core.matches(open).count();
        if opened > core.matches(close).count()
            && let Some((at, _)) = rest[core.len()..].match_indices(close).take(opened).last()
        {
            core = &rest[..core.len() + at + close.len()];
        }
    }
    (&word[..word.len() - rest.len()], core, &rest[core.len()..])
}
