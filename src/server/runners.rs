//! `runner` requests, which have a lane of their own: one may wait minutes for a fetch or for minions.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Server;
use crate::automation::runners::deploy::Deploy;
use crate::automation::runners::{self, Call};
use crate::exec::lane::Owner;
use crate::model::pack::Map;
use crate::model::{Arena, Fields, Jid};
use crate::wire::event::Event;
use crate::wire::reply;

/// For one kind of [`Deploy`], at most one fetch runs and one waits.
#[derive(Default)]
pub(super) struct DeployQueue {
    is_waiting: AtomicBool,
    turn: tokio::sync::Mutex<()>,
}

impl Server {
    /// Fetches if the event, which a local program sent, says that Python's `salt-run` is fetching.
    pub(super) fn follow_deploy(self: &Arc<Self>, event: &Event) {
        let Some(deploy) = Deploy::announced_by(event) else { return };
        if self.deploys[deploy as usize].is_waiting.swap(true, Ordering::SeqCst) {
            return;
        }
        let server = self.clone();
        tokio::spawn(async move {
            let (queue, master) = (&server.deploys[deploy as usize], server.master());
            let _turn = queue.turn.lock().await;
            queue.is_waiting.store(false, Ordering::SeqCst);
            let fetch = move |_: &Arena| deploy.fetch(&master);
            if let Err(refusal) = server.runner_lane.run(Owner::Address(Ipv4Addr::LOCALHOST.into()), 0, fetch).await {
                tracing::warn!("Did not fetch for salt-run: {refusal}");
            }
        });
    }

    /// `load` is a packed map whose sender has passed `access`. Salt answers at once with the tag of the events to
    /// come. With `wait` the answer is the result itself, which unlike an event is never trimmed.
    pub(super) async fn answer_runner(self: &Arc<Self>, load: Vec<u8>, peer: SocketAddr) -> Vec<u8> {
        let waits =
            match fields(&load).and_then(|load| Call::read(&self.master().config, &load).map(|_| load.flag("wait"))) {
                Ok(waits) => waits,
                Err(problem) => return reply::error("SaltInvocationError", &problem),
            };
        let jid = self.master().jobs.new_jid();
        let announcement = Map::new().with("tag", runners::tag(&jid)).with("jid", &jid).finish();
        // Spawned, so that it goes on if the caller leaves.
        let running = self.clone().run_runner(load, jid, Owner::Address(peer.ip()));
        let running = tokio::spawn(async move {
            running.await.inspect_err(|refusal| tracing::warn!("Did not run a runner for {peer}: {refusal}"))
        });
        match waits {
            false => announcement,
            true => match running.await {
                Ok(Ok(ending)) => ending,
                Ok(Err(refusal)) => reply::error("SaltRunnerError", &refusal),
                Err(_) => reply::failure("the runner failed; see the master's log"),
            },
        }
    }

    /// Runs a packed `runner` request (`fun`, `arg`, `kwarg`, `user`, `timeout`) whose sender has passed `access`: in
    /// the runners' lane, or an orchestration on a thread of its own. Gives the packed result of [`Call::run`], or why
    /// it did not run. If the future is dropped before the runner starts, it never does.
    pub(super) async fn run_runner(self: Arc<Self>, load: Vec<u8>, jid: Jid, owner: Owner) -> Result<Vec<u8>, String> {
        let is_orchestration = Call::read(&self.master().config, &fields(&load)?)?.is_orchestration();
        let (server, bytes) = (self.clone(), load.len());
        let work = move |arena: &Arena| {
            let master = server.master();
            Ok(Call::read(&master.config, &fields(&load)?)?.run(&master, arena, &jid).finish())
        };
        match is_orchestration {
            true => self.orchestrations.run(bytes, work).await?,
            false => self.runner_lane.run(owner, bytes, work).await.map_err(|refusal| refusal.to_string())?,
        }
    }
}

fn fields(load: &[u8]) -> Result<Fields<'_>, String> {
    Fields::parse(load).map_err(|error| error.to_string())
}
