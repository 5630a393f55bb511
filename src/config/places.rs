//! The file and line at which each option was written.

use foldhash::HashMap;

use super::Location;
use super::git::without_credentials;
use crate::model::argument::listed;
use crate::model::{Dict, Value};
use crate::yaml::KeyOffsets;

/// As deep as a remote's settings for one environment.
const MOST_LEVELS: usize = 5;

/// Each option's location, by name. The name of a nested option is that of each key above it, joined by `: `.
#[derive(Default)]
pub struct Places(HashMap<String, Location>);

/// Turns offsets in one file into places.
pub struct Lines {
    path: String,
    /// The offset of each line's end.
    ends: Vec<usize>,
}

impl Places {
    pub fn in_file<'a>(options: &Dict<'a>, offsets: &KeyOffsets<'a>, lines: &Lines) -> Self {
        let mut places = Places::default();
        places.add_keys(options, &mut Vec::new(), offsets, lines);
        places
    }

    /// That of `name`, or else of the nearest option around it.
    pub fn of(&self, name: &str) -> Option<&Location> {
        let mut names = std::iter::successors(Some(name), |name| Some(name.rsplit_once(": ")?.0));
        names.find_map(|name| self.0.get(name))
    }

    /// Takes those of a file that was read later.
    pub fn update(&mut self, later: &Places) {
        self.0.extend(later.0.clone());
    }

    fn add_keys<'a>(&mut self, dict: &Dict<'a>, above: &mut Vec<String>, offsets: &KeyOffsets<'a>, lines: &Lines) {
        for (key, value) in dict.iter() {
            let key_text = key.to_string();
            // Messages know a remote by its URL alone.
            let is_remote = above.as_slice() == ["ext_pillar", "git"] || above.as_slice() == ["gitfs_remotes"];
            let url = key_text.split_whitespace().next_back().filter(|_| is_remote);
            above.push(url.map(without_credentials).unwrap_or(key_text));
            self.0.entry(above.join(": ")).or_insert_with(|| lines.place(offsets.of(dict, key).unwrap_or(0)));
            if above.len() < MOST_LEVELS {
                for inner in listed(value).into_iter().filter_map(Value::as_dict) {
                    self.add_keys(inner, above, offsets, lines);
                }
            }
            above.pop();
        }
    }
}

impl Lines {
    pub fn new(path: &std::path::Path, text: &[u8]) -> Self {
        let is_end = |&at: &usize| text[at] == b'\n' || text.get(at + 1) != Some(&b'\n');
        let ends = memchr::memchr2_iter(b'\n', b'\r', text).filter(is_end).collect();
        Lines { path: path.display().to_string(), ends }
    }

    pub fn place(&self, offset: usize) -> Location {
        let line = 1 + self.ends.partition_point(|&end| end < offset);
        Location { path: self.path.clone(), line: line.try_into().ok() }
    }
}
