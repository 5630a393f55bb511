//! The minions in `master status`: their counts, and lines for those that need attention or are asked for.

use std::time::Duration;

use super::{ago, at};
use crate::inspect::status::{FleetStatus, MinionLine, Status};
use crate::model::MinionId;
use crate::model::text::{sanitize, suggestion};
use crate::model::time::parse_span;
use crate::store::activity::Highstate;

/// More lines than these are printed only when they are asked for.
const MOST_LINES: usize = 20;

/// Which minions to list. Several flags add up.
#[derive(clap::Args)]
pub struct Choice {
    /// Show only this minion
    #[arg(value_parser = MinionId::new, conflicts_with_all = ["all", "failed", "away", "stale"])]
    id: Option<MinionId>,
    /// List every minion, and not only those that need attention
    #[arg(long, conflicts_with_all = ["failed", "away", "stale"])]
    all: bool,
    /// List only the minions whose last highstate or pillar failed
    #[arg(long)]
    failed: bool,
    /// List only the minions that are not connected
    #[arg(long)]
    away: bool,
    /// List only the minions without a highstate in this time, such as 24h
    #[arg(long, value_name = "TIME", value_parser = parse_span)]
    stale: Option<Duration>,
}

impl Choice {
    /// It asks for some minions, and for nothing else.
    pub fn is_narrow(&self) -> bool {
        self.id.is_some() || self.failed || self.away || self.stale.is_some()
    }

    pub fn pick(&self, mut minions: Vec<MinionLine>) -> Result<Vec<MinionLine>, String> {
        if let Some(id) = self.id.as_ref().filter(|id| minions.iter().all(|minion| minion.id != **id)) {
            let near = suggestion(id.as_str(), minions.iter().map(|minion| minion.id.as_str()));
            return Err(format!("no accepted minion has the id '{id}'{near}"));
        }
        minions.retain(|minion| {
            let is_stale =
                |span| highstate(minion).is_none_or(|run| at(run.time).elapsed().is_ok_and(|age| age > span));
            self.id.as_ref() == Some(&minion.id)
                || self.failed && has_failed(minion)
                || self.away && is_away(minion)
                || self.stale.is_some_and(is_stale)
        });
        Ok(minions)
    }

    /// Those that have failed come first. Without a daemon all are away, which is no news.
    pub fn listed<'s>(&self, status: &'s Status) -> impl Iterator<Item = &'s MinionLine> {
        let is_all = self.all || self.is_narrow();
        let minions = &status.fleet.minions;
        let others = minions.iter().filter(move |it| is_all || status.is_running && is_away(it) && !has_failed(it));
        minions.iter().filter(move |it| !is_all && has_failed(it)).chain(others)
    }

    pub fn lines(&self, status: &Status) -> String {
        let mut out = lines(&Vec::from_iter(self.listed(status)));
        for minion in status.fleet.minions.iter().filter(|_| self.id.is_some()) {
            let address = minion.address.as_ref().or(minion.seen.as_ref().map(|seen| &seen.last_address));
            out.extend(address.filter(|it| !it.is_empty()).map(|address| format!("  address {}\n", sanitize(address))));
            out.extend(
                highstate(minion)
                    .map(|run| format!("  highstate of {} states, job {}\n", run.states, sanitize(&run.jid))),
            );
        }
        out
    }

    /// With a heading, as a part of the whole status.
    pub fn section(&self, status: &Status) -> String {
        let minions = Vec::from_iter(self.listed(status));
        match minions.len() {
            0 => String::new(),
            _ if self.all => format!("\nAll minions\n{}", lines(&minions)),
            1..=MOST_LINES => format!("\nMinions that need attention\n{}", lines(&minions)),
            count => {
                let rest = format!("  and {} more; --failed and --away list them\n", count - MOST_LINES);
                format!("\nMinions that need attention\n{}{rest}", lines(&minions[..MOST_LINES]))
            }
        }
    }
}

pub fn counts(fleet: &FleetStatus) -> String {
    let keys: Vec<_> = fleet.keys.iter().map(|(state, count)| format!("{count} {state}")).collect();
    let count = |counts: fn(&MinionLine) -> bool| fleet.minions.iter().filter(|minion| counts(minion)).count();
    let connected = count(|minion| minion.address.is_some());
    let failed = count(|minion| minion.pillar_failed);
    let mut out = format!("\nKeys: {}\nMinions: {connected} connected, {} away, ", keys.join(", "), count(is_away));
    match count(|minion| minion.is_connected.is_none()) {
        0 => out += &format!("{failed} with a failed pillar\n"),
        unknown => {
            out += &format!("{unknown} unknown, {failed} with a failed pillar\n");
            out += "  Their addresses do not tell whether the unknown ones are connected. `master run manage.present` asks them.\n";
        }
    }
    let succeeded = count(|minion| highstate(minion).is_some_and(|run| run.success));
    let none = count(|minion| highstate(minion).is_none());
    out + &format!(
        "Last highstates: {succeeded} succeeded, {} failed, {none} with none\n",
        fleet.minions.len() - succeeded - none
    )
}

fn lines(minions: &[&MinionLine]) -> String {
    let width = minions.iter().map(|minion| minion.id.as_str().chars().count()).max().unwrap_or_default();
    let line = |minion: &&MinionLine| {
        let id = sanitize(minion.id.as_str());
        let link = match minion.is_connected {
            Some(true) => "connected",
            Some(false) => "away",
            None => "unknown",
        };
        let contact = minion.seen.as_ref().map(|seen| seen.last_contact).filter(|time| *time > 0);
        let seen = contact.map_or("never seen".into(), |time| format!("seen {} ago", ago(time)));
        let run = highstate(minion).map_or("no highstate".into(), |run| {
            let verdict = if run.success { "succeeded" } else { "FAILED" };
            format!("highstate {verdict} {} ago ({} changed, {} failed)", ago(run.time), run.changed, run.failed)
        });
        let pillar = if minion.pillar_failed { "  pillar FAILED" } else { "" };
        format!("  {id:<width$}  {link:<9}  {seen:<17}  {run}{pillar}\n")
    };
    minions.iter().map(line).collect()
}

fn highstate(minion: &MinionLine) -> Option<&Highstate> {
    minion.seen.as_ref()?.last_highstate.as_ref()
}

fn has_failed(minion: &MinionLine) -> bool {
    minion.pillar_failed || highstate(minion).is_some_and(|run| !run.success)
}

fn is_away(minion: &MinionLine) -> bool {
    minion.is_connected == Some(false)
}
