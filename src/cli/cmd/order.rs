//! The job that a command line asks for.

use super::target::Target;
use crate::cli::{USAGE, words};
use crate::client::Job;
use crate::config::Config;
use crate::model::Arena;
use crate::model::pack::{Map, Pack};
use crate::yaml;

/// Salt's exit status when arguments cannot be shared out among several functions.
const UNEVEN: u8 = 42;

/// The flags that go into the job.
#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// Returners that the minions also send their results to, separated by commas
    #[arg(long = "return", value_name = "RETURNER")]
    returners: Option<String>,
    /// Which of the returner's configurations to use
    #[arg(long, alias = "return_config", value_name = "NAME")]
    return_config: Option<String>,
    /// Options for the returner
    #[arg(long, alias = "return_kwargs", value_name = "YAML")]
    return_kwargs: Option<String>,
    /// Data that comes back with each return
    #[arg(long, value_name = "YAML")]
    metadata: Option<String>,
    /// The executors that minions run the function with
    #[arg(long, value_name = "YAML")]
    module_executors: Option<String>,
    /// Options for the executors
    #[arg(long, value_name = "YAML")]
    executor_opts: Option<String>,
    /// Have minions of Salt 3008 fire an event when they take the job
    #[arg(long)]
    start_event: bool,
    /// What separates the arguments of several functions
    #[arg(long, value_name = "TEXT", default_value = ",", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    args_separator: String,
    /// Keyword arguments to pass as text and not as YAML
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    no_parse: Vec<String>,
}

impl Options {
    /// An error comes with its exit status.
    pub fn job(&self, target: &Target, function: &str, given: &[String], config: &Config) -> Result<Job, (String, u8)> {
        let functions: Vec<_> = function.split(',').collect();
        let shares = if functions.len() > 1 { self.shared_out(given, functions.len()) } else { vec![given.to_vec()] };
        if shares.len() != functions.len() {
            let wanted = functions.len();
            let found = shares.len();
            let separator = &self.args_separator;
            let problem =
                format!("{wanted} functions need {wanted} lists of arguments separated by '{separator}', not {found}");
            return Err((problem, UNEVEN));
        }
        let arena = Arena::default();
        let job = config.limits.render_budget().run(|| {
            let typed: Vec<_> = shares.iter().map(|share| words::for_job(&arena, share, &self.no_parse)).collect();
            let (function, arguments) = match typed[..] {
                [only] => (function.packed(), only.packed()),
                _ => (functions[..].packed(), typed[..].packed()),
            };
            let data = [
                ("ret_kwargs", &self.return_kwargs),
                ("metadata", &self.metadata),
                ("module_executors", &self.module_executors),
                ("executor_opts", &self.executor_opts),
            ];
            let options = data.iter().fold(Map::new(), |options, (name, text)| {
                options.with_some(name, text.as_deref().map(|text| yaml::argument(&arena, text)))
            });
            let options = options.with_some("start_event", self.start_event.then_some(true));
            Job {
                target: target.expanded.clone(),
                delimiter: target.delimiter.clone(),
                function,
                arguments,
                returners: self.returners.clone().unwrap_or_default(),
                options: options.with_some("ret_config", self.return_config.as_deref()).finish(),
            }
        });
        job.map_err(|abort| (format!("the arguments: {abort}"), USAGE))
    }

    /// Separators that stand alone count if there are just enough of them; otherwise so do those within words.
    fn shared_out(&self, given: &[String], functions: usize) -> Vec<Vec<String>> {
        let shares: Vec<_> = given.split(|word| *word == self.args_separator).map(<[_]>::to_vec).collect();
        if shares.len() == functions {
            return shares;
        }
        let mut shares = Vec::new();
        let mut share = Vec::new();
        for word in given {
            for (number, part) in word.split(&self.args_separator).enumerate() {
                if number > 0 {
                    shares.push(std::mem::take(&mut share));
                }
                if !part.is_empty() || word.is_empty() {
                    share.push(part.to_owned());
                }
            }
        }
        shares.push(share);
        shares
    }
}
