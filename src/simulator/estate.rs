//! The throw-away master: this program, on loopback, in a temporary directory.

use std::fs::{self, File};
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio::time::sleep;

use super::minion::random_bytes;
use super::workload::Workload;
use crate::config::Config;
use crate::host::usage::Usage;
use crate::store::keys::Status;

const POLL: Duration = Duration::from_millis(5);
/// Below the range from which the minions' own ports come.
const PORTS: std::ops::Range<u16> = 20_000..32_000;

/// A master that the simulation has started, with its directory.
pub struct Estate {
    pub config: Config,
    master: Option<Child>,
    folder: TempDir,
}

impl Estate {
    pub fn make(workload: &Workload) -> Result<Estate, String> {
        let folder = tempfile::Builder::new().prefix("saltern-").tempdir();
        let folder = folder.map_err(|error| format!("cannot make a temporary directory: {error}"))?;
        let root = folder.path();
        let is_free = |port: &u16| TcpListener::bind((Ipv4Addr::LOCALHOST, *port)).is_ok();
        let first = PORTS.start + u16::from_le_bytes(random_bytes()) % (PORTS.len() / 2) as u16;
        let mut ports = (first..PORTS.end).filter(is_free);
        let (publish_port, ret_port) = ports.next().zip(ports.next()).ok_or("there are no free ports on loopback")?;
        let quoted = |name: &str| format!("'{}'", root.join(name).to_string_lossy().replace('\'', "''"));
        let settings = format!(
            "root_dir: {}\ninterface: 127.0.0.1\npublish_port: {publish_port}\nret_port: {ret_port}\nsock_dir: /run\n\
             pillar_roots: {{base: [{}]}}\nfile_roots: {{}}\n",
            quoted(""),
            quoted("pillar"),
        );
        write(&root.join("master"), &settings)?;
        for (name, text) in workload.pillar_files() {
            write(&root.join("pillar").join(name), &text)?;
        }
        let config = Config::load(Some(&root.join("master"))).map_err(|faults| faults.to_string())?;
        Ok(Estate { config, master: None, folder })
    }

    pub fn address(&self) -> SocketAddr {
        SocketAddr::new(self.config.interface, self.config.ret_port)
    }

    pub fn accept(&self, id: &str, public_pem: &str) -> Result<(), String> {
        write(&self.config.pki_dir.join(Status::Accepted.directory()).join(id), public_pem)
    }

    /// Returns once it listens.
    pub async fn start(&mut self) -> Result<(), String> {
        self.master = Some(self.spawn().map_err(|error| format!("cannot start a master: {error}"))?);
        while TcpStream::connect(self.address()).await.is_err() {
            self.check_alive()?;
            sleep(POLL).await;
        }
        Ok(())
    }

    pub async fn stop(&mut self) {
        let Some(master) = &mut self.master else { return };
        _ = kill_process(Pid::from_child(master), Signal::TERM);
        while let Ok(None) = master.try_wait() {
            sleep(POLL).await;
        }
        self.master = None;
    }

    pub fn check_alive(&mut self) -> Result<(), String> {
        let Some(status) = self.master.as_mut().and_then(|master| master.try_wait().ok()?) else { return Ok(()) };
        let log = fs::read_to_string(self.folder.path().join("stderr")).unwrap_or_default();
        Err(format!("the master ended ({status}): {}", log.lines().last().unwrap_or("its log is empty")))
    }

    pub fn usage(&self) -> Option<Usage> {
        Usage::of(self.master.as_ref()?.id())
    }

    pub fn disk_bytes(&self) -> u64 {
        bytes_below(&self.config.cachedir)
    }

    #[allow(unsafe_code)]
    fn spawn(&self) -> io::Result<Child> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg0("master").arg("-c").arg(self.folder.path().join("master")).env_remove("NOTIFY_SOCKET");
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(self.folder.path().join("stderr"))?);
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        command.process_group(0).spawn()
    }
}

impl Drop for Estate {
    fn drop(&mut self) {
        if let Some(master) = &mut self.master {
            _ = master.kill().and_then(|()| master.wait());
        }
    }
}

fn bytes_below(folder: &Path) -> u64 {
    let mut bytes = 0;
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let Ok(metadata) = entry.metadata() else { continue };
        bytes += metadata.blocks() * 512;
        if metadata.is_dir() {
            bytes += bytes_below(&entry.path());
        }
    }
    bytes
}

fn write(path: &Path, text: &str) -> Result<(), String> {
    let written = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(path, text));
    written.map_err(|error| format!("cannot write {}: {error}", path.display()))
}
