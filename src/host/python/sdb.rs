//! Has the site's Salt look up the `sdb://` values in the options.

use super::parent::command;
use crate::config::Config;
use crate::host::child::{self, Terms};
use crate::host::user::User;
use crate::model::text::shorten;

const MAX_ANSWER_BYTES: usize = 16 << 20;

/// A [`Resolver`](crate::config::sdb::Resolver). It runs as `user`, who may have written the drivers that it loads.
pub fn resolve(config: &Config) -> Result<Vec<u8>, String> {
    let python = config.python.as_ref().ok_or("there is no Python (saltern: python)")?;
    let mut command = command(&python.interpreter.path, include_str!("child/resolve_sdb.py"));
    if let Some(user) = User::to_become(&config.user)? {
        user.lend_to(&mut command);
    }
    let name = python.interpreter.path.display();
    let seconds = config.limits.python_seconds.as_secs();
    let stdin = Some(python.written.expose());
    let time = config.limits.python_seconds;
    match child::run(command, &Terms { stdin, merge_stderr: false, time, output_bytes: MAX_ANSWER_BYTES }) {
        Ok(finished) if finished.status.success() => Ok(finished.stdout),
        Ok(finished) => {
            let said = String::from_utf8_lossy(&finished.stderr);
            Err(format!(
                "{name} ended with {}: {}",
                finished.status,
                shorten(said.lines().next_back().unwrap_or_default())
            ))
        }
        Err(child::Error::Io(error)) => Err(format!("cannot run {name}: {error}")),
        Err(child::Error::Time) => Err(format!("sdb did not answer within {seconds} s (saltern: python_seconds)")),
        Err(child::Error::Output) => Err(format!("sdb gave more than {MAX_ANSWER_BYTES} bytes")),
    }
}
