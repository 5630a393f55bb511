//! `master pillar ...`: renders without the daemon, by the path that minions' requests take.

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use crate::config::Config;
use crate::model::pack::Pack;
use crate::model::{Arena, MinionId, Packed, json};
use crate::services::pillar::{Lens, Pillars, Request};
use crate::yaml::{self, Dialect};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the pillar that a minion would get, secrets included. Exits 1 if it has _errors
    Render {
        id: String,
        #[arg(long, value_name = "FILE")]
        grains: Option<PathBuf>,
        #[arg(long, value_name = "ENV")]
        pillarenv: Option<String>,
        #[arg(long, value_name = "ENV")]
        saltenv: Option<String>,
        #[arg(long, value_parser = ["json"])]
        out: Option<String>,
    },
}

pub fn run(command: Command, config: Arc<Config>) -> ExitCode {
    render(command, config).unwrap_or_else(|problem| super::fail(problem, 2))
}

fn render(command: Command, config: Arc<Config>) -> Result<ExitCode, String> {
    let Command::Render { id, grains, pillarenv, saltenv, .. } = command;
    let (pillars, arena) = (Pillars::new(config.clone())?, Arena::default());
    let text = grains.map(std::fs::read_to_string).transpose().map_err(|error| error.to_string())?.unwrap_or_default();
    let grains = json::parse(&arena, &text).or_else(|_| yaml::load(&arena, &text, Dialect::Plain));
    let grains = grains.map_err(|error| error.to_string())?.packed();
    let grains = Packed::parse(&grains).map_err(|error| error.to_string())?;
    let id = MinionId::new(&id).map_err(|error| error.to_string())?;
    let request = Request { id, grains, saltenv, pillarenv, overrides: None, extra: None, ext: false };
    let fetched = |remote| Some((pillars.mirrors.fetch_now(&remote), remote));
    let views =
        config.pillar.git_remotes().into_iter().filter_map(fetched).map(|(view, remote)| (remote, view)).collect();
    let lens = Lens { views, ..Lens::default() };
    let rendered = pillars.render(&arena, &request, &lens);
    rendered.errors.iter().for_each(|fault| eprintln!("error: {fault}"));
    rendered.warnings.iter().for_each(|fault| eprintln!("warning: {fault}"));
    let style = json::Style { indent: Some("    "), sort_keys: false, ascii: false, separators: None, lenient: true };
    println!("{}", json::dump(rendered.pillar(&arena), style)?);
    Ok(ExitCode::from(u8::from(!rendered.errors.is_empty())))
}
