//! What a wait for returns learns from syndics: the minions that their masters send the job to, and refusals.
//!
//! A lower master whose minions do not match says nothing. So there is no telling when all have spoken, and the wait
//! lasts at least `syndic_wait`.

use std::time::{Duration, Instant};

use crate::config::Config;
use crate::model::Packed;
use crate::model::text::shorten;
use crate::wire::event::Event;

/// How a wait for one job allows for syndics.
#[derive(Clone, Copy)]
pub struct Below {
    /// `syndic_wait`.
    pub delay: Duration,
    /// The end of the time for syndics to name their minions.
    pub until: Instant,
    /// The target is a list, so the wait is over once all on it have returned.
    pub is_listed: bool,
}

/// An event of a lower master about a job.
pub enum News<'e> {
    Minions(Vec<&'e str>),
    Refusal(String),
}

impl Below {
    /// For a job that has just been published. `None` without `order_masters`.
    pub fn new(config: &Config, is_listed: bool) -> Option<Self> {
        let delay = config.syndics.as_ref()?.wait;
        Some(Below { delay, until: Instant::now() + delay, is_listed })
    }
}

impl<'e> News<'e> {
    pub fn of(event: &'e Event, jid: &str) -> Option<Self> {
        let (syndic, tag) = str::from_utf8(event.tag()).ok()?.strip_prefix("syndic/")?.split_once('/')?;
        let (_, stage) = tag.split_once(jid)?;
        let data = event.data().ok()?;
        match stage {
            "" | "/new" => Some(News::Minions(data.get("minions")?.items().filter_map(Packed::str).collect())),
            "/error" => {
                let cause = data.get("error").and_then(|error| error.get("message")?.str()).unwrap_or_default();
                Some(News::Refusal(format!("a master below the syndic {syndic} refused job {jid}: {}", shorten(cause))))
            }
            _ => None,
        }
    }
}
