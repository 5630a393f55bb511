//! Makes `docs/options.md` from the tables of options and of limits, and holds `docs/limits.md` to the latter.

use std::collections::BTreeSet;

use super::limits::{Applies, DefaultValue, Limit, Limits, MAX_CORES, Unit};
use super::options::{Class, Entry, Group, Table};
use crate::model::{Arena, Value, json};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/options.md");
const INTRODUCTION: &str = "\
# Salt's options

<!-- Made from src/config/options.yaml and limits.rs by `UPDATE_DOCS=1 cargo test reference`. -->

Every option of Salt 3006 to 3008 is in one of four classes. One that is set to its default draws no message. Our own
options are in [configuration](configuration.md#our-options).
";
const CLASSES: [(Class, &str); 4] = [
    (Class::Supported, "They do what they do in Salt. Where a group says otherwise, `master check` gives a note."),
    (
        Class::Harmless,
        "They have no effect, and nothing is lost. Where that may surprise, `master check` gives a note.",
    ),
    (
        Class::Ignored,
        "They belong to features that saltern lacks. Each draws a warning, in `master check` and the log.",
    ),
    (Class::Refused, "They stop the start: going on would open access or serve wrong data."),
];

fn page(table: &Table<'_>) -> String {
    let mut page = INTRODUCTION.to_owned();
    for (class, meaning) in CLASSES {
        page += &format!("\n## {class:?}\n\n{meaning}\n");
        page.extend(table.groups.iter().filter(|group| group.class == class).map(section));
    }
    page +=
        "\n## Limits\n\nThese are ours, and go under `saltern:`. [Limits](limits.md) says what each one bounds.\n\n";
    page += "| Option | Default | A change needs |\n|---|---|---|\n";
    for limit in Limits::TABLE {
        let step = if limit.applies == Applies::Restart { "A restart" } else { "A reload" };
        page += &format!("| `{}` | {} | {step} |\n", limit.name, default_in_words(limit));
    }
    page
}

fn default_in_words(limit: &Limit) -> String {
    let number = match limit.default {
        DefaultValue::PerCore(least) => return format!("One for each core, from {least} to {MAX_CORES}"),
        DefaultValue::Fixed(number) => number,
    };
    if matches!(limit.unit, Unit::Bytes) {
        let (shift, unit) =
            [(30, "GiB"), (20, "MiB"), (10, "KiB")].into_iter().find(|(shift, _)| number >> shift > 0).unwrap();
        return format!("{} {unit}", number >> shift);
    }
    let digits = number.to_string();
    Vec::from_iter(digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy)).join(",")
}

fn section(group: &Group<'_>) -> String {
    let field = |name| group.written.field(name).and_then(Value::as_str);
    let title = field("title").unwrap();
    let text = group.advice.or(field("about")).unwrap();
    let options = if group.class == Class::Supported {
        format!("| Option | Takes | Default |\n|---|---|---|\n{}", group.entries().map(row).collect::<String>())
    } else {
        group.entries().map(|entry| format!("`{}`", entry.name)).collect::<Vec<_>>().join(", ") + "\n"
    };
    format!("\n### {title}\n\n{text}\n\n{options}")
}

fn row(entry: Entry<'_>) -> String {
    let default = entry.default.filter(|default| !default.is_none());
    let default = default.map(|default| json::dump(default, json::Style::default()).unwrap().replace('|', "\\|"));
    let default = default.map(|default| format!("`{default}` ")).unwrap_or_default();
    format!("| `{}` | {} | {default}|\n", entry.name, entry.types_in_words())
}

#[test]
fn the_page_is_made_from_the_table() {
    let arena = Arena::default();
    let page = page(&Table::new(&arena));
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(PAGE, &page).unwrap();
    }
    let is_fresh = std::fs::read_to_string(PAGE).is_ok_and(|written| written == page);
    assert!(is_fresh, "docs/options.md is stale; run `UPDATE_DOCS=1 cargo test reference`");
}

#[test]
fn each_option_has_one_class_and_a_known_type_and_each_complaint_has_advice() {
    let arena = Arena::default();
    let mut seen = BTreeSet::new();
    for group in Table::new(&arena).groups {
        assert!(group.advice.is_some() || matches!(group.class, Class::Supported | Class::Harmless));
        assert_eq!(group.entries().find(|entry| !seen.insert(entry.name)).map(|entry| entry.name), None);
        for (name, details) in group.written.field("options").unwrap().as_dict().unwrap().iter() {
            let types = details.as_items().unwrap()[0].as_str().unwrap();
            let is_known = |name| ["any", "flag", "number", "text", "list", "mapping"].contains(&name);
            assert!(types.split('|').all(is_known), "{name}: {types}");
        }
    }
}

#[test]
fn the_page_on_limits_has_each_limit_with_its_default() {
    let rows =
        include_str!("../../docs/limits.md").lines().filter_map(|line| line.strip_prefix("| `")?.split_once("` | "));
    let documented: BTreeSet<_> =
        rows.map(|(name, rest)| (name, rest.split(" |").next().unwrap().to_owned())).collect();
    let actual: BTreeSet<_> = Limits::TABLE.iter().map(|limit| (limit.name, default_in_words(limit))).collect();
    assert_eq!(Vec::from_iter(documented.symmetric_difference(&actual)), Vec::<&(_, _)>::new());
}
