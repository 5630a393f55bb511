//! After a first start, runners and reactions wait for git remotes that have no mirror yet, as minions' requests do.

use crate::jobs::follow::block_on;
use crate::master::Master;

/// Blocks, for a bounded time, until `salt://` can be read.
pub fn await_files(master: &Master) -> Result<(), String> {
    wait(master, master.files.ready())
}

/// The same for all that a pillar or an orchestration may read.
pub fn await_renders(master: &Master) -> Result<(), String> {
    wait(master, async { _ = tokio::join!(master.files.ready(), master.pillar.evaluator.ready()) })
}

fn wait(master: &Master, ready: impl Future<Output = ()>) -> Result<(), String> {
    if master.mirrors.are_settled() {
        return Ok(());
    }
    block_on(async {
        ready.await;
        Ok(())
    })
}
