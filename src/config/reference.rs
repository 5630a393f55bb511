//! Makes `docs/options.md` from the table of options, and keeps the two in step.

use std::collections::BTreeSet;

use super::options::{Class, Entry, Group, Table};
use crate::model::{Arena, Value, json};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/options.md");
const INTRODUCTION: &str = "\
# Salt's options

<!-- Made from src/config/options.yaml by `UPDATE_DOCS=1 cargo test reference`. -->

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
    page
}

fn section(group: &Group<'_>) -> String {
    let field = |name| group.written.field(name).and_then(Value::as_str);
    let (title, text) = (field("title").unwrap(), group.advice.or(field("about")).unwrap());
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
    let (arena, mut seen) = (Arena::default(), BTreeSet::new());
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
