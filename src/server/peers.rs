//! A minion's `minion_runner`, which waits in the runners' lane.

use std::sync::Arc;

use tracing::warn;

use super::Server;
use super::lane::Owner;
use crate::automation::runners::Call;
use crate::model::pack::{Map, Pack};
use crate::model::{Arena, Fields, Packed};
use crate::services::keys::{Verified, VerifiedMinion};
use crate::wire::reply;

impl Server {
    pub(super) async fn run_for_peer(
        self: &Arc<Self>,
        request: &Arc<Verified>,
        minion: &VerifiedMinion,
    ) -> Result<Vec<u8>, String> {
        let (server, asked, asker) = (self.clone(), request.clone(), minion.clone());
        let work = move |arena: &Arena| {
            if !server.services().fleet.confirm(&asker) {
                return Ok(reply::sign_in_again());
            }
            let result = match server.services().peers.runner_request(asker.id(), &asked.load()) {
                Ok(call) => server.result_of(arena, &call).unwrap_or_else(|problem| problem.packed()),
                Err(reason) => {
                    warn!("Refused '{}' from {}: {reason}", asked.command, asker.id());
                    Map::new().finish()
                }
            };
            reply::sealed(&asked.key, &asked.nonce, &result).map_err(|error| error.to_string())
        };
        let outcome = self.runner_lane.run(Owner::Minion(minion.id().clone()), request.size(), work).await;
        outcome.map_err(|refusal| refusal.to_string())?
    }

    fn result_of(&self, arena: &Arena, call: &[u8]) -> Result<Vec<u8>, String> {
        let call = Fields::parse(call).map_err(|error| error.to_string())?;
        let ending = Call::read(&call)?.run(&self.services(), arena, &self.services().jobs.new_jid()).finish();
        Ok(Packed::parse(&ending).map_err(|error| error.to_string())?.get("return").packed())
    }
}
