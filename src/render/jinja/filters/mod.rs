//! Filters and tests by name. Each file has a table of Jinja's, of Salt's, or both.

mod combine;
mod data;
pub mod encodings;
mod host;
mod html;
pub mod network;
mod numbers;
mod patterns;
mod predicates;
mod pretty;
mod query;
mod random;
mod sequences;
mod serialize;
mod text;

use std::sync::LazyLock;

use foldhash::HashMap;

pub use host::OF_PYTHON;
pub use pretty::pprint_indented;
pub use random::lipsum;
pub use text::wrap;

use super::run::Engine;
use super::{Args, Outcome};
use crate::model::text::{shorten, suggestion};
use crate::model::{Value, budget};

/// A test is a filter that gives a boolean.
pub type Filter = for<'a> fn(&Engine<'a, '_>, Value<'a>, &Args<'a>) -> Outcome<Value<'a>>;
/// Names, with spaces between those that share a filter.
type Table = &'static [(&'static str, Filter)];

const JINJA_FILTERS: &[Table] =
    &[html::JINJA, numbers::JINJA, pretty::JINJA, random::JINJA, sequences::JINJA, serialize::JINJA, text::JINJA];
const SALT_FILTERS: &[Table] = &[
    combine::SALT,
    data::SALT,
    encodings::SALT,
    network::SALT,
    numbers::SALT,
    host::SALT,
    patterns::SALT,
    pretty::SALT,
    query::SALT,
    random::SALT,
    serialize::SALT,
    text::SALT,
];

/// Those of Salt's that even its plain environments have, through `SerializerExtension`.
const OF_SERIALIZER: &str = "yaml json xml python load_yaml load_json load_text dict_to_sls_yaml_params combinations \
    combinations_with_replacement compress permutations product zip zip_longest";

/// By whether they are tests, then by whether Salt's are laid over Jinja's.
static KNOWN: LazyLock<[[HashMap<&str, Filter>; 2]; 2]> = LazyLock::new(|| {
    let index = |tables: &[Table]| {
        let entries = tables.iter().flat_map(|table| table.iter());
        entries.flat_map(|&(names, filter)| names.split(' ').map(move |name| (name, filter))).collect()
    };
    [
        [index(JINJA_FILTERS), index(&[JINJA_FILTERS, SALT_FILTERS].concat())],
        [index(&[predicates::JINJA]), index(&[predicates::JINJA, predicates::SALT])],
    ]
});

pub fn find(name: &str, is_test: bool, with_salt: bool) -> Outcome<Filter> {
    lookup(name, is_test, with_salt).ok_or_else(|| {
        let kind = if is_test { "test" } else { "filter" };
        let near = suggestion(name, names(is_test, with_salt));
        format!("unknown {kind} '{}'{near}", shorten(name))
    })
}

fn lookup(name: &str, is_test: bool, with_salt: bool) -> Option<Filter> {
    let [of_jinja, of_both] = &KNOWN[usize::from(is_test)];
    let is_salts = with_salt || OF_SERIALIZER.split(' ').any(|own| own == name);
    (if is_salts { of_both } else { of_jinja }).get(name).copied()
}

pub fn names(is_test: bool, with_salt: bool) -> Vec<&'static str> {
    budget::spend(1000);
    let mut names: Vec<_> = KNOWN[usize::from(is_test)][usize::from(with_salt)].keys().copied().collect();
    names.sort_unstable();
    names
}

/// For a filter that takes no arguments.
fn bare<'a, T: Into<Value<'a>>>(name: &str, args: &Args<'a>, result: T) -> Outcome<Value<'a>> {
    args.exactly(name, []).map(|_| result.into())
}
