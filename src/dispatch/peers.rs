//! A minion's `minion_runner`, which waits in the runners' lane.

use std::sync::Arc;

use tracing::warn;

use super::Dispatcher;
use crate::automation::runners;
use crate::exec::Owner;
use crate::keys::{Verified, VerifiedMinion};
use crate::model::Arena;
use crate::model::pack::{Map, Pack};
use crate::wire::reply;

impl Dispatcher {
    pub(super) async fn run_for_peer(
        self: &Arc<Self>,
        request: &Arc<Verified>,
        minion: &VerifiedMinion,
    ) -> Result<Vec<u8>, String> {
        let dispatcher = self.clone();
        let asked = request.clone();
        let asker = minion.clone();
        let permit = move |_: &Arena| {
            let master = dispatcher.master();
            master.fleet.confirm(&asker).then(|| master.peers.runner_request(asker.id(), &asked.load()))
        };
        let owner = Owner::Minion(minion.id().clone());
        let permitted = self.lanes.runner.run(owner.clone(), request.size(), permit).await;
        let result = match permitted.map_err(|refusal| refusal.to_string())? {
            None => return Ok(reply::sign_in_again()),
            Some(Ok(call)) => {
                let ending = runners::launch(self.live.clone(), call, self.master().jobs.new_jid(), owner).await;
                let config = self.master().config.clone();
                // A minion takes its reply in one piece.
                let read = move || ending?.whole(&config).map(|result| result.get().packed());
                let result = tokio::task::spawn_blocking(read).await.map_err(|error| error.to_string())?;
                result.unwrap_or_else(|problem| problem.packed())
            }
            Some(Err(reason)) => {
                warn!("Refused '{}' from {}: {reason}", request.command, minion.id());
                Map::new().finish()
            }
        };
        reply::sealed(&request.key, &request.nonce, &result).map_err(|error| error.to_string())
    }
}
