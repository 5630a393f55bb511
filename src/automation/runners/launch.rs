//! Where a runner runs: in the runners' lane or, if it is an orchestration, on a thread of its own.

use std::sync::Arc;

use super::Call;
use crate::exec::Owner;
use crate::master::Master;
use crate::model::{Arena, Fields, Jid};
use crate::util::live::Live;

/// Runs a packed `runner` request (`fun`, `arg`, `kwarg`, `user`, `timeout`) whose sender has passed `access`. Gives the
/// packed result of [`Call::run`], or why it did not run. If the future is dropped before the runner starts, it never does.
pub async fn launch(live: Arc<Live<Master>>, load: Vec<u8>, jid: Jid, owner: Owner) -> Result<Vec<u8>, String> {
    let is_orchestration = Call::read(&live.get().config, &fields(&load)?)?.is_orchestration();
    let lanes = live.get().lanes.clone();
    let bytes = load.len();
    let work = move |arena: &Arena| {
        let master = live.get();
        Ok(Call::read(&master.config, &fields(&load)?)?.run(&master, arena, &jid).finish())
    };
    if is_orchestration {
        lanes.orchestrations.run(bytes, work).await?
    } else {
        lanes.runner.run(owner, bytes, work).await.map_err(|error| error.to_string())?
    }
}

fn fields(load: &[u8]) -> Result<Fields<'_>, String> {
    Fields::parse(load).map_err(|error| error.to_string())
}
