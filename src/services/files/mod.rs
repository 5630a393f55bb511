//! The file server: Salt's replies to a minion's questions about `file_roots`.

mod roots;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::fs::Metadata;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use flate2::Compression;
use flate2::read::GzEncoder;

use self::roots::{Found, Listing, Roots};
use crate::config::Config;
use crate::model::pack::{Bin, Map, Pack, Verbatim, array_header};
use crate::model::{Arena, Fields, NameError, Packed, RelPath, SaltEnv};

/// What `_master_opts` gives beside `file_roots`: the first three always, the rest unless `env_only`.
const STATE_OPTIONS: [&str; 15] = [
    "top_file_merging_strategy",
    "env_order",
    "default_top",
    "renderer",
    "failhard",
    "state_top",
    "state_top_saltenv",
    "nodegroups",
    "state_auto_order",
    "state_events",
    "state_aggregate",
    "jinja_env",
    "jinja_sls_env",
    "jinja_lstrip_blocks",
    "jinja_trim_blocks",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Query {
    Envs,
    FileList,
    DirList,
    EmptyDirs,
    SymlinkList,
    Hash,
    HashAndStat,
    Find,
    Serve,
    MasterOpts,
}

pub struct Files {
    config: Arc<Config>,
    roots: Roots,
    state_options: Vec<(&'static str, Vec<u8>)>,
}

impl Query {
    pub fn named(cmd: &str) -> Option<Query> {
        Some(match cmd {
            "_file_envs" => Query::Envs,
            "_file_list" => Query::FileList,
            "_dir_list" => Query::DirList,
            "_file_list_emptydirs" => Query::EmptyDirs,
            "_symlink_list" => Query::SymlinkList,
            "_file_hash" => Query::Hash,
            "_file_hash_and_stat" => Query::HashAndStat,
            "_file_find" => Query::Find,
            "_serve_file" => Query::Serve,
            "_master_opts" => Query::MasterOpts,
            _ => return None,
        })
    }
}

impl Files {
    pub fn new(config: Arc<Config>) -> Self {
        let opts = config.opts();
        let state_options = STATE_OPTIONS.map(|name| (name, opts.get(name).packed())).into();
        Files { roots: Roots::new(config.clone()), state_options, config }
    }

    /// Blocks on the disk. An error must make the minion raise: it takes any ordinary reply for the whole truth,
    /// and deletes what a list lacks.
    pub fn answer(&self, query: Query, load: &Fields<'_>) -> Result<Vec<u8>, String> {
        match query {
            Query::Envs => Ok(self.envs().packed()),
            Query::FileList => self.list(Listing::Files, load),
            Query::DirList => self.list(Listing::Dirs, load),
            Query::EmptyDirs => self.list(Listing::EmptyDirs, load),
            Query::SymlinkList => self.symlinks(load),
            Query::Hash => self.hash(self.find(load, saltenv(load))?.as_ref()),
            Query::HashAndStat => {
                let found = self.find(load, saltenv(load))?;
                let stat = found.as_ref().map(|found| Stat(&found.metadata)).packed();
                Ok([Verbatim(&self.hash(found.as_ref())?), Verbatim(&stat)].packed())
            }
            Query::Find => Ok(match self.find(load, saltenv(load).or_else(|| Some("base".into())))? {
                Some(found) => Map::new()
                    .with("path", &found.location)
                    .with("rel", &found.path)
                    .with("stat", Stat(&found.metadata))
                    .with("back", "roots"),
                None => Map::new().with("path", "").with("rel", ""),
            }
            .finish()),
            Query::Serve => self.serve(load),
            Query::MasterOpts => Ok(self.master_opts(load)),
        }
    }

    fn envs(&self) -> Vec<&str> {
        self.config.file_roots.envs().collect::<BTreeSet<_>>().into_iter().collect()
    }

    fn list(&self, listing: Listing, load: &Fields<'_>) -> Result<Vec<u8>, String> {
        let mut paths = Vec::new();
        if let Some(env) = saltenv(load).and_then(|env| valid(SaltEnv::new(&env))) {
            paths = self.roots.list(listing, &env, prefix(load))?;
        }
        paths.sort_unstable();
        paths.dedup();
        Ok(paths.packed())
    }

    fn symlinks(&self, load: &Fields<'_>) -> Result<Vec<u8>, String> {
        let Some(env) = saltenv(load).and_then(|env| valid(SaltEnv::new(&env))) else { return Ok(Map::new().finish()) };
        let links = self.roots.symlinks(&env, prefix(load))?;
        Ok(links.iter().fold(Map::new(), |map, (path, target)| map.with(path, target)).finish())
    }

    /// The path may end in `?saltenv=ENV&index=ROOT`, unless it starts with `|`.
    fn find(&self, load: &Fields<'_>, env: Option<String>) -> Result<Option<Found>, String> {
        let (Some(text), Some(env)) = (load.str("path"), env) else { return Ok(None) };
        let mut parts = text.split('?');
        let (path, query) = match text.starts_with('|') {
            true => (text.trim_start_matches('|'), ""),
            false => (parts.next().unwrap_or_default(), parts.next().unwrap_or_default()),
        };
        let argument = |name: &str| query.rsplit('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
        let Ok(index) = argument("index").map(str::parse).transpose() else { return Ok(None) };
        // Minions ask after `salt://` and `salt://.` in earnest, so those are not worth a warning.
        if ["", ".", "./"].contains(&path) {
            return Ok(None);
        }
        match (valid(SaltEnv::new(argument("saltenv").unwrap_or(&env))), valid(RelPath::new(path))) {
            (Some(env), Some(path)) => self.roots.find(&env, path, index),
            _ => Ok(None),
        }
    }

    fn hash(&self, found: Option<&Found>) -> Result<Vec<u8>, String> {
        let Some(found) = found else { return Ok("".packed()) };
        Ok(Map::new().with("hash_type", self.config.hash_type).with("hsum", &*self.roots.digest(found)?).finish())
    }

    fn serve(&self, load: &Fields<'_>) -> Result<Vec<u8>, String> {
        let (Some(offset), Some(found)) = (load.raw("loc"), self.find(load, saltenv(load))?) else {
            return Ok(Map::new().with("data", "").with("dest", "").finish());
        };
        let offset = offset.int().and_then(|offset| u64::try_from(offset).ok());
        let offset = offset.ok_or_else(|| format!("the offset asked of {} is not a whole number", found.name()))?;
        let length = found.metadata.len().saturating_sub(offset).min(self.config.file_buffer_size as u64);
        let gzip = load.get("gzip").filter(|level| level.is_truthy() && length > 0);
        let chunk = read_chunk(&found, offset, length, gzip.map(gzip_level).transpose()?);
        let chunk = chunk.map_err(|error| format!("cannot read {}: {error}", found.name()))?;
        // The chunk comes last, so that the reply is allocated once at its full size.
        Ok(Map::new().with("dest", &found.path).with_some("gzip", gzip).with("data", Bin(&chunk)).finish())
    }

    fn master_opts(&self, load: &Fields<'_>) -> Vec<u8> {
        let envs = self.envs().into_iter().fold(Map::new(), |map, env| map.with(env, Packed::EMPTY_ARRAY));
        let options = self.state_options.iter().take(if load.flag("env_only") { 3 } else { STATE_OPTIONS.len() });
        options.fold(Map::new().with("file_roots", envs), |map, (name, value)| map.with(name, Verbatim(value))).finish()
    }
}

/// The ten numbers of Python's `os.stat`.
struct Stat<'a>(&'a Metadata);

impl Pack for Stat<'_> {
    fn pack(&self, out: &mut Vec<u8>) {
        let file = self.0;
        let (mode, user, group) = (file.mode().into(), file.uid().into(), file.gid().into());
        array_header(out, 10);
        [mode, file.ino(), file.dev(), file.nlink(), user, group, file.size()].iter().for_each(|field| field.pack(out));
        [file.atime(), file.mtime(), file.ctime()].iter().for_each(|time| time.pack(out));
    }
}

/// `saltenv=2024` on a command line arrives as a number, which Salt turns back into text.
fn saltenv(load: &Fields<'_>) -> Option<String> {
    let env = load.raw("saltenv").filter(|env| !env.is_map() && !env.is_array())?;
    match env.bytes() {
        Some(_) => env.str().map(str::to_owned),
        None => Some(env.to_value(&Arena::default()).to_string()),
    }
}

fn prefix<'a>(load: &Fields<'a>) -> &'a str {
    load.str("prefix").unwrap_or_default().trim_matches('/')
}

/// Salt answers a bad name as it does an unknown one.
fn valid<T>(name: Result<T, NameError>) -> Option<T> {
    name.inspect_err(|error| tracing::warn!("refused a file request: {error}")).ok()
}

fn gzip_level(level: Packed<'_>) -> Result<Compression, String> {
    match level.int() {
        Some(level @ 1..=9) => Ok(Compression::new(level as u32)),
        Some(-1) => Ok(Compression::default()),
        _ if level.raw() == true.packed() => Ok(Compression::fast()),
        _ => Err("gzip must be a level of compression from 1 to 9".into()),
    }
}

fn read_chunk(found: &Found, offset: u64, length: u64, gzip: Option<Compression>) -> io::Result<Vec<u8>> {
    let mut chunk = Vec::with_capacity(length as usize);
    if length > 0 {
        (&found.file).seek(SeekFrom::Start(offset))?;
        let mut plain = (&found.file).take(length);
        match gzip {
            Some(level) => GzEncoder::new(plain, level).read_to_end(&mut chunk)?,
            None => plain.read_to_end(&mut chunk)?,
        };
    }
    Ok(chunk)
}
