//! Runs a program with a limit on its time and on its output.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process_group};

/// A program's input and limits.
pub struct Terms<'t> {
    pub stdin: Option<&'t [u8]>,
    /// Send standard error to standard output.
    pub merge_stderr: bool,
    pub time: Duration,
    /// For both streams together.
    pub output_bytes: usize,
}

/// A program that ended by itself, with its output.
pub struct Finished {
    pub pid: u32,
    pub status: ExitStatus,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

/// Why a program gave no result: it could not be run, or passed a limit.
#[derive(Debug)]
pub enum Error {
    Io(io::Error),
    Time,
    Output,
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Error::Io(error)
    }
}

/// Returns once the program has ended and its streams are closed. On an error its process group is killed.
pub fn run(mut command: Command, terms: &Terms<'_>) -> Result<Finished, Error> {
    let started = Instant::now();
    let time_left = || terms.time.checked_sub(started.elapsed()).ok_or(Error::Time);
    let ((stdout, stdout_end), (stderr, stderr_end)) = (io::pipe()?, io::pipe()?);
    let (stdin_end, stdin) = terms.stdin.map(|_| io::pipe()).transpose()?.unzip();
    command.stdin(stdin_end.map_or_else(Stdio::null, Stdio::from));
    command.stderr(if terms.merge_stderr { stdout_end.try_clone()? } else { stderr_end.try_clone()? });
    let mut child = command.stdout(stdout_end).process_group(0).spawn()?;
    // Our copies of the child's ends would keep the streams open.
    drop((command, stderr_end));

    let finished = exchange(stdin, [stdout, stderr], terms, time_left).and_then(|[stdout, stderr]| {
        Ok(Finished { pid: child.id(), status: wait(&mut child, time_left)?, stdout, stderr })
    });
    if finished.is_err() {
        // The child is not reaped yet, so the group's number is still its own.
        let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
        let _ = child.kill();
        // One that is stuck in the kernel must not hold up the caller.
        let _ = std::thread::Builder::new().spawn(move || child.wait());
    }
    finished
}

fn exchange(
    mut stdin: Option<PipeWriter>,
    streams: [PipeReader; 2],
    terms: &Terms<'_>,
    time_left: impl Fn() -> Result<Duration, Error>,
) -> Result<[Vec<u8>; 2], Error> {
    let mut streams = streams.map(Some);
    let mut outputs = [Vec::new(), Vec::new()];
    let mut unsent = terms.stdin.unwrap_or_default();
    let mut buffer = vec![0; 64 << 10];
    while stdin.is_some() || streams.iter().any(Option::is_some) {
        let [out, err] = streams.each_ref().map(|stream| (stream.as_ref().map(AsFd::as_fd), PollFlags::IN));
        let ready = poll([out, err, (stdin.as_ref().map(AsFd::as_fd), PollFlags::OUT)], time_left()?)?;
        for ((slot, output), ready) in streams.iter_mut().zip(&mut outputs).zip(ready) {
            let Some(stream) = slot.as_mut().filter(|_| ready) else { continue };
            match stream.read(&mut buffer)? {
                0 => *slot = None,
                length => output.extend_from_slice(&buffer[..length]),
            }
        }
        if outputs.iter().map(Vec::len).sum::<usize>() > terms.output_bytes {
            return Err(Error::Output);
        }
        if let Some(pipe) = stdin.as_mut().filter(|_| ready[2]) {
            // A pipe that is ready takes this much without blocking. A program need not read its input.
            let sent = pipe.write(&unsent[..unsent.len().min(libc::PIPE_BUF)]).unwrap_or(unsent.len());
            unsent = &unsent[sent..];
            stdin.take_if(|_| unsent.is_empty());
        }
    }
    Ok(outputs)
}

/// Its streams are closed, so the program has nearly always ended.
fn wait(child: &mut Child, time_left: impl Fn() -> Result<Duration, Error>) -> Result<ExitStatus, Error> {
    let mut pause = Duration::from_micros(50);
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        std::thread::sleep(pause.min(time_left()?));
        pause = (pause * 2).min(Duration::from_millis(20));
    }
}

/// Waits at most `time`, and says which streams are ready. `None` stands for one that is closed.
fn poll<const N: usize>(wanted: [(Option<BorrowedFd<'_>>, PollFlags); N], time: Duration) -> io::Result<[bool; N]> {
    let mut open = Vec::with_capacity(N);
    for (stream, flags) in wanted {
        if let Some(stream) = stream {
            open.push(PollFd::from_borrowed_fd(stream, flags));
        }
    }
    // A time that is too long for the kernel is as good as no limit.
    match rustix::event::poll(&mut open, Timespec::try_from(time).ok().as_ref()) {
        Ok(_) | Err(Errno::INTR) => {}
        Err(error) => return Err(error.into()),
    }
    let mut ready = open.iter().map(|entry| !entry.revents().is_empty());
    Ok(wanted.map(|(stream, _)| stream.is_some() && ready.next() == Some(true)))
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;

    const AMPLE: Terms<'_> = Terms { stdin: None, merge_stderr: false, time: Duration::MAX, output_bytes: 8 << 20 };

    fn shell(script: &str) -> Command {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", script]);
        command
    }

    #[test]
    fn input_larger_than_a_pipe_is_fed_whether_or_not_it_is_read() {
        let input = vec![b'x'; 1 << 20];
        let terms = Terms { stdin: Some(&input), ..AMPLE };
        let echoed = run(shell("cat; echo done >&2"), &terms).unwrap();
        assert!(echoed.stdout == input && echoed.stderr == b"done\n");
        assert_eq!(run(shell("exit 3"), &terms).unwrap().status.code(), Some(3));
    }

    #[test]
    fn endless_output_is_cut_off() {
        assert!(matches!(run(shell("yes"), &AMPLE), Err(Error::Output)));
    }

    #[test]
    fn a_program_that_closes_its_streams_still_runs_out_of_time() {
        let terms = Terms { time: Duration::from_millis(100), ..AMPLE };
        assert!(matches!(run(shell("exec sleep 600 >&- 2>&-"), &terms), Err(Error::Time)));
    }

    #[test]
    fn the_whole_group_is_killed() {
        let (mut witness, held) = io::pipe().unwrap();
        // The shell's child inherits a way to write to `witness`, which reaches its end only when that child is gone.
        let path = format!("/proc/{}/fd/{}", std::process::id(), held.as_raw_fd());
        let command = shell(&format!("exec 3>{path}; sleep 600 & echo started >&3; yes"));
        assert!(matches!(run(command, &AMPLE), Err(Error::Output)));
        drop(held);
        assert_eq!(io::read_to_string(&mut witness).unwrap(), "started\n");
    }
}
