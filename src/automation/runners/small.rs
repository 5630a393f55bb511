//! `config.get`, `event.send`, `state.event` and `test.*`.

use std::time::Duration;

use super::{Context, Outcome, Runner, STREAMING, Work, seconds};
use crate::model::Fields;
use crate::model::argument::word;
use crate::model::lookup::traverse;
use crate::model::pack::{Map, Pack};
use crate::render::jinja::Args;

const NAMES: [(&str, &str); 2] = [
    ("us", "foo bar baz qux quux quuz corge grault garply waldo fred plugh xyzzy thud"),
    ("uk", "wibble wobble wubble flob"),
];

pub const RUNNERS: &[Runner] = &[
    Runner {
        usage: "config.get key default='' delimiter=:",
        summary: "An option of the master",
        run: Work::Value(option),
    },
    Runner { usage: "event.send tag data=None", summary: "Fires an event", run: Work::Value(send) },
    Runner {
        usage: "state.event tagmatch=* count=-1 quiet=False pretty=False",
        summary: "Prints events as they come",
        run: Work::Value(|_, _| {
            Err(format!("{STREAMING} prints as it goes, so only the command line can run it").into())
        }),
    },
    Runner {
        usage: "test.arg ARGUMENT...",
        summary: "Its arguments",
        run: Work::Value(|context, args| echo(context, args, false)),
    },
    Runner {
        usage: "test.get_opts",
        summary: "All the master's options",
        run: Work::Value(|context, args| {
            args.exactly("test.get_opts", [])?;
            Ok(context.config.usable_opts(context.arena).into())
        }),
    },
    Runner {
        usage: "test.metasyntactic locality=us",
        summary: "Placeholder names",
        run: Work::Value(|context, args| {
            let locality = word(args.bind("test.metasyntactic", ["locality"], 0)?[0]).unwrap_or("us".into());
            let names = NAMES.iter().find(|(known, _)| *known == locality);
            Ok(names.map(|(_, names)| context.arena.strs(names.split(' '))).into())
        }),
    },
    Runner {
        usage: "test.raw_arg ARGUMENT...",
        summary: "Its arguments, even those named __*",
        run: Work::Value(|context, args| echo(context, args, true)),
    },
    Runner {
        usage: "test.sleep s_time=10",
        summary: "Waits",
        run: Work::Value(|_, args| {
            std::thread::sleep(seconds(args.bind("test.sleep", ["s_time"], 0)?[0].unwrap_or(10_i64.into()))?);
            Ok(true.into())
        }),
    },
    Runner {
        usage: "test.stdout_print",
        summary: "Returns bar",
        run: Work::Value(|_, args| {
            args.exactly("test.stdout_print", [])?;
            Ok("bar".into())
        }),
    },
    Runner { usage: "test.stream", summary: "Fires progress events for ten seconds", run: Work::Value(stream) },
];

fn option<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    let ([key], [default, delimiter]) = args.split("config.get", ["key"], ["default", "delimiter"])?;
    let delimiter = Some(word(delimiter).unwrap_or(":".into())).filter(|text| !text.is_empty());
    let options = context.config.usable_opts(context.arena).into();
    let found = traverse(options, &key.to_string(), &delimiter.ok_or("'delimiter' is empty")?);
    Ok(found.or(default).unwrap_or("".into()))
}

fn send<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    let ([tag], [data]) = args.split("event.send", ["tag"], ["data"])?;
    let tag = tag.to_string();
    if tag.is_empty() || tag.contains("\n\n") {
        return Err("the tag is empty or holds an empty line".into());
    }
    let data = data.filter(|data| data.is_truthy()).unwrap_or(context.arena.empty_dict().into()).packed();
    let data = Fields::parse(&data).map_err(|_| "'data' must be a dictionary whose keys are text")?;
    context.master.events.fire(&tag, || Map::copy_of(&data, &["_stamp"]));
    Ok(true.into())
}

fn echo<'a>(context: &Context<'a>, args: Args<'a>, is_raw: bool) -> Outcome<'a> {
    let named = context.arena.dict(args.named.into_iter().filter(|(name, _)| is_raw || !name.starts_with("__")));
    Ok(context.arena.dict([("args", context.arena.list(args.positional)), ("kwargs", named.into())]).into())
}

fn stream<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    args.exactly("test.stream", [])?;
    for percent in 1..100 {
        let message = || Map::new().with("message", format!("Runner is {percent}% done"));
        context.master.events.fire(&format!("{}/progress", super::tag(&context.jid)), message);
        std::thread::sleep(Duration::from_millis(100));
    }
    Ok(true.into())
}
