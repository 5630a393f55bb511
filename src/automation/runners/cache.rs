//! `cache.*`, and the other runners for what is cached of minions.

use super::{Context, LargeOutcome, Outcome, Runner, Work};
use crate::document::{Document, Spool};
use crate::mine::Answer;
use crate::model::argument::{word, words};
use crate::model::target::Kind;
use crate::model::text::shorten;
use crate::model::{CallError, MinionId, Packed, PackedBuf, Value};
use crate::render::jinja::Args;
use crate::store::minion_data::Part;
use crate::targeting::{self, Target};

const WHOM: [&str; 2] = ["tgt", "tgt_type"];

pub const RUNNERS: &[Runner] = &[
    Runner {
        usage: "cache.clear_all tgt=None tgt_type=glob",
        summary: "Drops minions' cached grains, pillar and mine",
        run: Work::Value(|context, args| clear(context, args.bind("cache.clear_all", WHOM, 0)?, &Part::ALL, None)),
    },
    Runner {
        usage: "cache.clear_git_lock role remote=None type=None",
        summary: "Does nothing, since no lock outlives its holder",
        run: Work::Value(|_, args| match args.split("cache.clear_git_lock", ["role"], ["remote", "type"])?.0 {
            [Value::Str("gitfs" | "git_pillar")] => Ok("No locks were removed".into()),
            [Value::Str("winrepo")] => Err(CallError::needs_python("the role 'winrepo'")),
            [role] => Err(format!("Invalid role '{}'", shorten(&role.to_string())).into()),
        }),
    },
    Runner {
        usage: "cache.clear_grains tgt=None tgt_type=glob",
        summary: "Drops minions' cached grains",
        run: Work::Value(|context, args| {
            clear(context, args.bind("cache.clear_grains", WHOM, 0)?, &[Part::Grains], None)
        }),
    },
    Runner {
        usage: "cache.clear_mine tgt=None tgt_type=glob",
        summary: "Drops minions' mine",
        run: Work::Value(|context, args| clear(context, args.bind("cache.clear_mine", WHOM, 0)?, &[Part::Mine], None)),
    },
    Runner {
        usage: "cache.clear_mine_func tgt=None tgt_type=glob clear_mine_func_flag=None",
        summary: "Drops one function from minions' mine",
        run: Work::Value(|context, args| {
            let [whom @ .., function] =
                args.bind("cache.clear_mine_func", ["tgt", "tgt_type", "clear_mine_func_flag"], 0)?;
            word(function).map_or(Ok(false.into()), |function| clear(context, whom, &[Part::Mine], Some(&function)))
        }),
    },
    Runner {
        usage: "cache.clear_pillar tgt=None tgt_type=glob",
        summary: "Drops minions' cached pillar",
        run: Work::Value(|context, args| {
            clear(context, args.bind("cache.clear_pillar", WHOM, 0)?, &[Part::Pillar], None)
        }),
    },
    Runner {
        usage: "cache.fetch bank key",
        summary: "One entry of the minion data cache",
        run: Work::Value(|context, args| read(context, "cache.fetch", ["bank", "key"], &args)),
    },
    Runner {
        usage: "cache.grains tgt tgt_type=glob",
        summary: "Minions' cached grains",
        run: Work::Listing(|context, args| each_minion(context, "cache.grains", Part::Grains, args)),
    },
    Runner {
        usage: "cache.list bank",
        summary: "The minions in a bank of the minion data cache",
        run: Work::Value(|context, args| read(context, "cache.list", ["bank"], &args)),
    },
    Runner {
        usage: "cache.mine tgt=None tgt_type=glob",
        summary: "Minions' whole mine",
        run: Work::Listing(|context, args| each_minion(context, "cache.mine", Part::Mine, args)),
    },
    Runner {
        usage: "cache.pillar tgt=None tgt_type=glob",
        summary: "Minions' cached pillar",
        run: Work::Listing(|context, args| each_minion(context, "cache.pillar", Part::Pillar, args)),
    },
    Runner {
        usage: "match.compound_matches expr minion_id",
        summary: "Whether a minion's cached data matches a compound target, without globs on its pillar",
        run: Work::Value(compound_matches),
    },
    Runner {
        usage: "pillar.clear_pillar_cache minion=*",
        summary: "Does nothing, since no pillar is served from a cache",
        run: Work::Value(|context, _| match context.config.opts().get("pillar_cache").is_some_and(Packed::is_truthy) {
            true => Ok(context.arena.empty_dict().into()),
            false => Ok(false.into()),
        }),
    },
    Runner {
        usage: "mine.get tgt fun tgt_type=glob",
        summary: "What minions have put in the mine",
        run: Work::Listing(mine_get),
    },
];

/// Each minion's data is read when it is sent, so a fleet's pillars are neither in memory nor copied on disk.
fn each_minion<'a>(context: &Context<'a>, name: &str, part: Part, args: Args<'a>) -> LargeOutcome {
    let [target, kind] = args.bind(name, WHOM, usize::from(part == Part::Grains))?;
    let selector = &context.master.selector;
    let ids = selector.listed_by_runner(part, kind_named(kind)?, target)?;
    Ok(Document::map(ids.into_iter().map(|id| {
        let selector = selector.clone();
        let owner = id.clone();
        let read = move || {
            let data = selector.cached(&owner, part).map_err(|error| error.to_string())?;
            Ok(Document::of(data.as_ref().map_or(Packed::EMPTY_MAP, PackedBuf::get)))
        };
        (id, Document::deferred(read))
    })))
}

fn mine_get<'a>(context: &Context<'a>, args: Args<'a>) -> LargeOutcome {
    let ([target, wanted], [kind]) = args.split("mine.get", ["tgt", "fun"], ["tgt_type"])?;
    let asker = MinionId::new(own_id(context)).map_err(|error| error.to_string())?;
    let answer = Answer::find(context.config, &context.master.selector, &asker, kind_named(kind)?, target, wanted)?;
    Ok(answer.to_document(&mut Spool::new(&context.config.cachedir))?)
}

/// As in Salt, a faulty target or id is no match. Whoever asks may be a minion, and learns nothing from it.
fn compound_matches<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    let [expression, id] = args.exactly("match.compound_matches", ["expr", "minion_id"])?;
    let target = Target {
        kind: targeting::exact(kind_named(Some("compound".into()))?),
        text: &expression.to_string(),
        delimiter: ":",
    };
    let known = MinionId::new(&id.to_string()).ok().filter(|_| context.config.minion_data_cache);
    let is_match = match known.map(|known| context.master.selector.includes(&known, target)) {
        None | Some(Err(targeting::Error::Target(_))) => false,
        Some(outcome) => outcome.map_err(|error| error.to_string())?,
    };
    Ok(context.arena.dict([("res", if is_match { id } else { false.into() })]).into())
}

/// Templates call these too, so the work is `saltutil.runner`'s.
fn read<'a, const N: usize>(context: &Context<'a>, name: &'a str, names: [&'a str; N], args: &Args<'a>) -> Outcome<'a> {
    let given = names.into_iter().zip(args.bind(name, names, 0)?).filter_map(|(name, value)| Some((name, value?)));
    let args = Args { positional: vec![name.into()], named: given.collect() };
    super::pillar::call(context, &super::pillar::request(own_id(context))?, "saltutil.runner", &args)
}

/// Salt reads the mine as the minion on the master's host.
fn own_id<'a>(context: &Context<'a>) -> &'a str {
    context.config.id.strip_suffix("_master").unwrap_or(&context.config.id)
}

fn kind_named(name: Option<Value<'_>>) -> Result<Kind, String> {
    Kind::named(word(name).as_deref().unwrap_or("glob")).map_err(|error| error.to_string())
}

fn clear<'a>(context: &Context<'a>, whom: [Option<Value<'a>>; 2], parts: &[Part], entry: Option<&str>) -> Outcome<'a> {
    let [target, kind] = whom;
    let kind = kind_named(kind)?;
    let text = if kind == Kind::List { words(target).map(|ids| ids.join(",")) } else { word(target) };
    let Some(text) = text else { return Ok(false.into()) };
    let ids = context.master.selector.select(Target { kind, text: &text, delimiter: ":" });
    for id in ids.map_err(|error| error.to_string())? {
        let data = &context.master.pillar.minion_data;
        parts.iter().try_for_each(|&part| data.clear(&id, part, entry)).map_err(|error| error.to_string())?;
    }
    Ok(true.into())
}
