//! What comparing with Salt cannot check: limits, places, messages and the cache.

use std::time::UNIX_EPOCH;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::model::budget::Budget;
use crate::util::metrics::{CACHE_HITS, CACHE_MISSES};

const BUDGET: Budget = Budget { steps: 500_000, memory_bytes: 16 << 20, output_bytes: 1 << 20, ..Budget::UNLIMITED };
const FILES: [(&str, &str); 5] = [
    ("lib", "{% set port = 1 %}\n{% macro site(name) %}\n{{ name }}:\n  tls: {{ 1 // name | length }}\n{% endmacro %}"),
    ("outer", "\n\n{% from 'lib' import site %}{{ site('') }}"),
    ("data", "a: [1]\n1: {b: ~}\n"),
    ("broken", "a: 1\n{# two\nlines #}\nb: *nope\n"),
    ("again", "{% include 'again' %}"),
];

struct Files;

impl<'a> TemplateHost<'a> for Files {
    fn load(&self, path: &RelPath) -> Result<Option<SourceFile<'a>>, String> {
        Ok(FILES.iter().find(|(name, _)| *name == path.as_str()).map(|&(name, text)| SourceFile { name, text }))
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

fn show(place: Place<'_>) -> String {
    format!("{}:{}", place.file.name, place.line)
}

/// What `inspect` makes of the output, or the chain, place and cause of the error.
fn run(templates: &Templates, text: &str, salt_extensions: bool, inspect: fn(Output<'_>) -> String) -> String {
    let work = || {
        let arena = Arena::default();
        let grains = arena.dict([("os_family", "{{ 6 * 7 }}".into())]);
        let file = SourceFile { name: "main", text };
        let variables = arena.dict([("grains", grains.into())]);
        let options = Options { syntax: &Syntax::default(), strict: true, salt_extensions };
        let outcome = BUDGET.run(|| render(&arena, templates, &Files, file, &options, variables)).unwrap();
        outcome.map_or_else(
            |error| {
                Vec::from_iter(error.chain.into_iter().chain([error.place]).map(show)).join(" ") + " " + &error.cause
            },
            inspect,
        )
    };
    std::thread::scope(|scope| {
        std::thread::Builder::new().stack_size(budget::STACK_BYTES).spawn_scoped(scope, work).unwrap().join().unwrap()
    })
}

fn text_of(template: &str) -> String {
    run(&Templates::new(0, 0), template, true, |output| output.text.into())
}

#[test]
fn rule_25_runaway_templates_end_at_a_named_limit() {
    let steps = "render_steps";
    let memory = "render_memory_bytes";
    let output = "render_output_bytes";
    let depth = "1500 levels";
    let cases = [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", steps),
        ("{% set l = [1] %}{% for a in l %}{% do l.append(a) %}{% endfor %}", steps),
        ("{{ range(50) | permutations | list }}", "saltern: render_"),
        ("{{ '10.0.0.0/8' | network_hosts }}", memory),
        ("{{ [1] * 10**10 }}", memory),
        ("{{ [1] | batch(10**12, 0) | list }}", memory),
        ("{{ [1] | slice(10**12) | list }}", memory),
        ("{{ [1] | product(repeat=10**12) | list }}", memory),
        ("{{ 'a' * 10**10 }}", output),
        ("{{ 'a'.center(10**10) }}", output),
        ("{{ '%9999999999d' % 1 }}", output),
        ("{{ '{:.9999999999f}'.format(1.0) }}", output),
        ("{{ '{:09999999999,}'.format(1) }}", output),
        ("{{ 'a\nb' | indent(10**10) }}", output),
        ("{{ [[1]] | tojson(10**10) }}", output),
        ("{{ ('a' * 9999) | replace('', 'b' * 9999) }}", output),
        ("{{ ('a' * 9999) | regex_replace('', 'b' * 9999) }}", "saltern: render_"),
        ("{{ (10**10) | random_str }}", output),
        ("{{ lipsum(10**10) }}", "saltern: render_"),
        ("{% for a in range(99999) %}twenty letters of it{% endfor %}", output),
        (
            "{% set n = namespace(v=1) %}{% for a in range(99) %}{% set n.v = [n.v, n.v] %}{% endfor %}{{ n.v }}",
            "render_",
        ),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", depth),
        ("{% for a in [1] recursive %}{{ loop([1]) }}{% endfor %}", depth),
        ("{% block a %}{{ self.a() }}{% endblock %}", depth),
        ("{% include 'again' %}", depth),
        ("{% set l = [] %}{% do l.append(l) %}{{ l | yaml }}", depth),
        (&format!("{{{{ {}1{} }}}}", "(".repeat(5000), ")".repeat(5000)), depth),
        (&"{% if 1 %}".repeat(5000), depth),
        (&format!("{{{{ 1{} }}}}", "+1".repeat(5000)), "500 levels"),
        ("{{ 9 ** (9 ** 9) }}", "4300 digits"),
        ("{{ range(10**9) }}", "100000 items"),
    ];
    for (template, limit) in cases {
        let outcome = text_of(template);
        assert!(outcome.contains(limit), "{template:.100}: {outcome:.400}");
    }
}

#[test]
fn rule_25_templates_reach_only_what_is_listed() {
    assert_eq!(text_of("{{ grains.os_family }} {{ salt.test.echo([1] | select) }}"), "{{ 6 * 7 }} [1]");
    let cases = [
        ("{{ ''.__class__ }}", "has no attribute '__class__'"),
        ("{{ '{0.__class__}'.format(1) }}", "has no attribute '__class__'"),
        ("{{ {} | method_call('__init__') }}", "cannot call '__init__'"),
        ("{{ salt['cmd.run']('true') }}", "'cmd.run' is not available"),
        ("{{ 'lib' | list_files }}", "'list_files' is not supported"),
        ("{% include '/lib' ignore missing %}", "absolute path"),
        ("{% include 'a/../../lib' %}", "cannot find the file"),
    ];
    for (template, cause) in cases {
        assert!(text_of(template).contains(cause), "{template}: {}", text_of(template));
    }
}

#[test]
fn errors_name_the_line_the_way_there_and_a_near_spelling() {
    let cases = [
        ("\n{% include 'outer' %}", "main:2 outer:3 lib:4 division by zero"),
        ("#jinja2: {}\n{{ [1,\n  1 / 0] }}", "main:3 division by zero"),
        ("{% import_yaml 'broken' as d %}", "main:1 broken:4 invalid YAML"),
        ("\n{% if 1 %}\n\n", "main:2 this 'if' has no 'endif'"),
        ("{% set ports = 1 %}{{ prots }}", "main:1 'prots' is undefined; did you mean 'ports'?"),
        ("{{ grains.osfamily == 1 }}", "main:1 'dict object' has no attribute 'osfamily'; did you mean 'os_family'?"),
        ("{{ 'a'.statswith('a') }}", "main:1 'str object' has no attribute 'statswith'; did you mean 'startswith'?"),
        ("{{ salt['test.ehco']() }}", "main:1 the function 'test.ehco' is not available; did you mean 'test.echo'?"),
        ("{% from 'lib' import prot %}{{ prot }}", "main:1 lib does not export 'prot'; did you mean 'port'?"),
        ("{{ 1 | defualt }}", "main:1 unknown filter 'defualt'; did you mean 'default'?"),
        ("{{ 1 is defnied }}", "main:1 unknown test 'defnied'; did you mean 'defined'?"),
        ("{% import_yml 'a' as a %}", "main:1 unknown tag 'import_yml'; did you mean 'import_yaml'?"),
    ];
    for (template, expected) in cases {
        assert!(text_of(template).starts_with(expected), "{template}: {}", text_of(template));
    }
}

#[test]
fn each_line_of_output_leads_back_to_the_line_that_was_written() {
    let template = "#jinja2: {}\n{% from 'lib' import site -%}\n{% for n in 'ab' -%}\n{{ n }}: 1\n{% endfor -%}\n\
                    c:{{ site('x') | indent(2) }}d: {{ 'one\n  two' }}\n{% include 'data' %}\ne: 1\n";
    let places = run(&Templates::new(0, 0), template, true, |output| {
        let starts = output.text.match_indices([':', 'w']).map(|(at, _)| show(output.place_of(at)));
        Vec::from_iter(starts).join(" ")
    });
    assert_eq!(places, "main:4 main:4 main:6 lib:3 lib:4 main:6 main:6 data:1 data:2 data:2 main:9");
}

#[test]
fn cached_templates_and_data_are_not_changed_by_a_render() {
    let templates = Templates { parsed: Cache::new("templates_under_test", 1 << 20), ..Templates::new(0, 1 << 20) };
    let template = "{% import_yaml 'data' as d %}{% do d.a.append(2) %}{{ d }}";
    for _ in 0..2 {
        assert_eq!(run(&templates, template, true, |output| output.text.into()), "{'a': [1, 2], 1: {'b': None}}");
    }
    assert_eq!([&CACHE_MISSES, &CACHE_HITS].map(|counter| counter.of(&["templates_under_test"]).get()), [2, 2]);
    let salts = "{{ 'a' | md5 | length }}";
    assert_eq!(run(&templates, salts, true, |output| output.text.into()), "32");
    assert_eq!(run(&templates, salts, false, |output| output.text.into()), "main:1 unknown filter 'md5'");
}

#[test]
fn without_salts_extensions_the_filters_are_jinjas() {
    let template = "{{ ['a', 'A'] | unique | list }} {{ ['a', 'B'] | max }} {{ {'b': 1, 'a': 2} | tojson }} \
                    {{ __salt__['test.echo'](salt is defined) }}\n";
    let text = run(&Templates::new(0, 0), template, false, |output| output.text.into());
    assert_eq!(text, r#"['a'] B {"a": 2, "b": 1} False"#);
}

const WORDS: &str = "{{ }} {% %} {# #} - + ( ) [ ] { } , . : | = * ** ~ ' \" \\ \n \r é 0 1 1.5 0x 1e _ a loop \
                     if else endif for in endfor set endset macro endmacro call raw endraw block is not none";
const VALUES: &str = "none true 0 -1 2 9223372036854775807 (-9223372036854775807-1) 10**30 1.5 1e308*10 '' 'é🧂' '%' \
                      '{' '\\\\' 'a.0' '::/127' '[*].a' [] [1,'é',[]] {} {'a':{1:none}} (1,) range(3) 'é'.encode() nope";

fn one_of(words: &'static str) -> impl Strategy<Value = &'static str> {
    proptest::sample::select(words.split(' ').collect::<Vec<_>>())
}

fn is_sound(template: &str) -> bool {
    !text_of(template).contains("internal error")
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn no_text_makes_the_parser_panic(words in proptest::collection::vec(one_of(WORDS), 0..12), start in one_of("{{ {% a")) {
        for template in [[start, &words.concat()].concat(), [start, &words.join(" "), "%}"].join(" ")] {
            prop_assert!(is_sound(&template), "{}", template);
        }
    }

    #[test]
    fn no_value_makes_a_filter_or_method_panic(
        filter in proptest::sample::select(filters::names(false, true)),
        method in any::<proptest::sample::Index>(),
        value in one_of(VALUES),
        arguments in proptest::collection::vec(one_of(VALUES), 0..3),
    ) {
        let arena = Arena::default();
        let owners = ["".into(), arena.list([Value::None]), arena.empty_dict().into(), Value::Int(0)];
        let methods: Vec<_> = owners.into_iter().flat_map(python::method_names).flatten().collect();
        let method = method.get(&methods);
        let arguments = arguments.join(",");
        for template in [format!("({value}) | {filter}({arguments})"), format!("({value}).{method}({arguments})")] {
            prop_assert!(is_sound(&["{{", &template, "}}"].join(" ")), "{}", template);
        }
    }
}
