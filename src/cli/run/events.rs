//! `state.event`, which listens on the event socket itself.

use std::time::{Duration, Instant};

use crate::automation::runners::STREAMING;
use crate::cli::print;
use crate::client::events::Listener;
use crate::config::Config;
use crate::model::pack::Map;
use crate::model::regex::Regex;
use crate::model::text::sanitize;
use crate::model::{Arena, Packed, Value, glob, json};
use crate::output::Stdout;
use crate::render::jinja::Args;

const NAP: Duration = Duration::from_secs(3600);

pub async fn follow(config: &Config, args: &Args<'_>) -> Result<(), String> {
    let names = ["tagmatch", "count", "quiet", "sock_dir", "pretty", "node"];
    let [pattern, count, quiet, sock_dir, pretty, node] = args.bind(STREAMING, names, 0)?;
    if sock_dir.is_some_and(Value::is_truthy) || node.is_some_and(|node| node.as_str() != Some("master")) {
        return Err("only the master's own bus can be followed: 'sock_dir' and 'node' are not supported".into());
    }
    let pattern = pattern.map_or("*".into(), |pattern| pattern.to_string());
    let mut left = count.map_or(Some(-1), Value::as_int).ok_or("'count' must be a whole number")?;
    let [quiet, pretty] = [quiet, pretty].map(|flag| flag.is_some_and(Value::is_truthy));
    // Salt's `expr_match`: a glob, or else a regular expression for the whole tag.
    let whole = format!(r"(?:{pattern})\Z");
    let mut listener = Listener::connect(config).await?;
    loop {
        let Some(event) = listener.next(Instant::now() + NAP).await? else { continue };
        let tag = String::from_utf8_lossy(event.tag());
        if !glob::matches(&pattern, &tag) && Regex::matches_start(&whole, &tag) != Ok(true) {
            continue;
        }
        if !quiet {
            let data = event.data().map(|data| Map::copy_of(&data, &[]).finish()).unwrap_or_default();
            let arena = Arena::default();
            let indent = pretty.then_some("    ");
            let style = json::Style { indent, sort_keys: pretty, ascii: true, lenient: true, separators: None };
            let data = json::dump(Packed::parse(&data).unwrap_or(Packed::NIL).to_value(&arena), style)?;
            print(&format!("{}\t{data}\n", sanitize(&tag)))?;
        }
        left -= i64::from(left > 0);
        if left == 0 || Stdout::is_closed() {
            return Ok(());
        }
    }
}
