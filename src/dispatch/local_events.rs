//! What the master does about the events of programs on its own machine, such as Salt's tools.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Dispatcher;
use crate::automation::runners::deploy::Deploy;
use crate::events::audit;
use crate::exec::Owner;
use crate::jobs::batch_runs::Notice;
use crate::model::Arena;
use crate::wire::event::Event;

/// For one kind of [`Deploy`], at most one fetch runs and one waits.
#[derive(Default)]
pub(super) struct DeployQueue {
    is_waiting: AtomicBool,
    turn: tokio::sync::Mutex<()>,
}

impl Dispatcher {
    /// Puts it on the bus. The sender's next event must wait, so that a batch run's states are kept in their order.
    pub async fn take_local_event(self: &Arc<Self>, event: Event, operator: &str) {
        audit::follow(&event, operator);
        self.follow_deploy(&event);
        let notice = Notice::in_event(&event);
        self.master().events.relay(event);
        if let Some(notice) = notice {
            let runs = self.master().jobs.batch_runs.clone();
            _ = tokio::task::spawn_blocking(move || runs.take_notice(notice)).await;
        }
    }

    /// Fetches if the event, which a local program sent, says that Python's `salt-run` is fetching.
    fn follow_deploy(self: &Arc<Self>, event: &Event) {
        let Some(deploy) = Deploy::announced_by(event) else { return };
        if self.deploys[deploy as usize].is_waiting.swap(true, Ordering::SeqCst) {
            return;
        }
        let dispatcher = self.clone();
        tokio::spawn(async move {
            let queue = &dispatcher.deploys[deploy as usize];
            let master = dispatcher.master();
            let _turn = queue.turn.lock().await;
            queue.is_waiting.store(false, Ordering::SeqCst);
            let fetch = move |_: &Arena| deploy.fetch(&master);
            if let Err(refusal) =
                dispatcher.lanes.runner.run(Owner::Address(Ipv4Addr::LOCALHOST.into()), 0, fetch).await
            {
                tracing::warn!("Did not fetch for salt-run: {refusal}");
            }
        });
    }
}
