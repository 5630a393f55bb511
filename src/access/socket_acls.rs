//! What Salt's own tools need of the disk when another user than the master's runs them. Each user of `publisher_acl`
//! is let in, and for `external_auth`, as in Salt, the master's group.

use std::path::Path;

use tracing::warn;

use super::{Access, is_external};
use crate::config::Config;
use crate::model::{Fields, Jid};
use crate::store;
use crate::store::jobs::JobCache;
use crate::store::sharing::{self, ENTER, Guest, READ, WRITE};
use crate::wire::event::LISTEN_SOCKET;

impl Access {
    /// Lets them reach their keys and hear returns. The event sockets must exist.
    pub fn grant_socket_acls(&self) {
        let (Config { cachedir, sock_dir, .. }, guests) = (&*self.config, self.guests());
        let doors = [(cachedir, ENTER), (sock_dir, ENTER), (&sock_dir.join(LISTEN_SOCKET), READ | WRITE)];
        for (path, rights) in doors.into_iter().filter(|_| !guests.is_empty()) {
            if let Err(error) = sharing::allow(path, &guests, rights) {
                warn!(
                    "The users of publisher_acl or external_auth need access that you must give them yourself: {error}"
                );
            }
        }
    }

    /// Keeps those whom only `former` lets in from listening to events, which hold every job's returns.
    pub fn revoke_socket_acls(&self, former: &Access) {
        let staying = self.guests();
        let mut gone = former.guests();
        gone.retain(|guest| !staying.contains(guest));
        if !gone.is_empty()
            && let Err(error) = sharing::withdraw(&self.config.sock_dir.join(LISTEN_SOCKET), &gone)
        {
            warn!("Users who have lost their rights can listen to events until a restart: {error}");
        }
    }

    /// Salt's client waits for returns only if it can read its job in the cache.
    pub fn show_job_to_sender(&self, load: &Fields<'_>, jid: &Jid) {
        let by_key = || self.account(load).map(|account| Guest::User(account.uid));
        let Some(guest) = is_external(load).then_some(Guest::Group).or_else(by_key) else { return };
        let share = || -> Result<(), store::Error> {
            let job = JobCache::new(&self.config.cachedir, self.config.hash_type).job(jid)?.directory().to_owned();
            let allow = |path: &Path, rights| sharing::allow(path, &[guest], rights);
            job.ancestors().skip(1).take(2).try_for_each(|folder| allow(folder, ENTER))?;
            allow(&job, READ | ENTER)?;
            [".load.p", ".minions.p"].iter().try_for_each(|name| allow(&job.join(name), READ))
        };
        _ = share().inspect_err(|error| warn!("The sender of job {jid} cannot read it in the cache: {error}"));
    }

    fn guests(&self) -> Vec<Guest> {
        let group = (!self.config.external_auth.backends.is_empty()).then_some(Guest::Group);
        self.accounts.iter().map(|account| Guest::User(account.uid)).chain(group).collect()
    }
}
