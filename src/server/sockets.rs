//! Taking the two ports and the files in `sock_dir`.

use std::fs::{self, Permissions};
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tokio::net::UnixListener;

use crate::api::ApiPort;
use crate::config::Config;
use crate::net::port::Port;
use crate::wire::event::{LISTEN_SOCKET, SEND_SOCKET};

/// Salt's `LocalClient` and `NetapiClient` take the master for down unless these exist. They never open them.
const SIGNS_OF_LIFE: [&str; 2] = ["publish_pull.ipc", "workers.ipc"];

/// The daemon's TCP ports, bound and not yet served.
pub struct Ports {
    pub(super) publish: Port,
    pub(super) requests: Port,
    pub(super) metrics: Option<Port>,
    pub(super) api: Vec<ApiPort>,
}

/// Removes the files when it is dropped.
pub struct SocketFiles(PathBuf);

impl Ports {
    pub fn bind(config: &Config) -> Result<Ports, String> {
        let of_salt = |option, port| Port::bind(config, option, SocketAddr::new(config.interface, port));
        Ok(Ports {
            publish: of_salt("publish_port", config.publish_port)?,
            requests: of_salt("ret_port", config.ret_port)?,
            metrics: config.metrics.map(|address| Port::bind(config, "saltern: metrics", address)).transpose()?,
            api: config
                .api
                .endpoints
                .iter()
                .map(|endpoint| ApiPort::bind(config, endpoint))
                .collect::<Result<_, _>>()?,
        })
    }
}

impl SocketFiles {
    /// With the sockets for listeners and for senders.
    pub(super) fn create(sock_dir: &Path) -> Result<(SocketFiles, UnixListener, UnixListener), String> {
        if std::os::unix::net::UnixStream::connect(sock_dir.join(SEND_SOCKET)).is_ok() {
            return Err(format!("another master is using the sock_dir {}", sock_dir.display()));
        }
        let files = SocketFiles(sock_dir.to_owned());
        files.remove();
        let failed = |name: &str, error| format!("cannot create {}: {error}", sock_dir.join(name).display());
        let listen = |name| {
            let path = sock_dir.join(name);
            let listener = UnixListener::bind(&path).map_err(|error| failed(name, error))?;
            fs::set_permissions(path, Permissions::from_mode(0o600)).map_err(|error| failed(name, error))?;
            Ok::<_, String>(listener)
        };
        for name in SIGNS_OF_LIFE {
            let sign = fs::File::create(sock_dir.join(name));
            sign.and_then(|sign| sign.set_permissions(Permissions::from_mode(0o600)))
                .map_err(|error| failed(name, error))?;
        }
        Ok((files, listen(LISTEN_SOCKET)?, listen(SEND_SOCKET)?))
    }

    fn remove(&self) {
        // What is left in the way is reported when its name is taken again.
        for name in SIGNS_OF_LIFE.into_iter().chain([LISTEN_SOCKET, SEND_SOCKET]) {
            _ = fs::remove_file(self.0.join(name));
        }
    }
}

impl Drop for SocketFiles {
    fn drop(&mut self) {
        self.remove();
    }
}
