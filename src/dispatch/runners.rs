//! `runner` requests, which have a lane of their own: one may wait minutes for a fetch or for minions.

use std::net::SocketAddr;
use std::sync::Arc;

use super::Dispatcher;
use super::long_replies::LongReply;
use crate::automation::runners;
use crate::exec::Owner;
use crate::jobs::RunRequest;
use crate::model::Fields;
use crate::model::pack::Map;
use crate::wire::reply;

impl Dispatcher {
    /// `load` is a packed map whose sender has passed `access`. Salt answers at once with the tag of the events to
    /// come. With `wait` the answer is the result itself, which unlike an event is never trimmed.
    pub(super) async fn answer_runner(
        self: &Arc<Self>,
        load: Vec<u8>,
        peer: SocketAddr,
        long: &mut LongReply,
    ) -> Vec<u8> {
        let (request, waits) = match self.read_runner(load) {
            Ok(read) => read,
            Err(problem) => return reply::error("SaltInvocationError", &problem),
        };
        let jid = self.master().jobs.new_jid();
        let announcement = Map::new().with("tag", runners::tag(&jid)).with("jid", &jid).finish();
        // Spawned, so that it goes on if the caller leaves.
        let running = runners::launch(self.live.clone(), request, jid, Owner::Address(peer.ip()));
        let running = tokio::spawn(async move {
            running.await.inspect_err(|refusal| tracing::warn!("Did not run a runner for {peer}: {refusal}"))
        });
        match waits {
            false => announcement,
            true => match running.await {
                Ok(Ok(ending)) => long.begin(ending.reply()).await,
                Ok(Err(refusal)) => reply::error("SaltRunnerError", &refusal),
                Err(_) => reply::failure("the runner failed; see the master's log"),
            },
        }
    }

    /// With whether its sender waits for the result.
    fn read_runner(&self, load: Vec<u8>) -> Result<(RunRequest, bool), String> {
        let load = Fields::parse(&load).map_err(|error| error.to_string())?;
        Ok((runners::read_request(&self.master().config, &load)?, load.flag("wait")))
    }
}
