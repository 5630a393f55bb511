//! `doc.*`, which SaltGUI's help calls.

use super::{Runner, Work, all};
use crate::automation::wheel;

pub const RUNNERS: &[Runner] = &[
    Runner {
        usage: "doc.runner",
        summary: "What each runner does",
        run: Work::Value(|context, args| {
            let text = |runner: &Runner| context.arena.str(format!("{}\n\n    {}", runner.summary, runner.usage));
            args.exactly("doc.runner", [])?;
            Ok(context.arena.dict(all().map(|runner| (runner.name(), text(runner)))).into())
        }),
    },
    Runner {
        usage: "doc.wheel",
        summary: "The wheel's functions",
        run: Work::Value(|context, args| {
            args.exactly("doc.wheel", [])?;
            Ok(context
                .arena
                .dict(wheel::names().map(|name| (name, "Takes the same arguments as in Salt".into())))
                .into())
        }),
    },
];
