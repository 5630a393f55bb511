//! The runners behind `master git pin` and `master git unpin`.

use std::collections::BTreeSet;

use super::{Context, Outcome, Runner, Work};
use crate::events::audit;
use crate::model::argument::word;
use crate::model::pack::{Map, Pack};
use crate::model::text::shorten;
use crate::remotes::pins::{self, Branch};
use crate::render::jinja::Args;
use crate::source::git::{Pin, Ruling, RulingFiles};

pub const RUNNERS: &[Runner] = &[
    Runner {
        usage: "saltern.pin commit remote=None branch=None",
        summary: "Serves this commit of a git remote, whatever is pushed, until saltern.unpin",
        run: Work::Value(pin),
    },
    Runner {
        usage: "saltern.unpin remote=None branch=None",
        summary: "Ends the pins of a git remote, or of all",
        run: Work::Value(unpin),
    },
];

fn pin<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    let [revision, remote, branch] = args.bind("saltern.pin", ["commit", "remote", "branch"], 1)?.map(word);
    let master = context.master;
    let mut branches = pins::branches(context.config, remote.as_deref())?;
    if let Some(branch) = &branch {
        let has_it = |it: &Branch<'_>| master.mirrors.view(it.remote).is_ok_and(|view| view.commit(branch).is_some());
        branches.retain(has_it);
        branches.iter_mut().for_each(|it| (it.reference, it.is_given) = (branch, true));
        branches.first().ok_or_else(|| format!("no remote serves a branch or tag '{}'", shorten(branch)))?;
    }
    let (remote, reference, commit) = find(context, &branches, &revision.unwrap_or_default())?;
    let pin = Pin {
        url: remote.to_string(),
        reference,
        commit: commit.to_string(),
        user: context.user.into(),
        time: chrono::Utc::now().timestamp(),
    };
    // Other settings or another spelling give a repository a second mirror, which may be behind.
    let mut urls = BTreeSet::from([pin.url.clone()]);
    for other in context.config.git_remotes().iter().filter(|other| other.is_respelled(&pin.url)) {
        let has_commit = || master.mirrors.newest(other).is_ok_and(|view| view.find(&pin.commit).is_some());
        let is_fetched = has_commit() || master.mirrors.update(other).is_ok();
        if has_commit() {
            urls.insert(other.to_string());
        } else if !is_fetched || other.to_string() == pin.url {
            return Err(format!("{} cannot fetch {commit} from {other}; nothing was changed", other.role.name()).into());
        }
    }
    for pin in urls.into_iter().map(|url| Pin { url, ..pin.clone() }) {
        put(context, &pin.file_name(), Some(&pin))?;
        announce(context, "pin", &pin);
    }
    Ok(context.unpack(&Map::new().with_fields(&pin).finish())?)
}

/// It fetches only for a commit that no mirror has, so that a pin works at once while a remote is down.
fn find<'b>(context: &Context<'_>, branches: &[Branch<'b>], revision: &str) -> Result<pins::Choice<'b>, String> {
    let mirrors = &context.master.mirrors;
    if let Some(found) = pins::choose(mirrors, branches, revision)? {
        return Ok(found);
    }
    let fetched =
        branches.iter().map(|it| mirrors.fetch_now(it.remote).map(|view| view.revision(revision, it.reference)));
    let fetched: Vec<_> = branches.iter().zip(fetched).collect();
    for (branch, _) in fetched.iter().filter(|(_, found)| matches!(found, Ok(Some(_)))) {
        mirrors.update(branch.remote)?;
    }
    let failures: String =
        fetched.iter().filter_map(|(_, found)| Some(format!("; {}", found.as_ref().err()?))).collect();
    let unknown = || format!("no remote has the commit '{}', so nothing was changed{failures}", shorten(revision));
    pins::choose(mirrors, branches, revision)?.ok_or_else(unknown)
}

fn unpin<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    let [remote, branch] = args.bind("saltern.unpin", ["remote", "branch"], 0)?.map(word);
    let chosen = remote.as_deref().map(|remote| pins::branches(context.config, Some(remote))).transpose()?;
    let all = pins::branches(context.config, None).unwrap_or_default();
    let is_meant = |pin: &Pin| {
        let is_it = |it: &Branch<'_>| it.remote.is_respelled(&pin.url) && it.reference == pin.reference;
        // A branch that the configuration does not name goes with its repository.
        let is_beside = |it: &Branch<'_>| it.remote.is_respelled(&pin.url) && !all.iter().any(is_it);
        branch.as_ref().is_none_or(|branch| *branch == pin.reference)
            && chosen.as_ref().is_none_or(|chosen| chosen.iter().any(|it| is_it(it) || is_beside(it)))
    };
    let mut ended = Vec::new();
    for (name, ruling) in RulingFiles::new(&context.config.cachedir).read_all()? {
        match ruling {
            Ok(Ruling::Pin(pin)) if is_meant(&pin) => {
                put(context, &name, None)?;
                announce(context, "unpin", &pin);
                ended.push(Map::new().with_fields(&pin));
            }
            Err(_) if name.starts_with("pin-") => put(context, &name, None)?,
            _ => {}
        }
    }
    Ok(context.unpack(&ended[..].packed())?)
}

fn put(context: &Context<'_>, name: &str, pin: Option<&Pin>) -> Result<(), String> {
    let master = context.master;
    let content = pin.map(|pin| Ruling::Pin(pin.clone()).packed());
    master.stores.rulings.put(name, content).map_err(|error| error.to_string())?;
    master.mirrors.follow_rulings();
    master.mirrors.update_salt_caches(|_| true);
    Ok(())
}

fn announce(context: &Context<'_>, action: &str, pin: &Pin) {
    audit::changed_pin(context.user, action, &pin.url, &pin.reference, &pin.commit);
    let data = Map::new().with("remote", &pin.url).with("ref", &pin.reference).with("commit", &pin.commit);
    context.master.events.fire(&format!("saltern/git/{action}"), || data.with("user", context.user));
}
