//! The methods of `bytes`, and encodings.

use num_bigint::{BigInt, Sign};

use super::{count, flag, strings, text, wrong_type};
use crate::model::argument::given;
use crate::model::text::{hex, shorten};
use crate::model::{Arena, Value, budget, print};
use crate::render::jinja::run::Engine;
use crate::render::jinja::{Args, Outcome};

/// Bytes that `str` would take for letters or spaces stand in a private range, so its methods serve here too.
const STAND_INS: u32 = 0xe000;

#[derive(Clone, Copy, PartialEq)]
enum Encoding {
    Utf8,
    Ascii,
    Latin1,
    /// Little-endian, and whether it starts with a byte order mark.
    Utf16(bool),
}

pub fn call<'a>(engine: &Engine<'a, '_>, own: &'a [u8], name: &str, args: &Args<'a>) -> Outcome<Value<'a>> {
    let arena = engine.arena;
    budget::spend(own.len() / 8);
    match name {
        "decode" => {
            let [encoding, errors] = args.bind(name, ["encoding", "errors"], 0)?;
            decode(own, encoding, errors).map(|text| arena.str(text))
        }
        "hex" => {
            let separator = args.bind(name, ["sep"], 0)?[0].map_or(Ok(""), text)?;
            super::join(arena, separator, own.chunks(1).map(|byte| Ok(hex(byte)))).map(Value::Str)
        }
        "isascii" => args.exactly(name, []).map(|_| own.is_ascii().into()),
        _ => {
            let mut args = args.clone();
            for value in args.positional.iter_mut().chain(args.named.iter_mut().map(|(_, value)| value)) {
                *value = to_stand_ins(arena, engine.exportable(*value)?)?;
            }
            let result = strings::call(engine, to_stand_ins(arena, Value::Bytes(own))?, name, &args)?;
            Ok(from_stand_ins(arena, result))
        }
    }
}

fn to_stand_ins<'a>(arena: &'a Arena, value: Value<'a>) -> Outcome<Value<'a>> {
    let _level = budget::descend();
    let stand_in = |&byte: &u8| match byte {
        0x1c..=0x1f | 0x80.. => char::from_u32(STAND_INS + u32::from(byte)),
        _ => Some(char::from(byte)),
    };
    Ok(match (value, value.as_items()) {
        (Value::Bytes(bytes), _) => arena.str(bytes.iter().filter_map(stand_in).collect::<String>()),
        (Value::Str(_) | Value::Markup(_), _) => return Err(wrong_type("bytes", value)),
        (_, Some(items)) => {
            arena.tuple(&items.into_iter().map(|item| to_stand_ins(arena, item)).collect::<Outcome<Vec<_>>>()?)
        }
        _ => value,
    })
}

fn from_stand_ins<'a>(arena: &'a Arena, value: Value<'a>) -> Value<'a> {
    match value {
        Value::Str(text) => Value::Bytes(arena.slice(&text.chars().map(|c| u32::from(c) as u8).collect::<Vec<_>>())),
        Value::List(list) => arena.list(list.iter().map(|item| from_stand_ins(arena, item))),
        Value::Tuple(items) => arena.tuple(&items.iter().map(|&item| from_stand_ins(arena, item)).collect::<Vec<_>>()),
        _ => value,
    }
}

impl Encoding {
    fn named(name: Option<Value<'_>>) -> Outcome<Self> {
        let name = given(name).map_or(Ok("utf-8"), text)?;
        Ok(match name.to_lowercase().replace(['-', '_'], "").as_str() {
            "utf8" => Encoding::Utf8,
            "ascii" | "usascii" => Encoding::Ascii,
            "latin1" | "latin" | "iso88591" => Encoding::Latin1,
            "utf16" => Encoding::Utf16(true),
            "utf16le" => Encoding::Utf16(false),
            _ => return Err(format!("the encoding '{}' is not supported", shorten(name))),
        })
    }
}

/// Python's `str.encode`.
pub fn encode<'a>(
    arena: &'a Arena,
    own: &'a str,
    encoding: Option<Value<'a>>,
    errors: Option<Value<'a>>,
) -> Outcome<Value<'a>> {
    let encoding = Encoding::named(encoding)?;
    let errors = errors.map_or(Ok("strict"), text)?;
    let last = match encoding {
        Encoding::Utf8 => return Ok(Value::Bytes(own.as_bytes())),
        Encoding::Utf16(marked) => {
            let units = marked.then_some(0xfeff).into_iter().chain(own.encode_utf16());
            return Ok(Value::Bytes(arena.slice(&units.flat_map(u16::to_le_bytes).collect::<Vec<_>>())));
        }
        Encoding::Ascii => '\x7f',
        Encoding::Latin1 => '\u{ff}',
    };
    let mut out = String::new();
    for c in own.chars() {
        match errors {
            _ if c <= last => out.push(c),
            "ignore" => {}
            "replace" => out.push('?'),
            "backslashreplace" => print::write_escaped(&mut out, c),
            "xmlcharrefreplace" => print::push(&mut out, format_args!("&#{};", u32::from(c))),
            _ => return Err("the text has a character that the encoding lacks".into()),
        }
    }
    Ok(from_stand_ins(arena, arena.str(out)))
}

fn decode(own: &[u8], encoding: Option<Value<'_>>, errors: Option<Value<'_>>) -> Outcome<String> {
    let encoding = Encoding::named(encoding)?;
    let errors = errors.map_or(Ok("strict"), text)?;
    let found: Vec<Option<char>> = match encoding {
        Encoding::Utf8 => (own.utf8_chunks())
            .flat_map(|chunk| chunk.valid().chars().map(Some).chain(chunk.invalid().first().map(|_| None)))
            .collect(),
        Encoding::Utf16(marked) => {
            let (units, rest) = own.strip_prefix(b"\xff\xfe").filter(|_| marked).unwrap_or(own).as_chunks();
            let chars = char::decode_utf16(units.iter().map(|&unit| u16::from_le_bytes(unit)));
            chars.map(Result::ok).chain(rest.iter().map(|_| None)).collect()
        }
        _ => own.iter().map(|&byte| (byte.is_ascii() || encoding == Encoding::Latin1).then_some(byte.into())).collect(),
    };
    match errors {
        "ignore" => Ok(found.into_iter().flatten().collect()),
        "replace" => Ok(found.into_iter().map(|c| c.unwrap_or(char::REPLACEMENT_CHARACTER)).collect()),
        _ => found.into_iter().collect::<Option<_>>().ok_or_else(|| "the bytes are not text in that encoding".into()),
    }
}

/// `int.to_bytes`
pub fn of_integer<'a>(arena: &'a Arena, number: &BigInt, args: &Args<'a>) -> Outcome<Value<'a>> {
    let [length, order, signed] = args.bind("to_bytes", ["length", "byteorder", "signed"], 0)?;
    let length = length.map_or(Ok(1), count)?;
    let negative = number.sign() == Sign::Minus;
    let signed = flag(signed)?;
    let mut bytes = if signed { number.to_signed_bytes_le() } else { number.magnitude().to_bytes_le() };
    if bytes.len() > length && number.sign() != Sign::NoSign || negative && !signed {
        return Err("the integer does not fit in those bytes".into());
    }
    budget::allow_output(length);
    bytes.resize(length, if negative { 0xff } else { 0 });
    match order.map_or(Ok("big"), text)? {
        "big" => bytes.reverse(),
        "little" => {}
        _ => return Err("the byte order must be 'big' or 'little'".into()),
    }
    Ok(Value::Bytes(arena.slice(&bytes)))
}
