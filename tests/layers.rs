//! Holds the layering of docs/architecture.md: a folder of `src/` uses only folders in lower rows.

use std::fs;
use std::path::{Path, PathBuf};

const ROWS: &[&[&str]] = &[
    &["cli", "fuzz"],
    &["daemon", "simulator"],
    &["server"],
    &["transport", "api", "client", "output"],
    &["dispatch"],
    &["automation", "net"],
    &["inspect"],
    &["cluster"],
    &["master"],
    &["pillar", "access"],
    &["sls", "jobs"],
    &["python", "mine", "remotes", "history"],
    &["fileserver", "targeting"],
    &["keys"],
    &["events"],
    &["source", "store", "host", "exec", "document"],
    &["wire", "render"],
    &["config"],
    &["yaml"],
    &["model"],
    &["util"],
];

#[test]
fn folders_use_only_lower_rows() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let files = rust_files(&src);
    assert!(files.len() > ROWS.len());
    let mut faults = Vec::new();
    for file in files {
        let path = file.strip_prefix(&src).unwrap();
        if ["lib.rs", "main.rs"].map(Path::new).contains(&path) {
            continue;
        }
        let folder = path.iter().next().unwrap().to_str().unwrap();
        let own = row(folder).unwrap_or_else(|| panic!("src/{folder} is in no row"));
        let depth = path.iter().count() - usize::from(path.ends_with("mod.rs"));
        for used in folders_used(&fs::read_to_string(&file).unwrap(), depth) {
            if used != folder && row(used).is_some_and(|row| row <= own) {
                faults.push(format!("src/{} uses {used}", path.display()));
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn every_way_to_name_a_folder_is_seen() {
    assert_eq!(folders_used("let key = crate::store::read(); // crate::cli", 2), ["store"]);
    assert_eq!(folders_used("use crate::{\n wire::{a, cli}, host as h,\n yaml};", 2), ["wire", "host", "yaml"]);
    assert_eq!(folders_used("use super::super::server::Lane; use super::client;", 2), ["server"]);
    assert_eq!(folders_used("pub(crate) fn daemon() {}", 1), [""; 0]);
}

fn row(folder: &str) -> Option<usize> {
    ROWS.iter().position(|row| row.contains(&folder))
}

fn rust_files(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| rust_files(&entry.unwrap().path())).collect(),
        Err(_) if path.extension().is_some_and(|extension| extension == "rs") => vec![path.to_owned()],
        Err(_) => Vec::new(),
    }
}

/// The names that `source`, a module `depth` levels down, takes from the crate's root.
fn folders_used(source: &str, depth: usize) -> Vec<&str> {
    let tokens = tokens(source);
    let up_to_root = ["super", ":", ":"].repeat(depth);
    let mut used = Vec::new();
    for start in 0..tokens.len() {
        let rest = &tokens[start..];
        match rest.strip_prefix(&["crate", ":", ":"]).or_else(|| rest.strip_prefix(&up_to_root[..])) {
            Some(group @ ["{", ..]) => used.extend(first_names(group)),
            Some([name, ..]) => used.push(*name),
            _ => {}
        }
    }
    used
}

/// The first name of each path in `{a::b, c::{d, e}}`.
fn first_names<'a>(group: &[&'a str]) -> Vec<&'a str> {
    let mut names = Vec::new();
    let mut nesting = 0;
    for pair in group.windows(2) {
        nesting += i32::from(pair[0] == "{") - i32::from(pair[0] == "}");
        match nesting {
            0 => break,
            1 if ["{", ","].contains(&pair[0]) => names.push(pair[1]),
            _ => {}
        }
    }
    names
}

/// Words and single punctuation marks, without line comments.
fn tokens(source: &str) -> Vec<&str> {
    let is_mark = |c: char| !c.is_alphanumeric() && c != '_';
    let code = source.lines().map(|line| line.split_once("// ").map_or(line, |(code, _)| code));
    code.flat_map(|line| line.split_inclusive(is_mark))
        .flat_map(|piece| <[&str; 2]>::from(piece.split_at(piece.find(is_mark).unwrap_or(0))))
        .filter(|token| !token.trim().is_empty())
        .collect()
}
