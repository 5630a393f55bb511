//! Templates compile and run within their budget, and each error and line of output has a place in a file.
//!
//! What follows a NUL is the file that every other name loads. Each letter is a variable with an awkward value, so
//! that changing one byte tries another.

use std::sync::LazyLock;
use std::time::{SystemTime, UNIX_EPOCH};

use super::{BUDGET, cases, seed};
use crate::model::text::split_lines;
use crate::model::{Arena, Dict, RelPath, Value};
use crate::render::jinja::{self, Args, Options, Place, SourceFile, Syntax, TemplateHost, Templates};

const TEXTS: [&str; 10] = [
    "",
    "é🧂ß İ\n",
    "a b\r\n\tc",
    "%s %(a)5.2f",
    "{0[a]:é^9} {}",
    "a.0:b",
    "::/127",
    "10.0.0.1/30",
    "[*].a",
    "(a)|\\1",
];
const INTEGERS: [i64; 7] = [0, 1, -1, 3, 70, i64::MAX, i64::MIN];

static SYNTAXES: LazyLock<[Syntax; 2]> = LazyLock::new(|| {
    let mut trimming = Syntax::default();
    let flags = ["trim_blocks", "lstrip_blocks", "keep_trailing_newline"].map(|flag| (flag, Value::Bool(true)));
    for (key, value) in
        flags.into_iter().chain([("line_statement_prefix", "%".into()), ("line_comment_prefix", "##".into())])
    {
        trimming.set(key, value).unwrap();
    }
    [Syntax::default(), trimming]
});

struct Library<'a>(Option<SourceFile<'a>>);

impl<'a> TemplateHost<'a> for Library<'a> {
    fn load(&self, _: &RelPath) -> Result<Option<SourceFile<'a>>, String> {
        Ok(self.0)
    }

    fn function_names(&self) -> &[&'static str] {
        &["test.echo"]
    }

    fn call(&self, function: &str, args: Args<'a>) -> Result<Value<'a>, String> {
        Ok(args.exactly(function, ["text"])?[0])
    }

    fn lazy_global(&self, _: &str) -> Option<Value<'a>> {
        None
    }

    fn now(&self) -> SystemTime {
        UNIX_EPOCH
    }

    fn warn(&self, _: &str) {}
}

pub fn check(choice: usize, data: &[u8]) {
    let text = &*String::from_utf8_lossy(data);
    let (text, library) = text.split_once('\0').map_or((text, None), |(main, library)| (main, Some(library)));
    let file = SourceFile { name: "main", text };
    let library = library.map(|text| SourceFile { name: "library", text });
    let options = Options { syntax: &SYNTAXES[choice & 1], strict: choice & 2 == 0, salt_extensions: choice & 4 == 0 };
    let arena = Arena::default();
    let templates = Templates::new(1 << 20, 1 << 20);
    let variables = variables(&arena);
    match BUDGET.run(|| jinja::render(&arena, &templates, &Library(library), file, &options, variables)) {
        Ok(Ok(output)) => {
            let length = output.text.len();
            for at in [0, length / 2, length.saturating_sub(1)] {
                is_in_its_file(output.place_of(at));
            }
        }
        Ok(Err(error)) => {
            assert!(!error.cause.is_empty());
            error.chain.into_iter().take(3).chain([error.place]).for_each(is_in_its_file);
        }
        Err(abort) => panic!("an error has no place: {abort}"),
    }
}

fn is_in_its_file(place: Place<'_>) {
    assert!((1..=split_lines(place.file.text, true).count() + 1).contains(&(place.line as usize)), "{place:?}");
}

fn variables(arena: &Arena) -> &Dict<'_> {
    let nested = arena.dict([("a", arena.dict([(Value::Int(1), Value::None)]).into()), ("b", arena.list(["x"]))]);
    let endless = arena.new_list();
    endless.push(Value::List(endless));
    let others = [
        Value::None,
        Value::Bool(true),
        Value::Big("-1000000000000000000000000000000"),
        Value::Bytes(b"\xff\0a"),
        Value::Markup("<é>"),
        arena.list([Value::None; 0]),
        arena.list([3_i64, 1, 2]),
        arena.list(TEXTS),
        arena.list([1_i64.into(), "é".into(), arena.list([nested])]),
        arena.list([nested, nested]),
        arena.tuple(&[arena.tuple(&["a".into(), Value::Float(0.5)])]),
        arena.set([Value::Int(1), "a".into()]),
        arena.empty_dict().into(),
        nested.into(),
        Value::List(endless),
    ];
    let floats = [1.5, -0.0, 1e308, 5e-324, f64::INFINITY, f64::NAN].map(Value::Float);
    let values = TEXTS.map(Value::Str).into_iter().chain(INTEGERS.map(Value::Int)).chain(floats).chain(others);
    let variables = arena.empty_dict();
    for (name, value) in letters().zip(values) {
        variables.push_new(name.into(), value);
    }
    variables.push_new("grains".into(), nested.into());
    variables
}

/// The names of the variables.
fn letters() -> impl Iterator<Item = &'static str> + Clone {
    (0..38).map(|at| &"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKL"[at..=at])
}

pub fn seeds() -> Vec<Vec<u8>> {
    let library = "\0{% set v = [1] %}{% macro m(a=1) %}{{ a }}{% endmacro %}{% block b %}k: 1{% endblock %}";
    let templates = cases::texts().into_iter().filter(|text| cases::is_template(text));
    let loads_a_file = |text: &str| ["import", "include", "extends"].iter().any(|tag| text.contains(tag));
    let mut seeds: Vec<_> = templates
        .map(|text| seed(0, [text.as_str(), if loads_a_file(&text) { library } else { "" }].concat()))
        .collect();

    let mut names = letters().cycle().step_by(7);
    let mut call = |start: String| {
        for count in 0..3 {
            let arguments = Vec::from_iter(names.by_ref().take(count)).join(", ");
            seeds.push(seed(0, format!("{{{{ {start}({arguments}) }}}}")));
        }
    };
    for (is_test, joint) in [(false, "|"), (true, "is")] {
        let filters = jinja::filter_names(is_test, true).into_iter().zip(letters().cycle());
        for (filter, value) in filters {
            call(format!("{value} {joint} {filter}"));
        }
    }
    let arena = Arena::default();
    let mut owners: Vec<_> = variables(&arena).iter().collect();
    owners.dedup_by_key(|(_, value)| value.type_name());
    for (name, value) in owners {
        for method in jinja::python::method_names(value).concat().iter() {
            call(format!("{name}.{method}"));
        }
    }
    let operators = ["+", "-", "*", "/", "//", "%", "**", "~", "<", "==", "in"];
    seeds.extend(operators.map(|operator| seed(0, format!("{{{{ p {operator} m }}}}{{{{ b[l:p:m] {operator} n }}}}"))));
    seeds
}
