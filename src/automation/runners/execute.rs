//! The runners that run a function on minions: `salt.execute`, `mine.update` and `survey.*`.
//!
//! In Salt 3007: `salt.runners.salt.execute`, `salt.runners.survey`.

use std::fmt::Write;

use git2::{DiffOptions, Patch};

use super::{Context, LargeOutcome, Outcome, Runner, Work, seconds};
use crate::document::Document;
use crate::document::text::with_value;
use crate::jobs::follow::{Answers, Plan};
use crate::master::Master;
use crate::model::argument::{given, listed, switch, word};
use crate::model::pack::Map;
use crate::model::{Arena, Dict, Value, merge};
use crate::render::jinja::Args;

pub const RUNNERS: &[Runner] = &[
    Runner {
        usage: "mine.update tgt tgt_type=glob clear=False mine_functions=None",
        summary: "Has minions send their mine data now",
        run: Work::Document(update_mine),
    },
    Runner {
        usage: "salt.execute tgt fun arg=[] timeout=None tgt_type=glob ret='' jid='' kwarg=None",
        summary: "Runs a function on minions, and gives their results",
        run: Work::Document(execute),
    },
    Runner {
        usage: "survey.diff TARGET FUNCTION ARGUMENT... survey_sort=down tgt_type=compound",
        summary: "Like survey.hash, and prints how each result differs from the first",
        run: Work::Value(|context, args| survey(context, args, true)),
    },
    Runner {
        usage: "survey.hash TARGET FUNCTION ARGUMENT... survey_sort=down tgt_type=compound",
        summary: "Runs a function on minions, and groups them by their results",
        run: Work::Value(|context, args| survey(context, args, false)),
    },
];

/// A function to run on minions, in the terms of Salt's `LocalClient.cmd`.
pub struct Order<'a> {
    pub target: Value<'a>,
    pub target_type: Option<Value<'a>>,
    pub function: Value<'a>,
    pub positional: Vec<Value<'a>>,
    pub keywords: Option<&'a Dict<'a>>,
    pub returners: Option<Value<'a>>,
    pub jid: Option<Value<'a>>,
}

/// The minions that gave one result.
struct Pool {
    minions: Vec<String>,
    result: String,
}

impl<'a> Order<'a> {
    pub fn new(target: Value<'a>, target_type: Option<Value<'a>>, function: Value<'a>) -> Self {
        Order { target, target_type, function, positional: Vec::new(), keywords: None, returners: None, jid: None }
    }

    /// Takes the parameters `arg` and `kwarg`.
    pub fn with_arguments(self, arg: Option<Value<'a>>, kwarg: Option<Value<'a>>) -> Result<Self, String> {
        let keywords = given(kwarg).map(|kwarg| kwarg.as_dict().ok_or("'kwarg' must be a dictionary")).transpose()?;
        Ok(Order { positional: given(arg).map(listed).unwrap_or_default(), keywords, ..self })
    }

    /// Blocks until the minions have answered or are given up on.
    pub fn run(mut self, master: &Master, arena: &'a Arena, user: &str, plan: &Plan) -> Result<Answers, String> {
        if let Some(keywords) = self.keywords.filter(|keywords| !keywords.is_empty()) {
            let keywords = merge::shallow_copy(arena, keywords);
            keywords.insert("__kwarg__", true.into());
            self.positional.push(keywords.into());
        }
        let load = Map::new().with("cmd", "publish").with("user", user).with("tgt", self.target);
        let load = load.with("tgt_type", word(self.target_type).unwrap_or("glob".into())).with("fun", self.function);
        let load = load.with("arg", &self.positional[..]).with("ret", word(self.returners).unwrap_or_default());
        let gathered = master.jobs.run(&load.with_some("jid", word(self.jid)).finish(), plan)?;
        Ok(gathered.map(|gathered| gathered.answers).unwrap_or_default())
    }
}

/// As in Salt, a minion that stays silent has the result `False`.
fn results(answers: Answers) -> impl Iterator<Item = (String, Document)> {
    answers.into_iter().map(|(id, answer)| {
        let result =
            answer.map(|answer| Document::deferred(move || Ok(answer.field("return")?.unwrap_or_else(Document::nil))));
        (id, result.unwrap_or_else(|| Document::of(false)))
    })
}

fn execute<'a>(context: &Context<'a>, args: Args<'a>) -> LargeOutcome {
    let optional = ["arg", "timeout", "tgt_type", "ret", "jid", "kwarg"];
    let ([target, function], [arg, timeout, target_type, returners, jid, kwarg]) =
        args.split("salt.execute", ["tgt", "fun"], optional)?;
    let order = Order { returners, jid, ..Order::new(target, target_type, function) }.with_arguments(arg, kwarg)?;
    let timeout = timeout.filter(|timeout| timeout.is_truthy()).map_or(Ok(context.timeout), seconds)?;
    let answers = order.run(context.master, context.arena, context.user, &Plan { timeout, ..context.plan() })?;
    Ok(Document::map(results(answers)))
}

fn update_mine<'a>(context: &Context<'a>, args: Args<'a>) -> LargeOutcome {
    let ([target], [target_type, clear, functions]) =
        args.split("mine.update", ["tgt"], ["tgt_type", "clear", "mine_functions"])?;
    let keywords = [("clear", switch(clear, false).then_some(true.into())), ("mine_functions", given(functions))];
    let keywords = Some(context.arena.dict(keywords.into_iter().filter_map(|(name, value)| Some((name, value?)))));
    let order = Order { keywords, ..Order::new(target, target_type, "mine.update".into()) };
    Ok(Document::map(results(order.run(context.master, context.arena, context.user, &context.plan())?)))
}

fn survey<'a>(context: &Context<'a>, args: Args<'a>, shows_differences: bool) -> Outcome<'a> {
    let arena = context.arena;
    let [target, function, positional @ ..] = &args.positional[..] else {
        return Err(format!("{} needs a target and a function", context.name).into());
    };
    let keywords = arena.dict(args.named.into_iter().filter(|(name, _)| !name.starts_with('_')));
    let is_ascending = keywords.remove("survey_sort") == Some("up".into());
    let target_type = keywords.remove("tgt_type").filter(|kind| *kind == "pcre".into()).unwrap_or("compound".into());
    let order = Order {
        positional: positional.into(),
        keywords: Some(keywords),
        ..Order::new(*target, Some(target_type), *function)
    };
    let mut pools: Vec<Pool> = Vec::new();
    for (id, result) in results(order.run(context.master, arena, context.user, &context.plan())?) {
        let result = with_value(&result.load()?, |result| result.to_string());
        match pools.iter_mut().find(|pool| pool.result == result) {
            Some(pool) => pool.minions.push(id),
            None => {
                crate::model::budget::take(result.len());
                pools.push(Pool { minions: vec![id], result });
            }
        }
    }
    pools.sort_by_key(|pool| if is_ascending { pool.minions.len() as isize } else { -(pool.minions.len() as isize) });
    for pool in pools.iter().filter(|_| shows_differences) {
        context
            .print(&describe(arena, pool, &pools[0]).map_err(|error| format!("cannot compare the results: {error}"))?);
    }
    let as_value = |pool: &Pool| arena.dict([("pool", arena.strs(&pool.minions)), ("result", arena.str(&pool.result))]);
    Ok(arena.list(pools.iter().map(as_value)))
}

/// In Salt's words and layout.
fn describe(arena: &Arena, pool: &Pool, first: &Pool) -> Result<String, git2::Error> {
    let names = arena.strs(&pool.minions);
    let mut text =
        format!("minion pool :\n------------\n{names}\npool size :\n----------\n    {}\n", pool.minions.len());
    if std::ptr::eq(pool, first) {
        return Ok(format!("{text}pool result :\n------------\n    {}\n\n", pool.result));
    }
    let title = format!("differences from \"{}\" results :", first.minions[0]);
    _ = writeln!(text, "{title}\n{}\n--- {}\n+++ {}", "-".repeat(title.len() - 1), first.minions[0], pool.minions[0]);
    let [old, new] = [first, pool].map(|pool| pool.result.lines().flat_map(|line| [line, "\n"]).collect::<String>());
    let mut options = DiffOptions::new();
    let patch = Patch::from_buffers(
        old.as_bytes(),
        None,
        new.as_bytes(),
        None,
        Some(options.context_lines(0).force_text(true)),
    )?;
    let range = |start: u32, lines: u32| if lines == 1 { start.to_string() } else { format!("{start},{lines}") };
    for index in 0..patch.num_hunks() {
        let (hunk, lines) = patch.hunk(index)?;
        let [old, new] = [range(hunk.old_start(), hunk.old_lines()), range(hunk.new_start(), hunk.new_lines())];
        _ = writeln!(text, "@@ -{old} +{new} @@");
        for line in 0..lines {
            let line = patch.line_in_hunk(index, line)?;
            _ = write!(text, "{}{}", line.origin(), String::from_utf8_lossy(line.content()));
        }
    }
    Ok(text + "\n\n")
}
