//! How a job ended on one minion, in the few words that a list of jobs has room for.

use super::follow::exit_status;
use crate::history::{Call, Summary};
use crate::model::text::shorten;
use crate::model::{Arena, Fields, Jid, MinionId, Packed};

const MOST_CHARS: usize = 200;
pub const SILENT: &str = "it did not return";

/// Why it failed, if it did. `job` has the function and arguments, and `data` the return with its `retcode`.
pub fn failure(job: &Fields<'_>, jid: &Jid, id: &str, data: &Fields<'_>) -> Option<String> {
    let status = Some(exit_status(data)).filter(|status| *status != 0)?;
    let result = data.raw("return").unwrap_or(Packed::NIL);
    let of_states = || {
        let call = Call::of(job.get("fun"), job.get("arg").or(job.get("fun_args")))?;
        Summary::of(&MinionId::new(id).ok()?, jid, call, result, data.get("retcode"))?.first_failure()
    };
    let of_result = || {
        let text = Some(result).filter(|result| result.is_truthy() && result.raw().len() < 4096);
        let text = text.map(|result| format!(": {}", shorten(&result.to_value(&Arena::default()).to_string())));
        format!("exit status {status}{}", text.unwrap_or_default())
    };
    Some(in_one_line(&of_states().unwrap_or_else(of_result)))
}

pub fn in_one_line(text: &str) -> String {
    let line = Vec::from_iter(text.split_whitespace()).join(" ");
    match line.char_indices().nth(MOST_CHARS) {
        Some((end, _)) => format!("{}...", &line[..end]),
        None => line,
    }
}
