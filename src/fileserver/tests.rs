//! `tests/scenarios/test_roots.py` compares every reply with Salt's own file server.

use std::{fs, io};

use flate2::read::GzDecoder;
use tempfile::TempDir;

use super::*;
use crate::config::tests::load;

fn server(options: &str) -> (TempDir, Files) {
    let folder = tempfile::tempdir().unwrap();
    let master = format!("file_roots: {{base: ['@ROOT@/one', '@ROOT@/two'], 2024: ['@ROOT@/two']}}\n{options}");
    let files = [("master", &*master), ("one/a", "abc"), ("two/a", "other"), ("two/dir/b", ""), ("marker", "m")];
    let config = load(folder.path(), &files).unwrap();
    let mirrors = Mirrors::new(&config).unwrap();
    let watch = RootWatch::of_command(&config);
    (folder, Files::new(Arc::new(config), Arc::new(mirrors), Arc::new(watch)))
}

fn file(path: &str) -> Map {
    Map::new().with("saltenv", "base").with("path", path).with("loc", 0_i64)
}

fn asker(port: u16) -> Asker<'static> {
    Asker { peer: ([127, 0, 0, 1], port).into(), minion: None }
}

fn ask(files: &Files, cmd: &str, load: Map) -> Result<Vec<u8>, String> {
    files.answer(Query::named(cmd).unwrap(), &Fields::parse(&load.finish()).unwrap(), asker(1))
}

fn shown(files: &Files, cmd: &str, load: Map) -> String {
    Packed::parse(&ask(files, cmd, load).unwrap()).unwrap().to_value(&Arena::default()).to_string()
}

#[test]
fn the_first_root_supplies_a_file_and_lists_join_all() {
    let (_folder, files) = server("hash_type: md5");
    assert_eq!(shown(&files, "_file_list", file("")), "['a', 'dir/b']");
    assert_eq!(shown(&files, "_file_list", file("").with("prefix", "/dir/b/")), "['dir/b']");
    // RFC 1321 gives this digest of "abc".
    assert_eq!(
        shown(&files, "_file_hash", file("a")),
        "{'hash_type': 'md5', 'hsum': '900150983cd24fb0d6963f7d28e17f72'}"
    );
    for other in [file("a?saltenv=2024"), file("a?index=1"), file("a").with("saltenv", 2024_i64)] {
        assert_eq!(shown(&files, "_serve_file", other), "{'dest': 'a', 'data': 'other'}");
    }
    assert!(shown(&files, "_master_opts", Map::new()).starts_with("{'file_roots': {'2024': [], 'base': []}, 'top_"));
}

#[test]
fn no_path_leaves_its_root() {
    let (folder, files) = server("fileserver_followsymlinks: false");
    std::os::unix::fs::symlink("../marker", folder.path().join("one/link")).unwrap();
    let absolute = format!("|{}/marker", folder.path().display());
    for path in ["../marker", "dir/../../marker", &absolute, "link", "marker?saltenv=..", "a\0", "dir", ""] {
        assert_eq!(shown(&files, "_serve_file", file(path)), "{'data': '', 'dest': ''}", "{path}");
        assert_eq!(shown(&files, "_file_hash_and_stat", file(path)), "['', None]", "{path}");
    }
}

#[test]
fn each_chunk_is_a_gzip_stream_of_its_own() {
    let (_folder, files) = server("file_buffer_size: 2");
    for (offset, expected) in [(0_i64, "ab"), (2, "c")] {
        let reply = ask(&files, "_serve_file", file("a").with("loc", offset).with("gzip", 5_i64)).unwrap();
        let chunk = Fields::parse(&reply).unwrap().bytes("data").unwrap();
        assert_eq!(io::read_to_string(GzDecoder::new(chunk)).unwrap(), expected);
    }
    let past_the_end = file("a").with("loc", i64::MAX).with("gzip", 5_i64);
    assert_eq!(shown(&files, "_serve_file", past_the_end), "{'dest': 'a', 'data': ''}");
    assert!(ask(&files, "_serve_file", file("a").with("loc", -1_i64)).is_err());
    assert!(ask(&files, "_serve_file", file("a").with("gzip", 10_i64)).is_err());
}

#[test]
fn an_edit_that_keeps_size_and_modification_time_changes_the_hash() {
    let (folder, files) = server("");
    let path = folder.path().join("one/a");
    let before = shown(&files, "_file_hash", file("a"));
    let modified = path.metadata().unwrap().modified().unwrap();
    fs::write(&path, "abd").unwrap();
    fs::File::open(&path).unwrap().set_modified(modified).unwrap();
    assert_ne!(shown(&files, "_file_hash", file("a")), before);
}

#[test]
fn an_answer_at_once_is_the_patient_answer_or_none() {
    let (folder, files) = server("fileserver_followsymlinks: false");
    std::os::unix::fs::symlink("../marker", folder.path().join("one/link")).unwrap();
    let at_once = |cmd, load: Map| {
        files.answer_at_once(Query::named(cmd).unwrap(), &Fields::parse(&load.finish()).unwrap(), asker(1))
    };
    for cmd in ["_file_hash", "_file_find", "_serve_file", "_file_list"] {
        for path in ["a", "dir", "dir/b", "link", "missing", "../marker"] {
            let quick = at_once(cmd, file(path));
            let patient = ask(&files, cmd, file(path)).unwrap();
            assert!(quick.is_none_or(|quick| quick == patient), "{cmd} {path}");
        }
    }
    // The end of a download needs no look at the disk.
    fs::write(folder.path().join("one/a"), "abcdef").unwrap();
    let end = Map::new().with("dest", "a").with("data", crate::model::pack::Bin(b"")).finish();
    assert_eq!(at_once("_serve_file", file("a").with("loc", 3_i64)), Some(end));
}

#[test]
fn backends_are_chosen_by_name_or_by_leaving_out() {
    use Backend::{Gitfs, Roots};
    let (_folder, files) = server("fileserver_backend: [git, roots]");
    let chosen = |names: &[&str]| files.backends(&Vec::from_iter(names.iter().map(|&name| name.to_owned())));
    assert_eq!((chosen(&[]), chosen(&["roots", "gitfs"])), (vec![Gitfs, Roots], vec![Roots, Gitfs]));
    assert_eq!((chosen(&["-git"]), chosen(&["-roots", "s3fs"])), (vec![Roots], vec![]));
}

#[test]
fn a_list_that_cannot_be_completed_is_an_error() {
    let (_folder, files) = server("saltern: {tree_entries: 2}");
    assert!(ask(&files, "_file_list", file("")).unwrap_err().contains("tree_entries"));
}
