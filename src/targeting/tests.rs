//! The index against a disk that another program changes.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::*;
use crate::config::tests::load;
use crate::model::pack::Map;

struct Site {
    _folder: TempDir,
    config: Config,
    selector: Selector,
}

impl Site {
    fn new(selector: fn(&Config) -> Selector) -> Site {
        let folder = tempfile::tempdir().unwrap();
        let config = load(folder.path(), &[("master", "root_dir: @ROOT@")]).unwrap();
        let site = Site { _folder: folder, selector: selector(&config), config };
        for id in ["a", "B"] {
            write(&site.key(id), b"");
        }
        site
    }

    fn key(&self, id: &str) -> PathBuf {
        self.config.pki_dir.join("minions").join(id)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.config.cachedir.join(name)
    }

    fn set_role(&self, name: &str, role: &str) {
        let grains = Map::new().with("role", role);
        let content = if name.ends_with("data.p") { Map::new().with("grains", grains) } else { grains };
        write(&self.path(name), &content.finish());
    }

    /// Asks twice, since the second answer comes from the index.
    #[track_caller]
    fn assert_databases(&self, expected: &[&str]) {
        for _ in 0..2 {
            let target = Target { kind: Kind::Grain(Pattern::Glob), text: "role:db", delimiter: ":" };
            let selected = self.selector.select(target).unwrap();
            assert_eq!(selected.iter().map(MinionId::as_str).collect::<Vec<_>>(), expected);
        }
    }
}

fn write(path: &Path, content: &[u8]) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

#[test]
fn each_change_on_disk_shows_in_the_next_answer() {
    for site in [Site::new(Selector::of_daemon), Site::new(Selector::new)] {
        site.assert_databases(&[]);
        site.set_role("minions/a/data.p", "db");
        site.assert_databases(&["a"]);
        site.set_role("minions/B/data.p", "db");
        site.assert_databases(&["a", "B"]);
        site.set_role("minions/a/data.p", "mx");
        site.assert_databases(&["B"]);

        fs::remove_dir_all(site.path("minions/a")).unwrap();
        fs::rename(site.path("minions/B"), site.path("minions/a")).unwrap();
        site.assert_databases(&["a"]);
        site.set_role("minions/a/data.p", "mx");
        site.assert_databases(&[]);

        site.set_role("grains/B.p", "db");
        site.assert_databases(&["B"]);
        site.set_role("grains/B.p", "mx");
        site.assert_databases(&[]);

        fs::remove_dir_all(site.path("minions")).unwrap();
        site.set_role("minions/a/data.p", "db");
        site.set_role("minions/c/data.p", "db");
        site.assert_databases(&["a"]);
        fs::rename(site.key("a"), site.key("c")).unwrap();
        site.assert_databases(&["c"]);
        fs::rename(&site.config.cachedir, site.config.cachedir.with_extension("old")).unwrap();
        site.assert_databases(&[]);
    }
}

#[test]
fn a_change_through_a_link_shows_too() {
    let site = Site::new(Selector::of_daemon);
    fs::create_dir_all(site.path("grains")).unwrap();
    site.set_role("elsewhere", "mx");
    symlink(site.path("elsewhere"), site.path("grains/a.p")).unwrap();
    fs::hard_link(site.path("elsewhere"), site.path("grains/B.p")).unwrap();
    site.assert_databases(&[]);
    site.set_role("elsewhere", "db");
    site.assert_databases(&["a", "B"]);
}

#[test]
fn a_change_behind_more_notices_than_the_kernel_keeps_is_not_lost() {
    let site = Site::new(Selector::of_daemon);
    site.set_role("grains/a.p", "mx");
    site.assert_databases(&[]);
    // The kernel merges a notice only with an equal one just before it.
    let others = ["x", "y"].map(|name| fs::File::create(site.path("grains").join(name)).unwrap());
    for other in others.iter().cycle().take(20_000) {
        other.set_modified(std::time::SystemTime::now()).unwrap();
    }
    site.set_role("grains/a.p", "db");
    site.assert_databases(&["a"]);
}
