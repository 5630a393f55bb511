//! The answer to SIGUSR1: what each queue and thread is doing.

use std::fs;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use crate::host::python::roster;
use crate::master::Master;
use crate::util::metrics::ORCHESTRATIONS;

const FILE_NAME_ATTEMPTS: usize = 10;

/// In the log, and away from a terminal also in the file where Salt's troubleshooting guide looks for it.
pub fn give(master: &Master) {
    let report = of(master);
    tracing::warn!("{report}");
    if !io::stderr().is_terminal() {
        let folder = std::env::temp_dir();
        let written = create_file(&folder).and_then(|mut file| writeln!(file, "{report}"));
        written.unwrap_or_else(|error| tracing::info!("Cannot write the report in {}: {error}", folder.display()));
    }
}

/// A minion on this host that gets the signal in the same second takes the same name.
fn create_file(folder: &Path) -> io::Result<fs::File> {
    for second in (chrono::Utc::now().timestamp()..).take(FILE_NAME_ATTEMPTS) {
        let path = folder.join(format!("salt-debug-{second}.log"));
        match fs::OpenOptions::new().write(true).create_new(true).mode(0o600).open(path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            outcome => return outcome,
        }
    }
    Err(ErrorKind::AlreadyExists.into())
}

/// Takes no lock that work holds for long, so it also answers while the daemon is stuck.
fn of(master: &Master) -> String {
    let mut lines = vec!["The work under way, as SIGUSR1 asks:".to_owned()];
    lines.extend(master.lanes.describe(&master.config.limits));
    let [running, waiting] = ["running", "waiting"].map(|state| ORCHESTRATIONS.of(&[state]).get());
    lines.push(format!("Orchestrations: {running} running, {waiting} waiting"));
    for (name, post) in roster::all() {
        lines.extend(post.pids.iter().map(|pid| format!("Python's {name}: process {pid}")));
    }
    let threads = fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    lines.extend(threads.filter_map(|thread| describe_thread(&thread.path())));
    lines.join("\n")
}

/// From its folder in `/proc`. `None` if it has just ended.
fn describe_thread(folder: &Path) -> Option<String> {
    let status = fs::read_to_string(folder.join("status")).ok()?;
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
    let place = fs::read_to_string(folder.join("wchan")).ok().filter(|function| function != "0");
    let place = place.map(|function| format!(" in {function}")).unwrap_or_default();
    Some(format!("Thread {} '{}': {}{place}", field("Pid:")?, field("Name:")?, field("State:")?))
}
