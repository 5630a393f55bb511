//! `master pillar explain`.

use crate::cli::inspecting::{Out, labelled, minion, one_line, warn};
use crate::inspect::explain::{Effect, Key};
use crate::inspect::{Inspector, Proposal};
use crate::model::pack::Map;
use crate::model::text::{sanitize, shorten};
use crate::model::{Arena, MinionId, Value};
use crate::pillar::records::Minion;
use crate::sls::{RenderOptions, Rendered, place_of};

pub fn run(
    inspector: &Inspector,
    id: &MinionId,
    key: Option<&str>,
    proposal: Proposal<'_>,
    out: Out,
) -> Result<u8, String> {
    let minion = minion(inspector, id)?;
    let arena = Arena::default();
    let request = minion.request();
    let render_options =
        RenderOptions { traced: true, locates_all_keys: true, ..inspector.render_options(proposal, warn)? };
    let mut rendered = inspector.evaluator.render(&arena, &request, &render_options);
    if !inspector.show_secrets {
        for target in &mut rendered.trace.targets {
            for text in target.names.iter_mut().chain([&mut target.target]) {
                *text = rendered.secrets.mask(text);
            }
        }
    }
    let key = key.map(|key| (key, inspector.explain_key(&arena, &rendered, key)));
    out.print(|| as_text(&minion, &rendered, key.as_ref()), || as_json(&minion, &rendered, key.as_ref()))?;
    Ok((!rendered.errors.is_empty() || key.is_some_and(|(_, key)| key.value.is_none())).into())
}

fn as_text(minion: &Minion, rendered: &Rendered<'_>, key: Option<&(&str, Key<'_>)>) -> String {
    let pillarenv = minion.pillarenv.as_ref().map(|env| format!(", pillarenv {env}")).unwrap_or_default();
    let mut out = key.map(|(name, key)| answer(name, key) + "\n").unwrap_or_default();
    out += &format!("Minion {}{pillarenv}\n\nTargets\n", minion.id);
    for target in &rendered.trace.targets {
        let matcher = if target.matcher == "compound" { String::new() } else { format!(" ({})", target.matcher) };
        let names = if target.matched { format!(" -> {}", target.names.join(", ")) } else { String::new() };
        let line = format!("{}: {}{matcher}{names}", target.env, target.target);
        let verdict = if target.matched { "match" } else { "no" };
        out += &format!("  {verdict:<5}  {}  [{}]\n", sanitize(&line), place_of(target.spot.clone()));
    }
    out += "\nFiles\n";
    let mut source = None;
    for file in &rendered.trace.files {
        if std::mem::replace(&mut source, file.spot.origin.as_deref()) != source {
            out += &format!("  from {}\n", sanitize(source.unwrap_or("the disk")));
        }
        let time = file.render.as_ref().map_or("read".into(), |render| format!("{:.2} ms", milliseconds(render.time)));
        out += &format!("  {time:>10}  {}\n", sanitize(&file.spot.path));
    }
    let calls = &rendered.trace.python;
    if !calls.is_empty() {
        out += &format!("\nPython, {:.2} ms in all\n", milliseconds(calls.iter().map(|call| call.time).sum()));
    }
    for call in calls {
        let time = format!("{:.2} ms", milliseconds(call.time));
        out += &format!("  {time:>10}  {}  [{}]\n", sanitize(&call.callee.to_string()), place_of(call.spot.clone()));
    }
    for (label, reports) in [("warning", &rendered.warnings), ("error", &rendered.errors)] {
        out.extend(reports.iter().map(|report| format!("\n{}", labelled(label, report))));
    }
    out
}

fn answer(name: &str, key: &Key<'_>) -> String {
    let mut out = match key.value {
        Some(value) => format!("{} = {}\n", sanitize(name), one_line(value)),
        None => format!("{} is not set{}\n", sanitize(name), sanitize(&key.near)),
    };
    for origin in &key.settings {
        let verb = match origin.effect {
            Effect::Sets => "set by",
            Effect::Overridden => "overrides",
            Effect::Removes => "removed by",
        };
        out += &format!("  {verb:<10}  {}  {}\n", origin.place, shorten(&one_line(origin.value)));
    }
    out
}

fn as_json(minion: &Minion, rendered: &Rendered<'_>, key: Option<&(&str, Key<'_>)>) -> Map {
    let targets = rendered.trace.targets.iter().map(|target| {
        let map =
            Map::new().with("environment", &target.env).with("target", &target.target).with("matcher", &target.matcher);
        map.with("matched", target.matched).with("sls", &target.names[..]).with_fields(&place_of(target.spot.clone()))
    });
    let files = rendered.trace.files.iter().map(|file| {
        let render = file.render.as_ref();
        let map = Map::new().with("path", &file.spot.path).with("source", &file.spot.origin);
        let map = map.with("environment", render.map(|render| &render.env));
        let map = map.with("sls", render.map(|render| &render.sls).filter(|sls| !sls.is_empty()));
        map.with("milliseconds", render.map(|render| Value::Float(milliseconds(render.time))))
    });
    let python = rendered.trace.python.iter().map(|call| {
        let map = Map::new()
            .with("call", call.callee.to_string())
            .with("milliseconds", Value::Float(milliseconds(call.time)));
        map.with_fields(&place_of(call.spot.clone()))
    });
    let key = key.map(|(name, key)| {
        let those = |effect| {
            let origins = key.settings.iter().filter(|origin| origin.effect == effect);
            origins.map(|origin| Map::new().with_fields(&origin.place).with("value", origin.value)).collect::<Vec<_>>()
        };
        let map = Map::new().with("name", name).with("found", key.value.is_some()).with("value", key.value);
        let map = map.with("set_by", &those(Effect::Sets)[..]).with("removed_by", &those(Effect::Removes)[..]);
        map.with("overridden", &those(Effect::Overridden)[..])
    });
    let map = Map::new().with("id", &minion.id).with("saltenv", &minion.saltenv).with("pillarenv", &minion.pillarenv);
    let map = map.with("targets", &targets.collect::<Vec<_>>()[..]).with("files", &files.collect::<Vec<_>>()[..]);
    let map = map.with("python", &python.collect::<Vec<_>>()[..]);
    map.with("key", key).with("errors", &rendered.errors[..]).with("warnings", &rendered.warnings[..])
}

fn milliseconds(time: std::time::Duration) -> f64 {
    time.as_micros() as f64 / 1000.0
}
