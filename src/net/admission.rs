//! Who may keep a connection when there are too many. Strangers make room, so they cannot lock minions out.
//!
//! A connection is a stranger's until a minion has proved itself on it. Subscribers never do, so each proven
//! connection vouches for one subscriber at its address.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

/// File descriptors that connections leave for the disk and for git.
const SPARE_DESCRIPTORS: usize = 256;
/// What a minion has open before it has proved itself.
const STRANGERS_TOLERATED: usize = 2;
/// How long fewer connections are admitted after descriptors have run out.
const SHORTAGE: Duration = Duration::from_secs(10);

/// The port on which a connection came.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Port {
    Requests,
    Publish,
}

/// Counts the open connections, and chooses which to close when there are too many.
pub struct Admission {
    pub limit: usize,
    state: Mutex<State>,
    one_has_left: Notify,
}

/// A connection's place, until it is dropped.
pub struct ConnectionPermit {
    admission: Arc<Admission>,
    /// `None` on the event sockets, which only the master's own user can reach.
    key: Option<Key>,
    is_proven: bool,
}

/// Gets a message if the connection must make room.
pub type Dismissal = oneshot::Receiver<()>;
/// The last part rises with each connection.
type Key = (IpAddr, Port, u64);

#[derive(Default)]
struct State {
    open: usize,
    admitted: u64,
    strangers: BTreeMap<Key, oneshot::Sender<()>>,
    origins: HashMap<IpAddr, Origin>,
    /// A lower limit, and when it was set.
    shortage: Option<(usize, Instant)>,
}

#[derive(Default, PartialEq)]
struct Origin {
    /// By [`Port`].
    strangers: [usize; 2],
    proven: usize,
}

impl Admission {
    pub fn new(connections: usize, descriptors: usize) -> Arc<Self> {
        let limit = connections.min(leaving_spares(descriptors));
        Arc::new(Admission { limit, state: Mutex::default(), one_has_left: Notify::new() })
    }

    /// `None` if there is no room and no stranger to make any.
    pub async fn enter(self: &Arc<Self>, from: Option<(IpAddr, Port)>) -> Option<(ConnectionPermit, Dismissal)> {
        self.make_room().await.then_some(())?;
        let (state, (dismiss, dismissal)) = (&mut *self.state.lock(), oneshot::channel());
        (state.open, state.admitted) = (state.open + 1, state.admitted + 1);
        let key = from.map(|(address, port)| (origin_of(address), port, state.admitted));
        if let Some(key) = key {
            state.strangers.insert(key, dismiss);
            state.change(key.0, |origin| origin.strangers[key.1 as usize] += 1);
        }
        Some((ConnectionPermit { admission: self.clone(), key, is_proven: false }, dismissal))
    }

    /// For when descriptors have run out below the limit, which would leave none for the disk.
    pub async fn free_descriptors(&self) {
        {
            let state = &mut *self.state.lock();
            state.shortage = Some((leaving_spares(state.open), Instant::now()));
        }
        self.make_room().await;
    }

    async fn make_room(&self) -> bool {
        loop {
            let one_has_left = self.one_has_left.notified();
            {
                let state = &mut *self.state.lock();
                let shortage = state.shortage.filter(|(_, since)| since.elapsed() < SHORTAGE);
                if state.open < shortage.map_or(self.limit, |(limit, _)| limit.max(STRANGERS_TOLERATED + 1)) {
                    return true;
                }
                let Some(dismiss) = state.least_welcome().and_then(|key| state.remove_stranger(key)) else {
                    return false;
                };
                _ = dismiss.send(());
            }
            one_has_left.await;
        }
    }
}

impl ConnectionPermit {
    pub fn is_proven(&self) -> bool {
        self.is_proven
    }

    /// From now on it never has to make room.
    pub fn prove(&mut self) {
        if let Some(key) = self.key.filter(|_| !self.is_proven) {
            let state = &mut *self.admission.state.lock();
            state.remove_stranger(key);
            state.change(key.0, |origin| origin.proven += 1);
            self.is_proven = true;
        }
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        let state = &mut *self.admission.state.lock();
        state.open -= 1;
        match self.key {
            Some(key) if self.is_proven => state.change(key.0, |origin| origin.proven -= 1),
            Some(key) => drop(state.remove_stranger(key)),
            None => {}
        }
        self.admission.one_has_left.notify_waiters();
    }
}

impl State {
    /// The middle one by age, at the address with the most strangers. If minions share that address with a flood, the
    /// oldest were there before it, and the newest have had no time to prove themselves.
    fn least_welcome(&self) -> Option<Key> {
        let (&address, origin) =
            self.origins.iter().max_by_key(|(_, origin)| origin.surplus().iter().sum::<usize>())?;
        let [requests, subscribers] = origin.surplus();
        let port = if requests >= subscribers { Port::Requests } else { Port::Publish };
        let mut by_age = self.strangers.range((address, port, 0)..=(address, port, u64::MAX));
        (requests + subscribers > STRANGERS_TOLERATED).then_some(())?;
        by_age.nth(origin.strangers[port as usize] / 2).map(|(key, _)| *key)
    }

    fn remove_stranger(&mut self, key: Key) -> Option<oneshot::Sender<()>> {
        let dismiss = self.strangers.remove(&key)?;
        self.change(key.0, |origin| origin.strangers[key.1 as usize] -= 1);
        Some(dismiss)
    }

    fn change(&mut self, address: IpAddr, change: impl FnOnce(&mut Origin)) {
        let origin = self.origins.entry(address).or_default();
        change(origin);
        if *origin == Origin::default() {
            self.origins.remove(&address);
        }
    }
}

impl Origin {
    fn surplus(&self) -> [usize; 2] {
        let [requests, subscribers] = self.strangers;
        [requests, subscribers.saturating_sub(self.proven)]
    }
}

fn leaving_spares(descriptors: usize) -> usize {
    descriptors.saturating_sub(SPARE_DESCRIPTORS).max(descriptors / 2)
}

/// One machine may use every address of its IPv6 network.
fn origin_of(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}
