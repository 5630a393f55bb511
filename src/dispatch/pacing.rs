//! Slows and refuses a minion that sends more than its share.

use std::time::Duration;

use tracing::warn;

use super::Admitted;
use crate::config::Limits;
use crate::events::pace::Stream;
use crate::keys::{Sender, VerifiedMinion};
use crate::util::metrics::{FAILED_REQUESTS, LIMIT_HITS};
use crate::wire::envelope::MinionCommand;
use crate::wire::reply;

/// Counts a minion's request as under way until it is dropped.
pub(super) struct Turn {
    minion: VerifiedMinion,
    stream: Option<Stream>,
}

impl Turn {
    /// Replaces a request that is one too many by its refusal.
    pub(super) fn take(admitted: &mut Admitted, limits: &Limits) -> Option<Turn> {
        let Admitted::Sealed(request) = &*admitted else { return None };
        let Sender::Minion(minion, command) = &request.sender else { return None };
        let stream = match command {
            Some(MinionCommand::Event) => Some(Stream::Events),
            Some(MinionCommand::Return) => Some(Stream::Returns),
            Some(MinionCommand::Mine | MinionCommand::MineDelete | MinionCommand::MineFlush) => Some(Stream::Mine),
            _ => None,
        };
        let turn = Turn { minion: minion.clone(), stream };
        let outcome = if minion.pace().begin_request() > limits.minion_requests {
            LIMIT_HITS.count("minion_requests");
            Err(format!("it has {} requests under way already (saltern: minion_requests)", limits.minion_requests))
        } else {
            let charge = |stream| minion.pace().charge_request(stream, request.size(), limits.minion_bytes_per_second);
            stream.map_or(Ok(()), charge).map_err(|refusal| refusal.to_string())
        };
        if let Err(reason) = outcome {
            FAILED_REQUESTS.count(admitted.label());
            warn!("Refused '{}' from {}: {reason}", request.command, minion.id());
            *admitted = Admitted::Answered(reply::failure(&reason));
        }
        Some(turn)
    }

    /// Holding back the reply slows the sender and, unlike holding back the request, takes no memory.
    pub(super) async fn end(self) {
        let pause = self.stream.map_or(Duration::ZERO, |stream| self.minion.pace().pause(stream, self.minion.id()));
        if !pause.is_zero() {
            tokio::time::sleep(pause).await;
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.minion.pace().end_request();
    }
}
