//! PAM, through a helper program: a static binary cannot load its modules.

use std::io;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use super::LoginError;
use crate::host::child::{self, Finished, Terms};
use crate::model::Secret;
use crate::model::text::shorten;
use crate::util::metrics::LIMIT_HITS;

/// `acct_mgmt` turns away expired and disabled accounts. Without the flag, `nullok` would let any password open an
/// account that has none.
const STEPS: [&str; 2] = ["authenticate(PAM_DISALLOW_NULL_AUTHTOK)", "acct_mgmt"];
const OUTPUT_BYTES: usize = 1 << 20;

pub fn check(
    helper: &str,
    service: &str,
    username: &str,
    password: &str,
    time: Duration,
) -> Result<Vec<String>, LoginError> {
    if username.starts_with('-') || password.contains(['\n', '\r']) {
        return Err(LoginError::wrong("the name starts with a dash, or the password has a line break"));
    }
    let line = Secret::new([password, "\n"].concat());
    let done = run(helper, &[&[service, username][..], &STEPS].concat(), Some(line.expose()), time)?;
    if !done.status.success() {
        let said = String::from_utf8_lossy(&done.stderr).replace(password, "***");
        let said = shorten(said.lines().last().unwrap_or_default().trim_start_matches("Password: "));
        return Err(LoginError::Wrong(format!("PAM's service '{service}' turned it down ({said})")));
    }
    groups(username, time)
}

/// A directory's groups may have spaces in their names. A user whom only PAM knows has none.
pub fn groups(username: &str, time: Duration) -> Result<Vec<String>, LoginError> {
    let groups = run("id", &["-Gnz", "--", username], None, time)?.stdout;
    Ok(String::from_utf8_lossy(&groups).split_terminator('\0').map(str::to_owned).collect())
}

pub fn obstacle(helper: &str) -> Option<String> {
    let folders = std::env::var_os("PATH").unwrap_or("/bin:/usr/bin".into());
    let is_found = std::env::split_paths(&folders).any(|folder| folder.join(Path::new(helper)).is_file());
    (!is_found).then(|| missing(helper))
}

fn run(program: &str, arguments: &[&str], stdin: Option<&[u8]>, time: Duration) -> Result<Finished, LoginError> {
    let mut command = Command::new(program);
    command.args(arguments);
    child::run(command, &Terms { stdin, merge_stderr: false, time, output_bytes: OUTPUT_BYTES }).map_err(|error| {
        LoginError::Broken(match error {
            child::Error::Io(error) if error.kind() == io::ErrorKind::NotFound => missing(program),
            child::Error::Io(error) => format!("cannot run {program}: {error}"),
            child::Error::Output => format!("{program} printed more than {OUTPUT_BYTES} bytes"),
            child::Error::Time => {
                LIMIT_HITS.count("login_seconds");
                format!("{program} took too long (saltern: login_seconds)")
            }
        })
    })
}

fn missing(program: &str) -> String {
    format!("the program {program} is not installed")
}
