//! The target on the command line.

use crate::config::Config;
use crate::jobs::forecast;
use crate::model::target::{self, Expanded, Kind, Subject};
use crate::model::text::shorten;
use crate::model::{MinionId, Value};

/// The flags that choose the type of the target.
#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// Ids separated by commas or spaces
    #[arg(short = 'L', long, group = "kind")]
    list: bool,
    /// A regular expression on ids
    #[arg(short = 'E', long, group = "kind")]
    pcre: bool,
    /// GRAIN:GLOB
    #[arg(short = 'G', long, group = "kind")]
    grain: bool,
    /// GRAIN:REGEX
    #[arg(short = 'P', long, group = "kind")]
    grain_pcre: bool,
    /// PILLAR_KEY:GLOB
    #[arg(short = 'I', long, group = "kind")]
    pillar: bool,
    /// PILLAR_KEY:REGEX
    #[arg(short = 'J', long, group = "kind")]
    pillar_pcre: bool,
    /// An address or a subnet
    #[arg(short = 'S', long, group = "kind")]
    ipcidr: bool,
    /// Such as 'web-* and not G@os:Debian'
    #[arg(short = 'C', long, group = "kind")]
    compound: bool,
    /// One of nodegroups in the configuration
    #[arg(short = 'N', long, group = "kind")]
    nodegroup: bool,
    /// What separates the levels of a grain or a pillar key
    #[arg(long, default_value = ":", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    delimiter: String,
}

/// A target with its nodegroups resolved, ready to be sent.
pub struct Target {
    pub expanded: Expanded,
    pub delimiter: String,
}

impl Options {
    pub fn read(&self, given: &str, config: &Config) -> Result<Target, String> {
        let kinds = [
            (self.list, "list"),
            (self.pcre, "pcre"),
            (self.grain, "grain"),
            (self.grain_pcre, "grain_pcre"),
            (self.pillar, "pillar"),
            (self.pillar_pcre, "pillar_pcre"),
            (self.ipcidr, "ipcidr"),
            (self.compound, "compound"),
            (self.nodegroup, "nodegroup"),
        ];
        let kind = kinds.iter().find(|(is_chosen, _)| *is_chosen).map_or("glob", |(_, kind)| kind);
        if config.is_doubtful && (self.nodegroup || self.compound && given.contains("N@")) {
            return Err("a nodegroup cannot be used while the configuration has faults: it may lack a part".into());
        }
        let read = || {
            let expanded = match Kind::named(kind)? {
                Kind::List if given.contains(',') => {
                    Expanded::list(given.split(',').map(|id| id.replace(' ', "")).collect())
                }
                Kind::List => Expanded::list(given.split_whitespace().map(String::from).collect()),
                kind => Expanded::new(kind, given, &config.nodegroups)?,
            };
            let target = Target { expanded, delimiter: self.delimiter.clone() };
            target.check(config).map(|()| target)
        };
        let target = match config.limits.render_budget().run(read) {
            Ok(target) => target.map_err(|error| error.to_string()),
            Err(abort) => Err(abort.to_string()),
        };
        target.map_err(|problem| format!("cannot use '{}': {}", shorten(given), shorten(&problem)))
    }
}

impl Target {
    pub fn preview(&self, config: &Config) -> Result<Vec<MinionId>, String> {
        forecast::preview(config, &self.expanded, &self.delimiter)
    }

    fn check(&self, config: &Config) -> Result<(), target::Error> {
        let nobody = Subject { id: "", grains: Value::None, pillar: Value::None, nodegroups: &config.nodegroups };
        let text = self.expanded.expression();
        match self.expanded.kind() {
            Kind::Grain(_) | Kind::Pillar(_) if !text.contains(&self.delimiter) => {
                Err(target::Error::Invalid(format!("it needs '{}' between the key and the value", self.delimiter)))
            }
            kind => nobody.matches(kind, text, &self.delimiter).map(drop),
        }
    }
}
