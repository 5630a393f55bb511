//! What `master check` can tell of orchestrations without running one: which of their lines need Python.

use super::states;
use crate::automation::runners;
use crate::inspect::check::Findings;
use crate::inspect::mentions;
use crate::model::Arena;
use crate::python::Kind;
use crate::render::jinja::SourceFile;
use crate::sls::Evaluator;
use crate::sls::own_sls::Source;
use crate::store::pillar_errors::Place;

/// Nothing marks an SLS as an orchestration, so each one in `base` that has a `salt.*` state counts as one.
pub fn check(evaluator: &Evaluator, findings: &mut Findings) {
    let mut mentioned = Vec::new();
    let mut look = |file: SourceFile<'_>, origin: Option<&str>| {
        let declared =
            Vec::from_iter((1..).zip(file.text.lines()).filter_map(|(line, text)| Some((line, state_in(text)?))));
        if !declared.iter().any(|(_, state)| state.starts_with("salt.")) {
            return;
        }
        mentioned.extend(mentions::in_file(evaluator, file, origin, None));
        let place = |line| Place { path: Some(file.name.into()), line: Some(line), source: origin.map(str::to_owned) };
        for (line, state) in declared {
            let runner = runner_of(file.text, line).filter(|_| state == "salt.runner");
            let is_foreign = |name: &&str| {
                runners::named(name).is_err() || evaluator.python.site().file_of(Kind::Runner, name).is_some()
            };
            let what = match runner.filter(is_foreign) {
                Some(name) => format!("runner {name}"),
                None if states::named(state).is_err() => format!("state {state}"),
                None => continue,
            };
            mentioned.push(mentions::report(&evaluator.config, place(line), &what));
        }
    };
    // A file that cannot be read is reported when it is run.
    for name in evaluator.own_sls_matching(&Arena::default(), "base", "*").unwrap_or_default() {
        _ = evaluator.review_own(&Arena::default(), Source::Sls(&name), "base", &mut look);
    }
    mentions::add(findings, mentioned);
}

/// The function in an indented line such as `  cmd.run:`.
fn state_in(line: &str) -> Option<&str> {
    function_name(line.strip_prefix(' ')?.trim().trim_end_matches(':'))
}

/// The `name` of the state that is declared on `line`, or else its ID.
fn runner_of(text: &str, line: u32) -> Option<&str> {
    let mut arguments =
        text.lines().skip(line as usize).take_while(|text| text.is_empty() || text.starts_with([' ', '{', '#']));
    let named = arguments.find_map(|text| text.trim().strip_prefix("- name:"));
    let id = || text.lines().take(line as usize).filter(|text| text.starts_with(char::is_alphabetic)).last();
    function_name(named.or_else(id)?.trim_matches([' ', ':', '\'', '"']))
}

fn function_name(text: &str) -> Option<&str> {
    let is_word =
        |word: &str| word.starts_with(char::is_lowercase) && word.chars().all(|c| c.is_alphanumeric() || c == '_');
    text.split_once('.').is_some_and(|(module, function)| is_word(module) && is_word(function)).then_some(text)
}
