//! `salt.wait_for_event`.

use std::time::{Duration, Instant};

use super::{Outcome, State, Task};
use crate::model::argument::listed;
use crate::model::pack::{Map, Pack};
use crate::model::{CallError, Dict, Packed, Value, glob, print};
use crate::wire::event::Event;

const TIMEOUT: Duration = Duration::from_secs(300);

pub const STATES: &[State] = &[State {
    required: 1,
    is_strict: true,
    screen,
    ..State::new("salt.wait_for_event", &["id_list", "event_id", "timeout", "node"], wait)
}];

fn screen(arguments: &Dict<'_>) -> Result<(), CallError> {
    match arguments.field("node") {
        Some(node) if node.as_str() != Some("master") => Err(format!("'node: {node}' is not supported").into()),
        _ => Ok(()),
    }
}

fn wait(task: &Task<'_>) -> Result<Outcome, String> {
    let pattern = &task.step.name;
    if task.is_test() {
        return Ok(Outcome::new(None, format!("Orchestration would wait for event '{pattern}'")));
    }
    let began = Instant::now();
    let key = task.text("event_id").unwrap_or("id".into());
    let deadline = began + task.seconds("timeout")?.unwrap_or(TIMEOUT);
    let mut events = task.orchestration.master.events.listen();
    let clock = tokio::runtime::Builder::new_current_thread().enable_time().build();
    let clock = clock.map_err(|error| format!("cannot start a timer: {error}"))?;
    // Packed, so that the events that pass by leave nothing in the arena.
    let mut awaited: Vec<_> = task.get("id_list").into_iter().flat_map(listed).map(|id| (id.packed(), id)).collect();
    let mut next_look = began;
    let mut seen: Vec<Value<'_>> = Vec::new();
    while !awaited.is_empty() && Instant::now() < deadline {
        if next_look <= Instant::now() {
            if task.orchestration.is_cancelled() {
                return Ok(Outcome::failure("The orchestration was cancelled"));
            }
            next_look = Instant::now() + Duration::from_secs(1);
        }
        let until = deadline.min(next_look).into();
        let Ok(event) = clock.block_on(async { tokio::time::timeout_at(until, events.next()).await }) else { continue };
        let event = event.ok_or_else(|| format!("the wait for events was cut off: {}", events.cause()))?;
        for id in identifiers(&event, pattern, &key) {
            seen.extend(awaited.iter().position(|(packed, _)| *packed == id).map(|place| awaited.remove(place).1));
        }
    }
    let outcome = match awaited.is_empty() {
        true => {
            Outcome::success(format!("All events seen in {} seconds.", print::float(began.elapsed().as_secs_f64())))
        }
        false => Outcome::failure("Timeout value reached."),
    };
    Ok(outcome.changing(Map::new().with_some("minions_seen", Some(&seen[..]).filter(|seen| !seen.is_empty()))))
}

/// What a matching event has under `key`, or under that in its `data`; packed.
fn identifiers(event: &Event, pattern: &str, key: &str) -> Vec<Vec<u8>> {
    let matches = str::from_utf8(event.tag()).is_ok_and(|tag| glob::matches(pattern, tag));
    let data = matches.then(|| event.data().ok()).flatten();
    match data.and_then(|data| data.get(key).or_else(|| data.get("data")?.get(key))) {
        Some(ids) if ids.is_array() => ids.items().map(|id: Packed<'_>| id.packed()).collect(),
        id => id.iter().map(Pack::packed).collect(),
    }
}
