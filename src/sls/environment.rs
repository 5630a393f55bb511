//! One environment's pillar roots, read as a single tree in which the first root that has a path supplies it.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use super::run::Run;
use crate::config::roots::ANY_ENV;
use crate::model::{RelPath, SaltEnv, budget, glob};
use crate::render::Failure;
use crate::render::jinja::{Place, SourceFile};
use crate::source::Snapshot;

/// A saltenv or pillarenv, with its roots in the order in which they are searched.
#[derive(Clone)]
pub struct Environment {
    pub name: String,
    pub roots: Vec<Root>,
}

/// One directory or git commit that an environment takes files from.
#[derive(Clone)]
pub struct Root {
    pub snapshot: Arc<dyn Snapshot>,
    pub mountpoint: Option<RelPath>,
    /// What `opts.pillar_roots` and `tplpath` show. For git no such directory exists.
    pub path: String,
    /// It is a proposed change, which stands in for what is served.
    pub is_proposed: bool,
}

/// A file that was read from an environment, with the paths by which templates know it.
#[derive(Clone, Copy)]
pub struct File<'a> {
    pub source: SourceFile<'a>,
    /// Within the environment.
    pub relative: &'a str,
    pub absolute: &'a str,
}

/// The bytes of a file, with the root that supplies it and its path there.
type Found<'e> = (Arc<Vec<u8>>, &'e Root, RelPath);

impl Root {
    pub fn served(snapshot: Arc<dyn Snapshot>, mountpoint: Option<RelPath>, path: String) -> Root {
        Root { snapshot, mountpoint, path, is_proposed: false }
    }

    pub fn of_directory(run: &Run<'_>, path: &Path, follows_links: bool) -> Root {
        let root = Root::served(run.tree_at(path, follows_links), None, path.to_string_lossy().into_owned());
        Root { is_proposed: run.in_checkout(path).is_some(), ..root }
    }

    /// Every file, as the environment has it.
    pub fn paths(&self) -> Result<Vec<String>, String> {
        let prefix = self.prefix();
        Ok(self.snapshot.files()?.iter().map(|path| format!("{prefix}{path}")).collect())
    }

    fn prefix(&self) -> String {
        self.mountpoint.as_ref().map_or_else(String::new, |path| format!("{path}/"))
    }

    /// The path within the snapshot, if `path` is below the mountpoint.
    pub fn inner(&self, path: &RelPath) -> Option<RelPath> {
        let Some(mountpoint) = &self.mountpoint else { return Some(path.clone()) };
        RelPath::new(path.as_str().strip_prefix(mountpoint.as_str())?.strip_prefix('/')?).ok()
    }
}

impl Environment {
    /// Those of `pillar_roots`. The entry `__env__` serves `wanted`, if that has none of its own.
    pub fn configured(run: &Run<'_>, wanted: &str) -> Vec<Environment> {
        let roots = &run.config.pillar.roots;
        let named = roots.by_env.iter().filter(|(name, _)| name != ANY_ENV).map(|(name, paths)| (name.as_str(), paths));
        let dynamic =
            SaltEnv::new(wanted).ok().filter(|_| roots.named(wanted).is_none()).and_then(|env| roots.serving(&env));
        let all = named.chain(dynamic.iter().map(|paths| (wanted, paths)));
        all.map(|(name, paths)| Environment {
            name: name.to_owned(),
            roots: paths.iter().map(|path| Root::of_directory(run, path, true)).collect(),
        })
        .collect()
    }

    pub fn exists_on_disk(&self, run: &Run<'_>) -> bool {
        self.roots.iter().any(|root| run.path_here(root.path.as_ref()).ok().is_none_or(|path| path.is_dir()))
    }

    pub fn find(&self, run: &Run<'_>, path: &RelPath) -> Result<Option<Found<'_>>, String> {
        for root in &self.roots {
            budget::spend(50);
            let Some(inner) = root.inner(path) else { continue };
            if let Some(bytes) = root.snapshot.read(&inner, run.config.limits.pillar_file_bytes)? {
                return Ok(Some((bytes, root, inner)));
            }
        }
        Ok(None)
    }

    pub fn read<'a>(&self, run: &Run<'a>, path: &RelPath) -> Result<Option<File<'a>>, Failure> {
        let found = self.find(run, path).map_err(|cause| Failure::new("read", cause).in_file(path.as_str()))?;
        let Some((bytes, root, inner)) = found else { return Ok(None) };
        let name = run.arena.text(&root.snapshot.location(inner.as_str()));
        run.note_read(name, root.snapshot.origin());
        budget::take(bytes.len());
        let source = as_source(name, run.arena.hold(bytes).as_slice())?;
        let absolute = run.arena.text(&[root.path.trim_end_matches('/'), "/", path.as_str()].concat());
        Ok(Some(File { source, relative: &absolute[absolute.len() - path.as_str().len()..], absolute }))
    }

    pub fn read_sls<'a>(&self, run: &Run<'a>, name: &str) -> Result<Option<File<'a>>, Failure> {
        paths_of(name).find_map(|path| self.read(run, &path).transpose()).transpose()
    }

    /// The names that match a glob, sorted. A plain name is looked up, which spares listing the tree.
    pub fn sls_matching(&self, run: &Run<'_>, pattern: &str) -> Result<Vec<String>, String> {
        if glob::has_magic(pattern) {
            let start = &pattern[..pattern.find(['*', '?', '[']).unwrap_or(0)];
            return Ok(self.sls_names(run, start)?.into_iter().filter(|name| glob::matches(pattern, name)).collect());
        }
        // Such a name may reach a file, but it is not the name under which a listing has it.
        let is_listed = !pattern.contains('/') && pattern.split('.').all(|part| !part.is_empty());
        let found = paths_of(pattern).filter(|_| is_listed).find_map(|path| self.find(run, &path).transpose());
        // A file that cannot be read is reported when it is rendered.
        Ok(found.map(|_| pattern.to_owned()).into_iter().collect())
    }

    /// Every file that can be listed.
    pub fn paths(&self) -> Vec<String> {
        self.roots.iter().flat_map(|root| root.paths().unwrap_or_default()).collect()
    }

    /// The dotted name of each SLS that starts with `start`.
    pub fn sls_names(&self, run: &Run<'_>, start: &str) -> Result<BTreeSet<String>, String> {
        let mut names = BTreeSet::new();
        for root in &self.roots {
            let files = root.snapshot.files()?;
            budget::spend(files.len());
            let mountpoint = root.prefix();
            for stem in files.iter().filter_map(|path| path.as_str().strip_suffix(".sls")) {
                let dotted = mountpoint.bytes().chain(stem.bytes()).map(|byte| if byte == b'/' { b'.' } else { byte });
                let is_ignored = || stem.rsplit('/').skip(1).any(|folder| run.config.file_ignore.matches(folder));
                if dotted.take(start.len()).eq(start.bytes()) && !is_ignored() {
                    let path = [&mountpoint, stem].concat();
                    names.insert(path.strip_suffix("/init").unwrap_or(&path).replace('/', "."));
                }
            }
        }
        Ok(names)
    }
}

pub fn paths_of(sls: &str) -> impl Iterator<Item = RelPath> {
    let stem = sls.replace('.', "/");
    [".sls", "/init.sls"].into_iter().filter_map(move |end| RelPath::new(&[&stem, end].concat()).ok())
}

pub fn as_source<'a>(name: &'a str, bytes: &'a [u8]) -> Result<SourceFile<'a>, Failure> {
    str::from_utf8(bytes).map(|text| SourceFile { name, text }).map_err(|error| {
        let at = error.valid_up_to();
        let text = String::from_utf8_lossy(bytes);
        let line = bytes[..at].iter().filter(|&&byte| byte == b'\n').count() as u32 + 1;
        let cause = format!("the file is not UTF-8: it has the byte {:#04x}; save it as UTF-8", bytes[at]);
        Failure::new("read", cause).at(Place { file: SourceFile { name, text: &text }, line })
    })
}
