//! One request of a connection, whatever its transport: who sent it, whether they send too much, and the reply.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use super::long_replies::LongReply;
use super::pacing::Turn;
use super::salt_command::SaltCommand;
use super::{Admitted, Dispatcher};
use crate::config::Limits;
use crate::exec::SENDER;
use crate::keys::presence::{ConnectionGuard, Presence};
use crate::net::admission::ConnectionPermit;
use crate::net::byte_pool::{BytePermit, STEP_BYTES};
use crate::util::metrics;

/// So many of a minion's connections are safe from being closed to make room for others.
const PROVEN_PER_MINION: usize = 8;

/// What is known of one connection to the request port.
pub struct Requester<'p> {
    address: SocketAddr,
    permit: ConnectionPermit,
    presence: &'p Presence,
    /// Set once a minion has proved its id on it.
    counted: Option<ConnectionGuard<'p>>,
    long_reply: LongReply,
}

impl<'p> Requester<'p> {
    pub fn new(address: SocketAddr, permit: ConnectionPermit, presence: &'p Presence) -> Self {
        Requester { address, permit, presence, counted: None, long_reply: LongReply::default() }
    }

    pub fn is_proven(&self) -> bool {
        self.permit.is_proven()
    }
}

impl Dispatcher {
    /// The limit that a frame of this length breaks, with the name of its option.
    pub async fn limit_broken_by(&self, length: u64, requester: &Requester<'_>) -> Option<(&'static str, usize)> {
        let master = self.master();
        let Limits { frame_bytes, syndic_frame_bytes, .. } = master.config.limits;
        if length <= frame_bytes as u64 {
            return None;
        }
        // It may be the first on its connection, so the address is all that is known.
        let address = requester.address.ip();
        let is_syndic = master.config.syndics.is_some()
            && tokio::task::spawn_blocking(move || master.jobs.has_syndic_at(address)).await.unwrap_or(false);
        let limit = if is_syndic { ("syndic_frame_bytes", syndic_frame_bytes) } else { ("frame_bytes", frame_bytes) };
        (length > limit.1 as u64).then_some(limit)
    }

    /// The reply to `frame`, or `None` if the connection has `closed` and nobody needs the work any more.
    /// `arriving` pays for the frame, and `leaving` comes to pay for the reply.
    pub async fn exchange<'p>(
        self: &'p Arc<Self>,
        frame: Vec<u8>,
        requester: &mut Requester<'_>,
        arriving: Option<BytePermit<'_>>,
        leaving: &mut BytePermit<'p>,
        closed: impl Future<Output = ()>,
    ) -> Option<Vec<u8>> {
        if let Some(piece) = requester.long_reply.answer(&frame).await {
            leaving.settle(piece.len());
            return Some(piece);
        }
        let peer = requester.address;
        let arrived = Instant::now();
        let salt_command = SaltCommand::behind(&frame);
        let is_long = frame.len() > STEP_BYTES;
        let mut admitted = self.check_sender(frame, peer).await;
        if let Admitted::Sealed(request) = &admitted
            && let Some(minion) = request.minion()
        {
            if requester.presence.hear(minion.id(), peer.ip(), &mut requester.counted) <= PROVEN_PER_MINION {
                requester.permit.prove();
            }
            let master = self.master();
            if master.activity.note_contact(minion.id(), peer.ip()) && master.config.syndics.is_some() {
                let id = minion.id().clone();
                _ = tokio::task::spawn_blocking(move || master.jobs.meet(&id)).await;
            }
        }
        let may_be_dropped = !admitted.outlives_its_sender();
        // These are paid for until they are answered, so that a burst of them waits in its senders' buffers and not in
        // ours. The others are bounded by their lanes.
        let arriving = arriving.filter(|_| is_long || !may_be_dropped);
        let command = admitted.label();
        let sender = admitted.sender(peer);
        let turn = SENDER.sync_scope(sender.clone(), || Turn::take(&mut admitted, &self.master().config.limits));
        let reply = tokio::select! {
            biased;
            reply = SENDER.scope(sender, self.answer(admitted, peer, leaving, &mut requester.long_reply)) => reply,
            () = closed, if may_be_dropped => return None,
        };
        let reply = salt_command.and_then(|command| command.restate(&reply)).unwrap_or(reply);
        drop(arriving);
        metrics::time_request(command, arrived.elapsed());
        leaving.settle(reply.len());
        if let Some(turn) = turn {
            turn.end().await;
        }
        Some(reply)
    }
}
