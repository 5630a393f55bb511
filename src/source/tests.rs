//! Directories and mirrors, against real file systems and real git.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use tempfile::TempDir;

use super::git::{Mirrors, View};
use super::*;
use crate::config::Limits;
use crate::config::git::{Credentials, Remote};
use crate::model::Secret;

/// A content of `-> TARGET` makes a symbolic link.
fn write(root: &Path, files: &[(&str, &str)]) {
    for (name, content) in files {
        let path = root.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        match content.strip_prefix("-> ") {
            Some(target) => symlink(target.replace("@ROOT@", root.to_str().unwrap()), path).unwrap(),
            None => fs::write(path, content).unwrap(),
        }
    }
}

fn read(snapshot: &dyn Snapshot, path: &str) -> Result<Option<String>, String> {
    Ok(snapshot.read(&RelPath::new(path).unwrap(), 100)?.map(|bytes| String::from_utf8(bytes.to_vec()).unwrap()))
}

fn listed(snapshot: &dyn Snapshot) -> String {
    snapshot.files().unwrap().iter().map(RelPath::as_str).collect::<Vec<_>>().join(" ")
}

const LINKS: [(&str, &str); 9] = [
    ("marker", "outside"),
    ("root/dir/a", "a"),
    ("root/dir/loop", "-> .."),
    ("root/alias", "-> dir"),
    ("root/inner", "-> alias/../dir/a"),
    ("root/outer", "-> ../marker"),
    ("root/dangling", "-> nothing"),
    ("root/itself", "-> itself"),
    ("root/absolute", "-> @ROOT@/root/dir/a"),
];
const LINKS_LISTED: &str = "absolute alias/a dangling dir/a inner itself outer";

#[test]
fn a_directory_follows_links_outward_only_when_told_to() {
    let folder = tempfile::tempdir().unwrap();
    write(folder.path(), &LINKS);
    for follow in [true, false] {
        let root = Directory::new(folder.path().join("root"), follow, &Limits::default());
        assert_eq!(listed(&root), LINKS_LISTED);
        assert_eq!(read(&root, "outer").unwrap().is_some(), follow);
        for path in ["inner", "absolute", "dir/loop/alias/a"] {
            assert_eq!(read(&root, path), Ok(Some("a".into())), "{path}");
        }
        for path in ["dangling", "itself", "dir", "dir/loop", "dir/a/b", &"long".repeat(100)] {
            assert_eq!(read(&root, path), Ok(None), "{path}");
        }
    }
}

#[test]
fn a_directory_shows_edits_skips_fifos_and_keeps_its_limits() {
    let folder = tempfile::tempdir().unwrap();
    let root = Directory::new(folder.path().join("root"), true, &Limits { tree_entries: 2, ..Limits::default() });
    assert_eq!((listed(&root), read(&root, "a")), (String::new(), Ok(None)));
    for content in ["one", "two"] {
        write(root.path(), &[("a", content)]);
        assert_eq!(read(&root, "a"), Ok(Some(content.into())));
    }
    assert!(Command::new("mkfifo").arg(root.path().join("fifo")).status().unwrap().success());
    assert_eq!(read(&root, "fifo"), Ok(None));
    write(root.path(), &[("large", &"x".repeat(101))]);
    assert!(read(&root, "large").unwrap_err().contains("pillar_file_bytes"));
    assert!(root.files().unwrap_err().contains("tree_entries"));
}

#[test]
#[allow(unsafe_code)]
fn what_cannot_be_read_is_an_error_and_not_absent() {
    use std::os::unix::fs::PermissionsExt;
    let folder = tempfile::tempdir().unwrap();
    let set_mode =
        |name, mode| fs::set_permissions(folder.path().join(name), fs::Permissions::from_mode(mode)).unwrap();
    write(folder.path(), &[("open", "x"), ("shut", "x"), ("dir/a", "x")]);
    for (name, mode) in [("", 0o755), ("open", 0o644), ("shut", 0), ("dir", 0)] {
        set_mode(name, mode);
    }
    // SAFETY: it takes a number and affects this thread alone. For anyone but root it does nothing.
    let before = unsafe { libc::setfsuid(65534) };
    let root = Directory::new(folder.path().into(), true, &Limits::default());
    let open = read(&root, "open");
    let failures = [read(&root, "shut").err(), read(&root, "dir/a").err(), root.files().err()];
    // SAFETY: as above.
    unsafe { libc::setfsuid(before as u32) };
    set_mode("dir", 0o700);
    assert_eq!(open, Ok(Some("x".into())));
    assert!(failures.iter().all(|failure| failure.as_ref().unwrap().contains("Permission denied")), "{failures:?}");
}

struct Site {
    folder: TempDir,
    remote: Remote,
}

impl Site {
    fn new(files: &[(&str, &str)]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let remote = Remote {
            url: format!("file://{}/origin", folder.path().display()),
            interval: Duration::from_secs(3600),
            ..Remote::default()
        };
        let site = Site { folder, remote };
        fs::create_dir(site.origin()).unwrap();
        site.git("init -q -b master");
        site.commit(files);
        site
    }

    fn origin(&self) -> PathBuf {
        self.folder.path().join("origin")
    }

    fn git(&self, words: &str) -> String {
        let words = format!("-c user.name=test -c user.email=test@example.invalid {words}");
        let done = Command::new("git").current_dir(self.origin()).args(words.split(' ')).output().unwrap();
        assert!(done.status.success(), "{done:?}");
        String::from_utf8(done.stdout).unwrap().trim().to_owned()
    }

    fn commit(&self, files: &[(&str, &str)]) -> String {
        write(&self.origin(), files);
        self.git("add -A");
        self.git("commit -q -m change");
        self.git("rev-parse HEAD")
    }

    fn mirrors(&self) -> Arc<Mirrors> {
        Arc::new(
            Mirrors::of(&self.folder.path().join("cache"), std::slice::from_ref(&self.remote), &Limits::default())
                .unwrap(),
        )
    }
}

fn file_a(view: &View, name: &str) -> Option<String> {
    read(&*view.snapshot(view.commit(name)?, None).unwrap(), "a").unwrap()
}

async fn until(condition: impl Fn() -> bool) {
    for _ in 0..6000 {
        if condition() {
            return;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("it never happened");
}

#[test]
fn a_commit_follows_links_within_the_repository_only() {
    let site = Site::new(&LINKS);
    let id = site.commit(&[("up", "-> ../origin/marker"), ("large", &"x".repeat(101))]);
    let view = site.mirrors().fetch_now(&site.remote).unwrap();
    let at = |root: &str| view.snapshot(view.commit("master").unwrap(), RelPath::new(root).ok().as_ref());
    let top = at("").unwrap();
    let root = at("root").unwrap();
    assert_eq!(listed(&*root), LINKS_LISTED);
    assert_eq!(listed(&*at("root/alias").unwrap()).split(' ').next(), Some("a"));
    assert_eq!(read(&*root, "outer"), Ok(Some("outside".into())));
    assert_eq!([read(&*root, "inner"), read(&*root, "dir/loop/alias/a")], [Ok(Some("a".into())), Ok(Some("a".into()))]);
    for path in ["dangling", "itself", "dir", "dir/a/b"] {
        assert_eq!(read(&*root, path), Ok(None), "{path}");
    }
    for path in ["up", "root/absolute"] {
        assert!(read(&*top, path).unwrap_err().contains("outside the repository"), "{path}");
    }
    assert!(read(&*top, "large").unwrap_err().contains("pillar_file_bytes"));
    assert!(at("marker").err().unwrap().ends_with("has no directory 'marker'"));
    assert_eq!(root.origin().unwrap(), format!("{} at {}", site.remote.url, &id[..8]));
    assert_eq!(root.location("dir/a"), "root/dir/a");
}

#[test]
fn names_follow_the_remote_through_rewrites() {
    let site = Site::new(&[("a", "first")]);
    let first = site.git("rev-parse HEAD");
    for words in ["branch feature", "tag -a -m v1 v1", "tag master", "tag of-a-file HEAD:a"] {
        site.git(words);
    }
    site.commit(&[("a", "second")]);
    let mirrors = site.mirrors();
    let before = mirrors.fetch_now(&site.remote).unwrap();
    let texts =
        |view: &View| ["master", "v1", "feature", "feature/x"].map(|name| file_a(view, name).unwrap_or_default());
    assert_eq!(texts(&before), ["second", "first", "first", ""]);
    assert_eq!((before.revision(&first[..9], "master"), before.commit(&first)), (before.commit("v1"), None));
    assert_eq!((before.revision("no such thing", "master"), before.commit("of-a-file")), (None, None));

    site.git(&format!("reset -q --hard {first}"));
    site.commit(&[("a", "rewritten")]);
    for words in ["branch -D feature", "branch feature/x refs/heads/master", "tag -f v1"] {
        site.git(words);
    }
    assert_eq!(texts(&mirrors.fetch_now(&site.remote).unwrap()), ["rewritten", "rewritten", "", "rewritten"]);
    assert_eq!(texts(&before), ["second", "first", "first", ""]);
}

#[tokio::test]
async fn only_the_poller_moves_what_is_served_and_it_outlives_the_remote() {
    let site = Site::new(&[("a", "one")]);
    let served = |mirrors: &Mirrors| file_a(&mirrors.view(&site.remote).unwrap(), "master").unwrap();
    let daemon = site.mirrors();
    assert!(daemon.view(&site.remote).err().unwrap().ends_with("has not been fetched yet"));
    let poller = tokio::spawn(daemon.clone().poll(None));
    until(|| daemon.generation() == 1).await;
    site.commit(&[("a", "two")]);
    assert_eq!(file_a(&site.mirrors().fetch_now(&site.remote).unwrap(), "master").unwrap(), "two");
    assert_eq!([served(&daemon), served(&site.mirrors())], ["one", "one"]);
    poller.abort();

    assert_eq!([daemon.update(&site.remote), daemon.update(&site.remote)], [Ok(true), Ok(false)]);
    assert!(site.mirrors().status(&site.remote).last_error.is_none());
    fs::remove_dir_all(site.origin()).unwrap();
    let failure = daemon.update(&site.remote).unwrap_err();
    let status = site.mirrors().status(&site.remote);
    assert_eq!((status.last_error, status.view.is_some(), status.last_success.is_some()), (Some(failure), true, true));
    assert!(site.mirrors().fetch_now(&site.remote).is_err());
    assert_eq!([served(&daemon), served(&site.mirrors())], ["two", "two"]);
}

#[tokio::test]
async fn a_silent_remote_fails_at_its_deadline() {
    let folder = tempfile::tempdir().unwrap();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let remote = Remote { url: format!("http://{}/pillar", silent.local_addr().unwrap()), ..Remote::default() };
    let limits = Limits { git_fetch_seconds: Duration::from_secs(1), ..Limits::default() };
    let mirrors = Arc::new(Mirrors::of(folder.path(), std::slice::from_ref(&remote), &limits).unwrap());
    tokio::spawn(mirrors.clone().poll(None));
    mirrors.first_fetch_of(std::slice::from_ref(&remote)).await;
    assert!(mirrors.view(&remote).err().unwrap().contains("git_fetch_seconds"));
}

#[test]
fn a_password_is_sent_when_asked_for_and_shown_nowhere() {
    let folder = tempfile::tempdir().unwrap();
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = server.local_addr().unwrap();
    let (sender, requests) = std::sync::mpsc::sync_channel(64);
    std::thread::spawn(move || {
        for mut connection in server.incoming().take(64).map(Result::unwrap) {
            let mut request = Vec::new();
            while !request.ends_with(b"\r\n\r\n") && (&connection).take(1).read_to_end(&mut request).unwrap() == 1 {}
            _ = sender.send(String::from_utf8(request).unwrap());
            let refusal = "WWW-Authenticate: Basic realm=\"git\"\r\nContent-Length: 0\r\nConnection: close";
            _ = write!(connection, "HTTP/1.1 401 No\r\n{refusal}\r\n\r\n");
        }
    });
    let credentials = Credentials { user: Some("ann".into()), password: Some(Secret::new("sesame")), ..<_>::default() };
    let in_options = Remote { url: format!("http://{address}/pillar"), credentials, ..Remote::default() };
    let open = |remote: &Remote| Mirrors::of(folder.path(), std::slice::from_ref(remote), &Limits::default());
    for remote in [in_options, Remote { url: format!("http://ann:sesame@{address}/pillar"), ..Remote::default() }] {
        let error = open(&remote).unwrap().fetch_now(&remote).err().unwrap();
        assert_eq!(error, format!("cannot fetch http://{address}/pillar: it refused the user and password"));
        assert_eq!(requests.try_iter().filter(|request| request.contains("Basic YW5uOnNlc2FtZQ==")).count(), 1);
    }
    assert_eq!(Command::new("grep").args(["-rq", "sesame"]).arg(folder.path()).status().unwrap().code(), Some(1));
}
