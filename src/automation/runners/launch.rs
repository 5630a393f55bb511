//! Where a runner runs: in the runners' lane or, if it is an orchestration, on a thread of its own.

use std::sync::Arc;

use super::{Ending, find, run};
use crate::exec::Owner;
use crate::jobs::RunRequest;
use crate::master::Master;
use crate::model::{Arena, Jid};
use crate::util::live::Live;

/// Gives how the runner ended, or why it did not run. If the future is dropped before the runner starts, it never does.
pub async fn launch(live: Arc<Live<Master>>, request: RunRequest, jid: Jid, owner: Owner) -> Result<Ending, String> {
    let is_orchestration = find(&live.get().config, &request.function)?.is_orchestration();
    let lanes = live.get().lanes.clone();
    let bytes = request.bytes();
    let work = move |arena: &Arena| run(&live.get(), arena, &request, jid);
    if is_orchestration {
        lanes.orchestrations.run(bytes, work).await?
    } else {
        lanes.runner.run(owner, bytes, work).await.map_err(|error| error.to_string())?
    }
}
