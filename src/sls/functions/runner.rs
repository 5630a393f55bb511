//! `saltutil.runner`, which in a pillar reaches only the runners that read, and the functions that only the master's
//! own SLS files have: `saltutil.cmd`, `saltutil.wheel` and `mine.get`.

use super::arguments::{dict, text, text_or};
use super::{Function, Outcome};
use crate::config::barred;
use crate::exec::lane;
use crate::mine;
use crate::model::argument::given;
use crate::model::target::Kind;
use crate::model::text::{shorten, suggestion};
use crate::model::wrong_type;
use crate::model::{CallError, MinionId, PackedBuf, Value, budget};
use crate::render::jinja::Args;
use crate::sls::own_sls::{Client, RunnerCall};
use crate::sls::scope::Scope;
use crate::store::minion_data::Part;
use crate::targeting::Selector;
use crate::yaml;

const PARTS: [(&str, Part); 3] = [("grains", Part::Grains), ("pillar", Part::Pillar), ("mine", Part::Mine)];

pub const FUNCTIONS: &[(&str, Function)] = &[
    ("mine.get", own_mine_get),
    ("saltutil.cmd", |scope, args| {
        match args.named.iter().find(|(name, _)| ["batch", "subset", "ssh"].contains(name)) {
            Some((name, _)) => Err(CallError::needs_python(format!("the parameter '{name}'"))),
            None => call_on(scope, Client::Minions, "", args),
        }
    }),
    ("saltutil.runner", run),
    ("saltutil.wheel", |scope, mut args| {
        let by_name = || args.named.iter().position(|(name, _)| *name == "name").map(|at| args.named.remove(at).1);
        let name = (!args.positional.is_empty()).then(|| args.positional.remove(0)).or_else(by_name);
        call_on(scope, Client::Wheel, text("name", name.into())?, args)
    }),
];

/// The other built-in runners that change nothing. The daemon runs them.
const READING: &str = "config.get doc.runner doc.wheel fileserver.dir_list fileserver.empty_dir_list fileserver.envs \
    fileserver.file_list fileserver.symlink_list jobs.active jobs.exit_success jobs.last_run jobs.list_job jobs.list_jobs \
    jobs.list_jobs_filter jobs.lookup_jid jobs.print_job manage.alived manage.allowed manage.down manage.joined \
    manage.list_not_state manage.list_state manage.not_alived manage.not_allowed manage.not_joined manage.not_present \
    manage.not_reaped manage.present manage.reaped manage.status manage.up manage.versions match.compound_matches \
    pillar.show_pillar pillar.show_top reactor.list saltern.job saltern.jobs saltern.report test.arg test.get_opts \
    test.metasyntactic test.raw_arg";

const RUNNERS: &[(&str, Function)] = &[
    ("mine.get", mine_get),
    ("cache.grains", |scope, args| each_minion(scope, "cache.grains", Part::Grains, args)),
    ("cache.pillar", |scope, args| each_minion(scope, "cache.pillar", Part::Pillar, args)),
    ("cache.mine", |scope, args| each_minion(scope, "cache.mine", Part::Mine, args)),
    ("cache.list", list),
    ("cache.fetch", fetch),
];

fn run<'a>(scope: &Scope<'_, 'a>, mut args: Args<'a>) -> Outcome<'a> {
    const OWN: [&str; 5] = ["name", "arg", "kwarg", "full_return", "saltenv"];
    let mut inner =
        Args { named: args.named.extract_if(.., |(name, _)| !OWN.contains(name)).collect(), ..Args::default() };
    let [name, listed, named, full_return, saltenv] = args.bind("saltutil.runner", OWN, 1)?;
    let name = text("name", name.into())?;
    let full_return = full_return.is_some_and(Value::is_truthy);
    let listed = given(listed).map(|listed| listed.as_items().ok_or_else(|| wrong_type("arg", "a list", listed)));
    // They are read as on the command line.
    for item in listed.transpose()?.unwrap_or_default() {
        let is_name = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || c == '_');
        match item.as_str().map(|word| (word, word.split_once('='))) {
            Some((_, Some((name, word)))) if is_name(name) => {
                inner.named.push((name, yaml::argument(scope.arena, word)))
            }
            Some((word, _)) => inner.positional.push(yaml::argument(scope.arena, word)),
            None => inner.positional.push(item),
        }
    }
    for (name, value) in
        given(named).map(|named| dict("kwarg", named)).transpose()?.iter().flat_map(|named| named.iter())
    {
        if !inner.named.iter().any(|&(other, _)| name == other.into()) {
            inner.named.push((text("each key of kwarg", name)?, value));
        }
    }
    if let Some(runners) = scope.compilation.runners {
        return Ok(runners(RunnerCall { client: Client::Runner, name, args: inner, saltenv, full_return })?);
    }
    scope.run.config.barred.check(barred::Kind::Runner, name)?;
    let removes_keys = name == "manage.down"
        && (inner
            .positional
            .iter()
            .take(1)
            .chain(inner.named.iter().filter(|(name, _)| *name == "removekeys").map(|(_, value)| value)))
        .any(|value| value.is_truthy());
    let is_reading = READING.split_whitespace().any(|known| known == name) && !removes_keys;
    match RUNNERS.iter().find(|(known, _)| *known == name) {
        Some(_) | None if full_return => Err(CallError::needs_python("the parameter 'full_return'")),
        // None of these takes the saltenv.
        Some((_, runner)) => runner(scope, inner),
        None if is_reading => ask_daemon(scope, name, inner, saltenv),
        None => {
            let near = suggestion(name, RUNNERS.iter().map(|(known, _)| *known).chain(READING.split_whitespace()));
            Err(CallError::needs_python_with_hint(format!("the runner '{}'", shorten(name)), &near))
        }
    }
}

fn ask_daemon<'a>(scope: &Scope<'_, 'a>, name: &str, args: Args<'a>, saltenv: Option<Value<'a>>) -> Outcome<'a> {
    let runners = scope.run.evaluator.reading_runners.get().ok_or("the daemon's runners cannot be reached")?;
    let named = scope.arena.dict(args.named);
    if let Some(saltenv) =
        saltenv.filter(|_| name.starts_with("fileserver.") && name.ends_with("_list") || name.starts_with("pillar."))
    {
        named.insert("saltenv", saltenv);
    }
    let [positional, named] = [PackedBuf::of(&args.positional[..]), PackedBuf::of(Value::Dict(named))];
    // It may wait for minions.
    let _wait = name.starts_with("manage.").then(|| lane::step_aside(budget::time_left()));
    Ok(runners(name, positional.get(), named.get())?.to_value(scope.arena))
}

fn call_on<'a>(scope: &Scope<'_, 'a>, client: Client, name: &'a str, args: Args<'a>) -> Outcome<'a> {
    let runners = scope.compilation.runners.ok_or_else(|| CallError::needs_python("its use in a pillar"))?;
    Ok(runners(RunnerCall { client, name, args, saltenv: None, full_return: false })?)
}

fn own_mine_get<'a>(scope: &Scope<'_, 'a>, mut args: Args<'a>) -> Outcome<'a> {
    // The master is no minion, so there is none to leave out.
    args.named.retain(|(name, _)| *name != "exclude_minion");
    args.positional.truncate(3);
    match scope.compilation.runners {
        Some(_) => mine_get(scope, args),
        None => {
            Err(CallError::needs_python_with_hint("its use in a pillar", "; call saltutil.runner('mine.get', ...)"))
        }
    }
}

fn kind(name: Option<Value<'_>>) -> Result<Kind, String> {
    Kind::named(text_or("tgt_type", name, "glob")?).map_err(|error| error.to_string())
}

/// The whole of a part, unpacked.
fn cached<'a>(
    scope: &Scope<'_, 'a>,
    selector: &Selector,
    id: &MinionId,
    part: Part,
) -> Result<Option<Value<'a>>, String> {
    Ok(selector.cached(id, part).map_err(|error| error.to_string())?.map(|packed| packed.to_value(scope.arena)))
}

fn each_minion<'a>(scope: &Scope<'_, 'a>, runner: &str, part: Part, args: Args<'a>) -> Outcome<'a> {
    let [target, tgt_type] = args.bind(runner, ["tgt", "tgt_type"], usize::from(runner == "cache.grains"))?;
    let selector = &*scope.run.evaluator.selector;
    let found = scope.arena.empty_dict();
    for id in selector.listed_by_runner(part, kind(tgt_type)?, target)? {
        let data = cached(scope, selector, &id, part)?.unwrap_or_else(|| scope.arena.empty_dict().into());
        found.push_new(scope.arena.str(id.as_str()), data);
    }
    Ok(found.into())
}

fn part_named(name: &str) -> Option<Part> {
    PARTS.iter().find(|(known, _)| *known == name).map(|&(_, part)| part)
}

fn list<'a>(scope: &Scope<'_, 'a>, args: Args<'a>) -> Outcome<'a> {
    let bank = text("bank", args.exactly("cache.list", ["bank"])?[0])?;
    let part = part_named(if bank == "minions" { "grains" } else { bank }).ok_or_else(|| unsupported_bank(bank))?;
    let holders = scope.run.evaluator.selector.holders(part).map_err(|error| error.to_string())?;
    Ok(scope.arena.strs(holders.iter().map(MinionId::as_str)))
}

/// The banks of either layout are answered from whichever is on disk.
fn fetch<'a>(scope: &Scope<'_, 'a>, args: Args<'a>) -> Outcome<'a> {
    let [bank, key] = args.exactly("cache.fetch", ["bank", "key"])?;
    let bank = text("bank", bank)?;
    let key = text("key", key)?;
    let selector = &*scope.run.evaluator.selector;
    let (id, wanted) = bank.strip_prefix("minions/").map_or((key, bank), |id| (id, key));
    let id = MinionId::new(id).map_err(|error| error.to_string())?;
    let is_accepted = selector.is_accepted(&id).map_err(|error| error.to_string())?;
    let read = |part| if is_accepted { cached(scope, selector, &id, part) } else { Ok(None) };
    if wanted == "data" {
        let both = [("grains", read(Part::Grains)?), ("pillar", read(Part::Pillar)?)];
        return Ok(scope.arena.dict(both.into_iter().filter_map(|(name, data)| Some((name, data?)))).into());
    }
    Ok(read(part_named(wanted).ok_or_else(|| unsupported_bank(bank))?)?.unwrap_or(scope.arena.empty_dict().into()))
}

fn unsupported_bank(bank: &str) -> String {
    format!("of the bank '{}', only minions' grains, pillar and mine can be read", shorten(bank))
}

fn mine_get<'a>(scope: &Scope<'_, 'a>, args: Args<'a>) -> Outcome<'a> {
    let ([target, wanted], [tgt_type]) = args.split("mine.get", ["tgt", "fun"], ["tgt_type"])?;
    let run = scope.run;
    let answer =
        mine::Answer::find(run.config, &run.evaluator.selector, &run.request.id, kind(tgt_type)?, target, wanted)?;
    Ok(answer.to_value(scope.arena)?)
}
