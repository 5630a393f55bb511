//! The paths that functions and sources name. One below a git remote's root is read from its commit.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::compilation::Compilation;
use super::environment::{Environment, Root, as_source};
use super::run::Run;
use crate::config::Config;
use crate::config::backends::Backend;
use crate::fileserver::foreign::ForeignTree;
use crate::fileserver::gitfs;
use crate::fileserver::gitfs::Remotes;
use crate::fileserver::minionfs::Minionfs;
use crate::model::text::{WITHOUT_MASTER, normalize_path, shorten};
use crate::model::{RelPath, SaltEnv, budget, glob};
use crate::render::Failure;
use crate::render::jinja::SourceFile;
use crate::source::{Directory, Snapshot, Unavailable};

/// A path on the master, which is read from the disk or from a remote's commit.
pub struct Location<'l, 'a> {
    run: &'l Run<'a>,
    pub path: String,
    /// Where that is on this disk, which differs while a working copy stands in for it.
    here: PathBuf,
    /// The remote's root, and the path below it, which may be empty.
    in_git: Option<(&'l Root, String)>,
}

/// What a path leads to, once links are followed.
#[derive(Clone, Copy, PartialEq)]
pub enum Node {
    File,
    Directory,
    /// A device, a FIFO or a socket.
    Special,
}

/// The name that messages give a file, and its bytes.
type Content = (String, Arc<Vec<u8>>);

/// What holds the roots of git remotes, as templates see them. It does not exist.
pub fn checkouts(config: &Config) -> String {
    format!("{}/saltern/checkout/", config.cachedir.display())
}

/// Python's `os.path.join`.
pub fn join(folder: &str, name: &str) -> String {
    match folder {
        _ if name.starts_with('/') => name.to_owned(),
        _ if folder.is_empty() || folder.ends_with('/') => [folder, name].concat(),
        _ => [folder, "/", name].concat(),
    }
}

/// Python's `os.path.split`.
pub fn split(path: &str) -> (&str, &str) {
    let (folder, name) = path.split_at(path.rfind('/').map_or(0, |at| at + 1));
    (Some(folder.trim_end_matches('/')).filter(|trimmed| !trimmed.is_empty()).unwrap_or(folder), name)
}

impl<'l, 'a> Location<'l, 'a> {
    pub fn new(compilation: &'l Compilation<'_, 'a>, path: &str) -> Result<Self, String> {
        budget::spend(50);
        let run = compilation.run;
        let tidy = normalize_path(path);
        let checkouts = checkouts(run.config);
        if !path.starts_with(&checkouts) && !tidy.starts_with(&checkouts) {
            return Ok(Location { run, path: path.to_owned(), here: run.path_here(path.as_ref())?, in_git: None });
        }
        let mut roots = compilation.environments.iter().flat_map(|environment| &environment.roots);
        let in_git = roots.find_map(|root| {
            let below = Path::new(&tidy).strip_prefix(normalize_path(&root.path)).ok()?;
            Some((root, below.to_str()?.to_owned()))
        });
        if in_git.is_none() {
            return Err(format!("{} leads outside the git remote's root, and remotes have no checkout", shorten(path)));
        }
        Ok(Location { run, path: path.to_owned(), here: PathBuf::new(), in_git })
    }

    /// The paths that match a shell pattern, sorted. As in a shell, a wildcard does not match a leading dot.
    pub fn glob(compilation: &'l Compilation<'_, 'a>, pattern: &str) -> Result<Vec<Self>, String> {
        let _level = budget::descend();
        if !glob::has_magic(pattern) {
            let only = Location::new(compilation, pattern)?;
            return Ok(if only.node()?.is_some() || only.is_link()? { vec![only] } else { Vec::new() });
        }
        let ((folder, last), mut found) = (split(pattern), Vec::new());
        let folders = match folder {
            "" => vec![Location::new(compilation, "")?],
            _ => Location::glob(compilation, folder)?,
        };
        for folder in folders {
            if !folder.path.is_empty() && folder.node()? != Some(Node::Directory) {
                continue;
            }
            if glob::has_magic(last) {
                let fits =
                    |name: &&String| glob::matches(last, name) && (last.starts_with('.') || !name.starts_with('.'));
                found.extend(folder.names()?.iter().filter(fits).map(|name| folder.child(name)));
            } else if folder.child(last).node()?.is_some() {
                found.push(folder.child(last));
            }
        }
        found.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(found)
    }

    /// `name` is one part of a path.
    pub fn child(&self, name: &str) -> Self {
        budget::take(self.path.len() + name.len());
        let below = |parent: &str| join(parent, name).trim_end_matches('/').to_owned();
        let in_git = self.in_git.as_ref().map(|(root, parent)| (*root, below(parent)));
        Location {
            run: self.run,
            path: join(&self.path, name),
            here: self.run.path_here(join(&self.path, name).as_ref()).unwrap_or_else(|_| self.here.join(name)),
            in_git,
        }
    }

    /// For what only a real file has.
    pub fn on_disk(&self) -> Result<&Path, String> {
        match self.in_git {
            None => Ok(&self.here),
            Some(_) => Err(format!("{} is in a git remote, and remotes have no checkout", shorten(&self.path))),
        }
    }

    /// What the path leads to, with links followed.
    pub fn node(&self) -> Result<Option<Node>, String> {
        budget::spend(50);
        let Some((root, below)) = &self.in_git else {
            return Ok(self.unless_absent(fs::metadata(&self.here))?.map(|metadata| match metadata {
                _ if metadata.is_file() => Node::File,
                _ if metadata.is_dir() => Node::Directory,
                _ => Node::Special,
            }));
        };
        if self.read_blob(root, below)?.is_some() {
            return Ok(Some(Node::File));
        }
        Ok((below.is_empty() || !self.names()?.is_empty()).then_some(Node::Directory))
    }

    /// A commit is seen with its links followed.
    pub fn is_link(&self) -> Result<bool, String> {
        Ok(self.in_git.is_none()
            && self.unless_absent(fs::symlink_metadata(&self.here))?.is_some_and(|own| own.is_symlink()))
    }

    /// The names in a directory, sorted.
    pub fn names(&self) -> Result<BTreeSet<String>, String> {
        let mut names = BTreeSet::new();
        let mut add = |name: &str| {
            if names.insert(name.to_owned()) {
                budget::take(64 + name.len());
            }
        };
        if let Some((root, below)) = &self.in_git {
            let files = root.snapshot.files()?;
            let start = join(below, "");
            budget::spend(files.len());
            for file in files.iter() {
                let mounted = root.mountpoint.as_ref().map(|mountpoint| join(mountpoint.as_str(), file.as_str()));
                let rest = mounted.as_deref().unwrap_or(file.as_str()).strip_prefix(&start);
                rest.and_then(|rest| rest.split('/').next()).map(&mut add);
            }
        } else {
            for entry in fs::read_dir(self.here.join(".")).map_err(|error| self.failed(error))? {
                budget::spend(10);
                let name = entry.map_err(|error| self.failed(error))?.file_name();
                add(name.to_str().ok_or_else(|| format!("a name in {} is not UTF-8", shorten(&self.path)))?);
            }
        }
        Ok(names)
    }

    pub fn read(&self) -> Result<&'a [u8], String> {
        Ok(self.read_named()?.1)
    }

    pub fn read_source(&self) -> Result<SourceFile<'a>, Failure> {
        let (name, bytes) = self.read_named().map_err(|cause| Failure::new("read", cause).in_file(&self.path))?;
        as_source(name, bytes)
    }

    pub fn source_if_any(&self) -> Result<Option<SourceFile<'a>>, Failure> {
        self.read_source().map(Some).or_else(|failure| if self.node() == Ok(None) { Ok(None) } else { Err(failure) })
    }

    fn read_named(&self) -> Result<(&'a str, &'a [u8]), String> {
        let run = self.run;
        let limits = &self.run.config.limits;
        budget::spend(100);
        let found = match &self.in_git {
            Some((root, below)) => self.read_blob(root, below)?,
            None => {
                let here = self.here.to_string_lossy();
                let (folder, name) = split(&here);
                let folder = Directory::new(folder.into(), true, limits);
                let bytes = RelPath::new(name).ok().map(|name| folder.read(&name, limits.pillar_file_bytes));
                bytes.transpose()?.flatten().map(|bytes| (here.strip_prefix("./").unwrap_or(&here).to_owned(), bytes))
            }
        };
        let (name, bytes) = found.ok_or_else(|| format!("there is no regular file {}", shorten(&self.path)))?;
        let name = run.arena.text(&name);
        run.note_read(name, self.in_git.as_ref().and_then(|(root, _)| root.snapshot.origin()));
        budget::take(bytes.len());
        Ok((name, run.arena.hold(bytes).as_slice()))
    }

    fn read_blob(&self, root: &Root, below: &str) -> Result<Option<Content>, String> {
        let Some(inner) = RelPath::new(below).ok().and_then(|path| root.inner(&path)) else { return Ok(None) };
        let bytes = root.snapshot.read(&inner, self.run.config.limits.pillar_file_bytes)?;
        Ok(bytes.map(|bytes| (root.snapshot.location(inner.as_str()), bytes)))
    }

    /// A directory that we may not search is an error, where Python would say that there is no such file.
    fn unless_absent<T>(&self, result: io::Result<T>) -> Result<Option<T>, String> {
        use ErrorKind::{InvalidFilename, InvalidInput, NotADirectory, NotFound};
        match result {
            Err(error) if matches!(error.kind(), NotFound | NotADirectory | InvalidFilename | InvalidInput) => Ok(None),
            Err(error) if error.raw_os_error() == Some(libc::ELOOP) => Ok(None),
            other => other.map(Some).map_err(|error| self.failed(error)),
        }
    }

    pub fn failed(&self, error: io::Error) -> String {
        format!("cannot read {}: {error}", shorten(&self.path))
    }
}

impl Environment {
    /// The state tree, which is where Salt looks for `salt://` paths and for the imports of a template that is no SLS.
    pub fn of_file_roots(run: &Run<'_>, name: &str) -> Result<Environment, String> {
        let config = run.config;
        let env = SaltEnv::new(name).map_err(|error| error.to_string())?;
        let served = |snapshot: Arc<dyn Snapshot>| Root::served(snapshot, None, gitfs::place(config, name));
        let mut roots = Vec::new();
        for backend in &config.fileserver_backend {
            match backend {
                Backend::Roots => {
                    run.watch(&config.file_roots, Some(name))?;
                    let paths = config.file_roots.serving(&env);
                    let paths = paths.iter().flatten().map(|path| path.as_path());
                    roots.extend(Environment::of_directories(run, name, paths, config.fileserver_followsymlinks).roots);
                }
                other if config.detached.is_some() => {
                    roots.push(served(Arc::new(Unavailable(format!("what {} serves {WITHOUT_MASTER}", other.name())))));
                }
                Backend::Gitfs => {
                    roots.extend(Remotes::new(config, &run.evaluator.mirrors).mounts(name).map(|mount| match mount {
                        Ok(mount) => Root { mountpoint: mount.mountpoint.cloned(), ..served(mount.export) },
                        Err(reason) => served(Arc::new(Unavailable(reason))),
                    }))
                }
                Backend::Minionfs if name != config.minionfs.env => {}
                Backend::Minionfs => roots.push(served(Arc::new(Minionfs(run.evaluator.config.clone())))),
                Backend::Python(backend) => {
                    let files = run.evaluator.python.files.clone();
                    roots.push(served(Arc::new(ForeignTree { files, backend: backend.clone(), env: env.clone() })));
                }
            }
        }
        Ok(Environment { name: name.to_owned(), roots })
    }

    pub fn of_directories<'p>(run: &Run<'_>, name: &str, paths: impl Iterator<Item = &'p Path>, follow: bool) -> Self {
        Environment { name: name.to_owned(), roots: paths.map(|path| Root::of_directory(run, path, follow)).collect() }
    }
}
