//! Which SLS files react to which tags. One map belongs to one configuration.
//!
//! In Salt 3007: `salt.utils.reactor.Reactor.list_reactors`.

use std::path::Path;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};

use crate::config::places::Lines;
use crate::config::reactor::Rule;
use crate::config::{Config, Diagnostic, Location};
use crate::model::text::without_bom;
use crate::model::{Arena, glob};
use crate::store::disk;
use crate::yaml::{self, Dialect};

/// The rules of the `reactor` option, read again when their file changes.
pub struct ReactorMap {
    config: Arc<Config>,
    rules: RwLock<Vec<Rule>>,
    /// The digest of the file that the rules came from.
    seen: Mutex<Option<[u8; 32]>>,
}

impl ReactorMap {
    /// Where the rules are in a file, it has none before [`ReactorMap::refresh`].
    pub fn new(config: Arc<Config>) -> Self {
        ReactorMap { rules: config.reactor.rules.clone().into(), seen: Mutex::default(), config }
    }

    /// Reads the file, if there is one, and logs its new warnings. After a fault the last good rules stay.
    pub fn refresh(&self) -> Result<(), String> {
        Ok(self.read(|warning| tracing::warn!("{warning}"))?)
    }

    pub fn read(&self, mut warn: impl FnMut(Diagnostic)) -> Result<(), Diagnostic> {
        let Some(path) = &self.config.reactor.file else { return Ok(()) };
        let content = disk::read(path, self.config.limits.pillar_file_bytes as u64).map_err(|error| error.to_string());
        let content = content.and_then(|content| content.ok_or_else(|| format!("there is no file {}", path.display())));
        let option = self.config.places.of("reactor");
        let content = content.map_err(|cause| Diagnostic::error(format!("reactor: {cause}")).at(option))?;
        let digest = Some(openssl::sha::sha256(&content));
        let mut seen = self.seen.lock();
        if *seen != digest {
            let file = Location::of_file(path);
            let warn = |problem| warn(Diagnostic::warning(format!("the reactor's map {problem}")).at(&file));
            let rules = self.config.limits.render_budget().run(|| parse(path, &content, warn));
            *self.rules.write() = rules.map_err(|abort| Diagnostic::error(abort.to_string()).at(&file))??;
            *seen = digest;
        }
        Ok(())
    }

    pub fn reacts_to(&self, tag: &str) -> bool {
        self.rules.read().iter().any(|rule| glob::matches(&rule.tag, tag))
    }

    /// In the order of the rules.
    pub fn files_for(&self, tag: &str) -> Vec<String> {
        let rules = self.rules.read();
        rules.iter().filter(|rule| glob::matches(&rule.tag, tag)).flat_map(|rule| rule.files.clone()).collect()
    }

    pub fn rules(&self) -> Vec<Rule> {
        self.rules.read().clone()
    }

    /// False if the tag has a rule already.
    pub fn add(&self, rule: Rule) -> bool {
        let mut rules = self.rules.write();
        let is_new = rules.iter().all(|other| other.tag != rule.tag);
        rules.extend(is_new.then_some(rule));
        is_new
    }

    pub fn delete(&self, tag: &str) -> bool {
        let mut rules = self.rules.write();
        let position = rules.iter().position(|rule| rule.tag == tag);
        position.map(|position| rules.remove(position)).is_some()
    }
}

fn parse(path: &Path, content: &[u8], warn: impl FnMut(String)) -> Result<Vec<Rule>, Diagnostic> {
    let fault = |text: &[u8], offset, cause: &str| {
        Diagnostic::error(format!("the reactor's map cannot be used: {cause}"))
            .at(&Lines::new(path, text).place(offset))
    };
    let text = str::from_utf8(content).map_err(|error| fault(content, error.valid_up_to(), "it is not UTF-8"))?;
    let arena = Arena::default();
    let text = without_bom(text);
    let written = yaml::load(&arena, text, Dialect::Plain);
    let written = written.map_err(|error| fault(text.as_bytes(), error.offset, &error.problem))?;
    // An empty file may be one that is being written, but one with only comments is meant.
    if written.is_none() && !text.trim().is_empty() {
        return Ok(Vec::new());
    }
    let entries = written.as_items().ok_or_else(|| fault(b"", 0, "it must be a list of tags with their SLS files"))?;
    Ok(Rule::list(&entries, warn))
}
