//! `'%s' % values`

use super::spec::{Spec, ascii_only, take_number, take_one};
use super::{escape, escape_html, int_of, integer, item, like, number, str_of, text, wrong_type};
use crate::model::text::shorten;
use crate::model::{Arena, Value, budget};
use crate::render::jinja::Outcome;

pub fn percent<'a>(arena: &'a Arena, format: Value<'a>, values: Value<'a>) -> Outcome<Value<'a>> {
    let mut unused = match values {
        Value::Tuple(items) => items.iter(),
        _ => std::slice::from_ref(&values).iter(),
    };
    let mut rest = text(format)?;
    let mut out = String::new();
    while let Some((before, after)) = rest.split_once('%') {
        budget::spend(4);
        out.push_str(before);
        rest = after;
        if take_one(&mut rest, "%").is_some() {
            out.push('%');
            continue;
        }
        let mut named = None;
        if take_one(&mut rest, "(").is_some() {
            let (key, after) = rest.split_once(')').ok_or("a '%(' in the format is not closed")?;
            let found = item(super::mapping(values)?.into(), key.into())?;
            named = Some(found.ok_or_else(|| format!("the format needs the key '{}'", shorten(key)))?);
            (rest, unused) = (after, [].iter());
        }
        let mut next = || named.take().or_else(|| unused.next().copied()).ok_or("too few values for the format");
        let spec = parse_spec(&mut rest, || integer(next()?))?;
        out.push_str(&convert(arena, spec, next()?, matches!(format, Value::Markup(_)))?);
        budget::allow_output(out.len());
    }
    // Python lets anything with items stand for a mapping, and a mapping may go unused.
    let may_go_unused = matches!(values, Value::Dict(_) | Value::List(_) | Value::Range(_) | Value::Bytes(_));
    if unused.next().is_some() && !may_go_unused && !values.is_undefined() {
        return Err("too many values for the format".into());
    }
    Ok(like(format, arena.text(&(out + rest))))
}

fn parse_spec(rest: &mut &str, mut next_number: impl FnMut() -> Outcome<i64>) -> Outcome<Spec> {
    let flags: String = std::iter::from_fn(|| take_one(rest, "-+ #0")).collect();
    let mut amount = |rest: &mut &str| match take_one(rest, "*") {
        Some(_) => next_number(),
        None => Ok(take_number(rest).unwrap_or(0) as i64),
    };
    let width = amount(rest)?;
    let precision = take_one(rest, ".").map(|_| amount(rest)).transpose()?.map(|digits| digits.max(0) as usize);
    take_one(rest, "hlL");
    let kind = take_one(rest, "sracdiuoxXeEfFgG").ok_or("a '%' in the format is not followed by a known letter")?;
    let left = flags.contains('-') || width < 0;
    let zeros = flags.contains('0') && !left && !"srac".contains(kind);
    Ok(Spec {
        fill: zeros.then_some('0'),
        align: Some(if left {
            '<'
        } else if zeros {
            '='
        } else {
            '>'
        }),
        sign: "+ ".chars().find(|&sign| flags.contains(sign)),
        alternate: flags.contains('#'),
        width: width.unsigned_abs() as usize,
        grouping: None,
        precision,
        kind: Some(kind),
    })
}

fn convert<'a>(arena: &'a Arena, spec: Spec, value: Value<'a>, escapes: bool) -> Outcome<String> {
    let repr = || if escapes { escape_html(&format!("{value:?}")) } else { format!("{value:?}") };
    Ok(match spec.kind.unwrap_or('s') {
        's' => spec.text(if escapes { escape(arena, value)? } else { str_of(arena, value)? }),
        'r' => spec.text(&repr()),
        'a' => spec.text(&ascii_only(&repr())),
        'c' => spec.pad("", &character(value)?.to_string(), '>'),
        kind @ ('d' | 'i' | 'u' | 'o' | 'x' | 'X') => {
            let whole = if value.is_number() && "diu".contains(kind) { int_of(arena, value)? } else { Some(value) };
            let whole = whole.and_then(Value::as_big);
            spec.integer(&whole.ok_or_else(|| wrong_type(&format!("an integer for %{kind}"), value))?)
        }
        _ => spec.float(number(value)?),
    })
}

pub fn character(value: Value<'_>) -> Outcome<char> {
    let found = match value.as_str() {
        Some(text) => text.parse().ok(),
        None => value.as_int().and_then(|code| char::from_u32(code.try_into().ok()?)),
    };
    found.ok_or_else(|| wrong_type("one character", value))
}
