//! Filters that draw at random. With a seed they draw what Salt does.

use base64::Engine as _;

use super::{Table, bare, encodings};
use crate::model::argument::given;
use crate::model::{Value, budget};
use crate::render::jinja::python::strings::recase;
use crate::render::jinja::python::{self, count, flag, integer, str_of, text, truth, wrong_type};
use crate::render::jinja::run::Engine;
use crate::render::jinja::{Args, Outcome};

const WORDS: [&str; 12] =
    ["lorem", "ipsum", "dolor", "sit", "amet", "elit", "sed", "tempor", "magna", "enim", "minim", "nisi"];

pub const JINJA: Table = &[("random", |engine, value, args| {
    let items = population(engine, value)?;
    let chosen = Twister::unseeded()?.sample(items, 1).and_then(|mut chosen| chosen.pop());
    bare(
        "random",
        args,
        chosen.unwrap_or_else(|| engine.undefined_because("there is no random item: the list is empty")),
    )
})];

pub const SALT: Table = &[
    ("random_sample", |engine, value, args| {
        let ([size], [seed]) = args.split("random_sample", ["size"], ["seed"])?;
        sample(engine, population(engine, value)?, integer(size)?.try_into().unwrap_or(usize::MAX), seed)
    }),
    ("random_shuffle", |engine, value, args| {
        let items = population(engine, value)?;
        let size = items.len();
        sample(engine, items, size, args.bind("random_shuffle", ["seed"], 0)?[0])
    }),
    ("random_str", |engine, value, args| {
        let text = base64::prelude::BASE64_STANDARD.encode(random_bytes(count(value)?)?);
        bare("random_str", args, engine.arena.str(&text[..count(value)?]))
    }),
    ("random_hash rand_str", |engine, value, args| {
        let [algorithm] = args.bind("random_hash", ["hash_type"], 0)?;
        let number = Twister::unseeded()?.below(count(value)? as u64 + 1).to_string();
        let algorithm = if flag(algorithm)? { text(algorithm.into())? } else { "md5" };
        Ok(engine.arena.str(encodings::digest(algorithm, number.as_bytes())?))
    }),
    ("gen_mac", |engine, value, args| {
        let tail: String = random_bytes(3)?.iter().map(|byte| format!(":{byte:02X}")).collect();
        bare("gen_mac", args, engine.arena.str(str_of(engine.arena, value)?.to_owned() + &tail))
    }),
];

pub fn lipsum<'a>(engine: &Engine<'a, '_>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let [paragraphs, html, least, most] = args.bind("lipsum", ["n", "html", "min", "max"], 0)?;
    let least = least.map_or(Ok(20), count)?;
    let most = most.map_or(Ok(100), count)?;
    let html = html.map_or(Ok(true), truth)?;
    let mut twister = Twister::unseeded()?;
    let paragraphs = (0..paragraphs.map_or(Ok(5), count)?).map(|_| {
        let length = least + twister.below(most.saturating_sub(least).max(1) as u64) as usize;
        let words = (0..length).map(|_| Ok(WORDS[twister.below(WORDS.len() as u64) as usize]));
        let sentence = recase(python::join(engine.arena, " ", words)?, "capitalize");
        Ok(if html { format!("<p>{sentence}.</p>") } else { sentence + "." })
    });
    let text = python::join(engine.arena, if html { "\n" } else { "\n\n" }, paragraphs)?;
    Ok(if html { Value::Markup(text) } else { Value::Str(text) })
}

fn random_bytes(length: usize) -> Outcome<Vec<u8>> {
    budget::allow_output(length);
    budget::scan(length);
    let mut bytes = vec![0; length];
    bytes.chunks_mut(1 << 20).try_for_each(openssl::rand::rand_bytes).map_err(|error| error.to_string())?;
    Ok(bytes)
}

fn population<'a>(engine: &Engine<'a, '_>, value: Value<'a>) -> Outcome<Vec<Value<'a>>> {
    match value {
        Value::Dict(_) | Value::Set(_) | Value::View(_) | Value::Object(_) => Err(wrong_type("a list", value)),
        _ => engine.collect(value),
    }
}

fn sample<'a>(
    engine: &Engine<'a, '_>,
    items: Vec<Value<'a>>,
    size: usize,
    seed: Option<Value<'a>>,
) -> Outcome<Value<'a>> {
    let key = match given(seed) {
        None => random_bytes(32)?,
        // Salt seeds with a digest in hexadecimal, which Python joins to its own digest and reads as one integer.
        Some(seed) => {
            let seed = encodings::digest("sha512", python::binary(seed)?)?;
            seed.bytes().chain(openssl::sha::sha512(seed.as_bytes())).rev().collect()
        }
    };
    let chosen = Twister::new(&key).sample(items, size).ok_or("expected a size between zero and the list's length")?;
    Ok(engine.arena.list(chosen))
}

/// What seeding costs a render: the words of the generator's state.
const STATE_WORDS: usize = 624;

/// Python's `random.Random`: the Mersenne Twister, and Python's ways of drawing from it.
struct Twister(rand_mt::Mt);

impl Twister {
    fn unseeded() -> Outcome<Self> {
        Ok(Twister::new(&random_bytes(32)?))
    }

    fn new(key: &[u8]) -> Self {
        budget::spend(STATE_WORDS);
        Twister(rand_mt::Mt::new_with_key(key.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word))))
    }

    /// `limit` is above zero.
    fn below(&mut self, limit: u64) -> u64 {
        let bits = limit.ilog2() + 1;
        loop {
            budget::spend(1);
            let low = u64::from(self.0.next_u32() >> 32_u32.saturating_sub(bits));
            let drawn = if bits > 32 { low | u64::from(self.0.next_u32() >> (64 - bits)) << 32 } else { low };
            if drawn < limit {
                return drawn;
            }
        }
    }

    /// Python draws from a shrinking pool if the list is short, and otherwise draws again on a repeat.
    fn sample<'a>(&mut self, mut pool: Vec<Value<'a>>, size: usize) -> Option<Vec<Value<'a>>> {
        if size > pool.len() {
            return None;
        }
        let short = 21 + if size > 5 { 4_usize.pow((size * 3 - 1).ilog(4) + 1) } else { 0 };
        if pool.len() <= short {
            let draw = |_| {
                let index = self.below(pool.len() as u64) as usize;
                pool.swap_remove(index)
            };
            return Some((0..size).map(draw).collect());
        }
        let mut taken = foldhash::HashSet::default();
        let draws = std::iter::repeat_with(|| self.below(pool.len() as u64) as usize);
        Some(draws.filter(|&index| taken.insert(index)).take(size).map(|index| pool[index]).collect())
    }
}
