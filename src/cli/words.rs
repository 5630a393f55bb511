//! A function's arguments on the command line, typed as Salt types them.
//!
//! In Salt 3007: `salt.utils.args.parse_input`.

use crate::model::{Arena, Dict, Value};
use crate::yaml::{self, keyword};

/// The positional arguments, and those given as `NAME=VALUE`.
pub fn typed<'a>(arena: &'a Arena, words: &'a [String]) -> (Vec<Value<'a>>, &'a Dict<'a>) {
    let mut positional = Vec::new();
    let keywords = arena.empty_dict();
    for word in words {
        match keyword(word) {
            Some((name, value)) => _ = keywords.insert(name, yaml::argument(arena, value)),
            None => positional.push(yaml::argument(arena, word)),
        }
    }
    (positional, keywords)
}

/// As a job carries them: keyword arguments come last, in one map.
pub fn for_job<'a>(arena: &'a Arena, words: &'a [String], kept_as_text: &[String]) -> Value<'a> {
    let (positional, keywords) = typed(arena, words);
    for (name, text) in words.iter().filter_map(|word| keyword(word)) {
        if kept_as_text.iter().any(|kept| kept == name) {
            keywords.insert(name, text.into());
        }
    }
    let marked = arena.dict([("__kwarg__", Value::Bool(true))]);
    marked.update(keywords);
    arena.list(positional.into_iter().chain((!keywords.is_empty()).then_some(marked.into())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_are_typed_as_salt_types_them() {
        let words = ["1", "a==b", "test=True", "x y=1", "p={k: [1]}", "2x=1", "m=a\nb", "e="].map(String::from);
        // salt.utils.args.parse_input(words)
        let expected =
            r"[1, 'a==b', 'x y=1', '2x=1', 'm=a\nb', {'__kwarg__': True, 'test': True, 'p': {'k': [1]}, 'e': ''}]";
        assert_eq!(for_job(&Arena::default(), &words, &[]).to_string(), expected);
    }
}
