//! Takes typed values out of the options, collecting every fault with its file and line.

use std::cell::RefCell;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use foldhash::HashSet;

use super::interpreter::{Choice, PACKAGES};
use super::places::Places;
use super::{Diagnostic, Severity, diagnostic};
use crate::model::text::{WITHOUT_PYTHON, sanitize, suggestion};
use crate::model::{Dict, Value};

/// What a [`Reader`] has come upon so far.
#[derive(Default)]
pub struct Findings {
    pub diagnostics: Vec<Diagnostic>,
    /// What Salt can do and saltern cannot. These stop the start even within [`Reader::or_do_without`].
    pub unsupported: Vec<Diagnostic>,
    /// Wrong values with which it is neither wrong nor unsafe to go on. They are warnings, unless there is an error.
    pub lapses: Vec<Diagnostic>,
    /// The options whose values have been asked for.
    pub read: HashSet<String>,
}

impl Findings {
    /// All of them, in the order of `files` and their lines.
    pub fn finish(self, files: &[PathBuf]) -> Vec<Diagnostic> {
        let mut all = [self.diagnostics, self.unsupported].concat();
        // A refused configuration shows no warnings, and its operator should get to mend everything in one go.
        let is_refused = all.iter().any(|diagnostic| diagnostic.severity == Severity::Error);
        let severity = if is_refused { Severity::Error } else { Severity::Warning };
        all.extend(self.lapses.into_iter().map(|lapse| Diagnostic { severity, ..lapse }));
        diagnostic::sort(&mut all, files);
        all
    }
}

/// After a fault a method returns a stand-in, so that reading goes on and all faults are reported.
/// Messages never repeat a value, which may be a password.
#[derive(Clone, Copy)]
pub struct Reader<'a, 'r> {
    pub options: &'a Dict<'a>,
    /// Put before a name in messages, for options that are nested in another.
    pub prefix: &'r str,
    pub places: &'r Places,
    pub findings: &'r RefCell<Findings>,
    pub python: &'r Choice,
}

impl<'a, 'r> Reader<'a, 'r> {
    /// A reader for options within one of these. `prefix` starts with that option's name and a colon.
    pub fn nested<'n>(&self, prefix: &'n str, options: &'a Dict<'a>) -> Reader<'a, 'n>
    where
        'r: 'n,
    {
        Reader { options, prefix, ..*self }
    }

    fn diagnostic(&self, severity: Severity, name: &str, problem: impl Display) -> Diagnostic {
        let option = format!("{}{name}", self.prefix);
        let mut location = self.places.of(&option).cloned();
        if let Some(location) = &mut location {
            location.path = sanitize(&location.path).into_owned();
        }
        Diagnostic { severity, location, message: sanitize(&format!("{option} {problem}")).into_owned() }
    }

    pub fn refuse(&self, name: &str, problem: impl Display) {
        self.findings.borrow_mut().diagnostics.push(self.diagnostic(Severity::Error, name, problem));
    }

    /// For what works in Salt.
    pub fn lacks_support(&self, name: &str, problem: impl Display) {
        self.findings.borrow_mut().unsupported.push(self.diagnostic(Severity::Error, name, problem));
    }

    pub fn has_python(&self) -> bool {
        self.python.interpreter().is_some()
    }

    /// For what cannot work without Python. Going on would lose its work, so that takes `saltern: python: false`.
    pub fn lacks_python(&self, name: &str, outcome: &str) {
        match self.python {
            Choice::Forbidden => self.warn(name, format!("{WITHOUT_PYTHON}{outcome}")),
            _ => self.lacks_support(
                name,
                format!(
                    "needs a Python with Salt, and there is none in {PACKAGES} nor a salt-master on the path. \
                     Name one with `saltern: python`, or set that to false to run without this"
                ),
            ),
        }
    }

    /// For a part that Salt's master runs without when its settings are faulty. Its faults are then warnings that end
    /// with the sentence `outcome`, and the result is `None`.
    pub fn or_do_without<T>(&self, outcome: &str, read: impl FnOnce() -> T) -> Option<T> {
        let earlier = self.findings.borrow().diagnostics.len();
        let part = read();
        let Findings { diagnostics, lapses, .. } = &mut *self.findings.borrow_mut();
        let faults = diagnostics.extract_if(earlier.., |found| found.severity == Severity::Error);
        let known = lapses.len();
        lapses.extend(faults.map(|fault| {
            let stop = if fault.message.ends_with(['?', '.']) { "" } else { "." };
            Diagnostic { message: format!("{}{stop} {outcome}", fault.message), ..fault }
        }));
        (lapses.len() == known).then_some(part)
    }

    pub fn warn(&self, name: &str, problem: impl Display) {
        self.findings.borrow_mut().diagnostics.push(self.diagnostic(Severity::Warning, name, problem));
    }

    /// For a wrong value that does not stop the start. `outcome` is a sentence on what happens instead.
    pub fn tolerate(&self, name: &str, expected: &str, outcome: &str) {
        let lapse = self.diagnostic(Severity::Warning, name, format!("must be {expected}. {outcome}"));
        self.findings.borrow_mut().lapses.push(lapse);
    }

    /// For what is not wrong, but not as in Salt either.
    pub fn note(&self, name: &str, difference: impl Display) {
        self.findings.borrow_mut().diagnostics.push(self.diagnostic(Severity::Note, name, difference));
    }

    pub fn has_read(&self, name: &str) -> bool {
        self.findings.borrow().read.contains(name)
    }

    /// Refuses every key that is not among `known`.
    pub fn allow_only(&self, known: &[&str]) {
        for name in self.options.keys().map(|key| key.to_string()).filter(|name| !known.contains(&name.as_str())) {
            // A value that has slipped into its key may be a password.
            match name.split_once([':', '=', ' ']) {
                Some((key, _)) if known.contains(&key) => self.refuse(key, "needs ': ' before its value"),
                Some((key, _)) => self.refuse(key, format!("is not a supported option{}", suggestion(key, known))),
                None => self.refuse(&name, format!("is not a supported option{}", suggestion(&name, known))),
            }
        }
    }

    /// Like [`Reader::allow_only`], where Salt passes over other keys.
    pub fn heed_only(&self, known: &[&str]) {
        self.or_do_without("As in Salt, it has no effect", || self.allow_only(known));
    }

    pub fn value(&self, name: &str) -> Value<'a> {
        if self.prefix.is_empty() {
            self.findings.borrow_mut().read.insert(name.to_owned());
        }
        self.options.field(name).unwrap_or(Value::None)
    }

    pub fn expected<T: Default>(&self, name: &str, what: &str) -> T {
        self.refuse(name, format!("must be {what}"));
        T::default()
    }

    /// Salt takes any text as true, which is surely not meant by `'false'`.
    pub fn flag(&self, name: &str) -> bool {
        const NEGATIVE: [&str; 9] = ["false", "no", "n", "off", "0", "none", "null", "disable", "disabled"];
        match self.value(name) {
            Value::Str(text) if NEGATIVE.contains(&text.trim().to_lowercase().as_str()) => {
                self.expected(name, "true or false")
            }
            _ => self.loose_flag(name),
        }
    }

    /// For an option that guards nothing and changes no data.
    pub fn loose_flag(&self, name: &str) -> bool {
        let value = self.value(name);
        if !matches!(value, Value::None | Value::Bool(_) | Value::Int(0 | 1)) {
            self.tolerate(name, "true or false", &format!("It counts as {}", value.is_truthy()));
        }
        value.is_truthy()
    }

    /// For an option that admits minions. Salt turns those on for `true` alone, not even for 1.
    pub fn strict_flag(&self, name: &str) -> bool {
        let value = self.value(name);
        let is_on = matches!(value, Value::Bool(true));
        if value.is_truthy() && !is_on {
            self.tolerate(name, "true or false", "It counts as false, as in Salt");
        }
        is_on
    }

    pub fn number<T: TryFrom<i64> + PartialOrd + Display + Default>(&self, name: &str, range: RangeInclusive<T>) -> T {
        let number = match self.value(name) {
            Value::Int(number) => Some(number),
            Value::Float(number) if number.fract() == 0.0 => Some(number as i64),
            Value::Str(text) => text.parse().ok(),
            _ => None,
        };
        let number = number.and_then(|number| T::try_from(number).ok()).filter(|number| range.contains(number));
        number.unwrap_or_else(|| {
            self.expected(name, &format!("a whole number from {} to {}", range.start(), range.end()))
        })
    }

    pub fn seconds(&self, name: &str) -> Duration {
        const TEN_YEARS: f64 = 3.2e8;
        let value = self.value(name);
        let seconds = value.as_float().or_else(|| value.as_str()?.parse().ok());
        match seconds.filter(|seconds| (0.0..=TEN_YEARS).contains(seconds)) {
            Some(seconds) => Duration::from_secs_f64(seconds),
            None => self.expected(name, "a number of seconds"),
        }
    }

    /// Numbers count, since YAML makes one of a branch such as `2024`. Empty text is no text.
    pub fn optional_text(&self, name: &str) -> Option<String> {
        match self.value(name) {
            Value::None | Value::Str("") | Value::Bool(false) => None,
            value => as_text(value).or_else(|| self.expected(name, "text")),
        }
    }

    pub fn text(&self, name: &str) -> String {
        as_text(self.value(name)).filter(|text| !text.is_empty()).unwrap_or_else(|| self.expected(name, "text"))
    }

    pub fn choice(&self, name: &str, choices: &[&'static str]) -> &'static str {
        self.chosen(name, choices).unwrap_or_else(|| self.expected(name, &format!("one of {}", choices.join(", "))))
    }

    /// For an option that guards nothing and changes no data.
    pub fn loose_choice(&self, name: &str, choices: &[&'static str], otherwise: &'static str) -> &'static str {
        self.chosen(name, choices).unwrap_or_else(|| {
            self.tolerate(name, &format!("one of {}", choices.join(", ")), &format!("It counts as {otherwise}"));
            otherwise
        })
    }

    fn chosen(&self, name: &str, choices: &[&'static str]) -> Option<&'static str> {
        let text = self.value(name).to_string();
        choices.iter().find(|choice| choice.eq_ignore_ascii_case(&text)).copied()
    }

    /// A list of texts, or a single one.
    pub fn texts(&self, name: &str) -> Vec<String> {
        as_texts(self.value(name)).unwrap_or_else(|| self.expected(name, "a list of texts"))
    }

    /// A mapping, or Salt's other spelling of one: a list of one-key mappings and bare keys.
    pub fn entries(&self, name: &str) -> Vec<(String, Value<'a>)> {
        as_entries(self.value(name)).unwrap_or_else(|| self.expected(name, "a mapping"))
    }
}

fn as_text(value: Value<'_>) -> Option<String> {
    matches!(value, Value::Str(_) | Value::Int(_) | Value::Big(_) | Value::Float(_)).then(|| value.to_string())
}

pub fn as_texts(value: Value<'_>) -> Option<Vec<String>> {
    match value {
        Value::None => Some(Vec::new()),
        Value::List(list) => list.iter().map(as_text).collect(),
        single => as_text(single).map(|text| vec![text]),
    }
}

pub fn as_entries(value: Value<'_>) -> Option<Vec<(String, Value<'_>)>> {
    match value {
        Value::None => Some(Vec::new()),
        Value::Dict(dict) => Some(dict.iter().map(|(key, value)| (key.to_string(), value)).collect()),
        Value::List(list) => {
            let of_item = |item| as_text(item).map(|key| vec![(key, Value::None)]).or_else(|| as_entries(item));
            Some(list.iter().map(of_item).collect::<Option<Vec<_>>>()?.concat())
        }
        _ => None,
    }
}
