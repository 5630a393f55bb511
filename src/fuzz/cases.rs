//! Seeds from the recorded pillar cases.

use std::collections::BTreeSet;
use std::path::Path;

use super::{FOLDER, files_in};
use crate::model::{Arena, Value, json};

/// The text of each file of each case.
pub fn texts() -> BTreeSet<String> {
    let mut texts = BTreeSet::new();
    for (name, topic) in files_in(&Path::new(FOLDER).join("../pillar/cases")) {
        if !name.ends_with(".json") {
            continue;
        }
        let arena = Arena::default();
        let topic = json::parse(&arena, str::from_utf8(&topic).unwrap()).unwrap();
        let cases = topic.field("cases").and_then(Value::as_dict).unwrap();
        for files in cases.values().filter_map(|case| case.field("files")?.as_dict()) {
            texts.extend(files.values().filter_map(|file| match file {
                Value::List(lines) => Some(lines.iter().map(|line| format!("{line}\n")).collect()),
                other => other.as_str().map(String::from),
            }));
        }
    }
    texts
}

pub fn is_template(text: &str) -> bool {
    ["{{", "{%", "#jinja2:"].iter().any(|marker| text.contains(marker))
}
