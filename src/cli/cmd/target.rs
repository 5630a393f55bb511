//! The target on the command line.

use crate::config::Config;
use crate::model::pack::Pack;
use crate::model::target::{self, Kind, Subject};
use crate::model::text::brief;
use crate::model::{MinionId, Value, net};
use crate::services::jobs::forecast;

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

pub struct Target {
    /// As Salt names it.
    pub kind: &'static str,
    text: String,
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
            (self.compound || self.nodegroup, "compound"),
        ];
        let kind = kinds.iter().find(|(is_chosen, _)| *is_chosen).map_or("glob", |(_, kind)| kind);
        let read = || {
            let text = match kind {
                "list" if given.contains(',') => given.replace(' ', ""),
                "list" => given.split_whitespace().collect::<Vec<_>>().join(","),
                "compound" if self.nodegroup => target::without_nodegroups(&format!("N@{given}"), &config.nodegroups)?,
                "compound" => target::without_nodegroups(given, &config.nodegroups)?,
                _ => given.into(),
            };
            let target = Target { kind, text, delimiter: self.delimiter.clone() };
            target.check(config).map(|()| target)
        };
        let target = config.limits.render_budget().run(read).unwrap_or_else(|abort| Err(abort.to_string()));
        target.map_err(|problem| format!("cannot use '{}': {}", brief(given), brief(&problem)))
    }
}

impl Target {
    pub fn packed(&self) -> Vec<u8> {
        match self.kind {
            "list" => self.text.split(',').collect::<Vec<_>>()[..].packed(),
            _ => self.text.packed(),
        }
    }

    pub fn preview(&self, config: &Config) -> Result<Vec<MinionId>, String> {
        let kind = Kind::named(self.kind).map_err(|error| error.to_string())?;
        forecast::preview(config, kind, &self.text, &self.delimiter)
    }

    fn check(&self, config: &Config) -> Result<(), String> {
        let nobody = Subject { id: "", grains: Value::None, pillar: Value::None, nodegroups: &config.nodegroups };
        match Kind::named(self.kind).map_err(|error| error.to_string())? {
            Kind::Subnet if net::network(&self.text).is_none() => Err("it is not an address or a subnet".into()),
            Kind::Grain(_) | Kind::Pillar(_) if !self.text.contains(&self.delimiter) => {
                Err(format!("it needs '{}' between the key and the value", self.delimiter))
            }
            kind => nobody.matches(kind, &self.text, &self.delimiter).map(drop).map_err(|error| error.to_string()),
        }
    }
}
