//! What the master's host is called. It asks no name server, since every command reads the configuration.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::model::text::without_bom;

const MOST_BYTES: u64 = 1 << 20;

/// As in Salt, a minion on the same host lends its id.
pub(super) fn default_id(root_dir: &Path) -> String {
    let cached = beginning(&root_dir.join("etc/salt/minion_id"));
    match without_bom(&cached).lines().next().map(str::trim) {
        None | Some("" | "localhost") => format!("{}_master", qualified()),
        Some(name) => format!("{name}_master"),
    }
}

/// With its domain, if the hosts file gives one.
pub fn qualified() -> String {
    let node = rustix::system::uname().nodename().to_string_lossy().into_owned();
    in_hosts(&beginning(Path::new("/etc/hosts")), &node).unwrap_or(&node).to_owned()
}

fn in_hosts<'h>(hosts: &'h str, node: &str) -> Option<&'h str> {
    let mut entries = hosts.lines().map(|line| line.split('#').next().unwrap_or_default().split_whitespace().skip(1));
    let mut names = entries.find(|names| names.clone().any(|name| name.eq_ignore_ascii_case(node)))?;
    names.find(|name| name.contains('.')).filter(|name| !name.starts_with("localhost"))
}

/// Empty if the file cannot be read.
fn beginning(path: &Path) -> String {
    let mut content = Vec::new();
    _ = File::open(path).and_then(|file| file.take(MOST_BYTES).read_to_end(&mut content));
    String::from_utf8_lossy(&content).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_domain_comes_from_the_hosts_own_line() {
        let hosts =
            "127.0.0.1 localhost.localdomain box\n#::1 old.example salt\n127.0.1.1\tsalt.example.org salt # a.b\n";
        let found = ["salt", "box", "other"].map(|node| in_hosts(hosts, node));
        assert_eq!(found, [Some("salt.example.org"), None, None]);
    }
}
