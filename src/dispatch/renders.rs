//! A minion's `_pillar` and `_master_tops`. A render that finds no room to wait is repeated when there is some, and one
//! that needs Python in a lane of its own, so that neither holds up the others.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use tracing::warn;

use super::backlog::Kept;
use super::{Dispatcher, Reply, failure, label_of, text};
use crate::exec::Owner;
use crate::exec::lane::{self, KeptSlot};
use crate::keys::{Verified, VerifiedMinion};
use crate::model::{Arena, Fields};
use crate::net::byte_pool::{BytePermit, STEP_BYTES};
use crate::util::metrics::LANE_REFUSALS;
use crate::wire::reply;

/// A request that waits for its turn.
struct Order {
    /// Without its load.
    request: Verified,
    minion: VerifiedMinion,
    load: Kept,
    bytes: usize,
}

/// How one try at a render ends.
enum Attempt {
    /// A long reply keeps the render's slot until it fits into `reply_bytes`.
    Done(Reply, Option<KeptSlot>),
    NeedsRoom,
    NeedsPython,
}

/// Marks a minion for healing if it gives up on a request after a long wait.
struct Vigil<'v> {
    dispatcher: &'v Dispatcher,
    minion: &'v VerifiedMinion,
    /// `None` once the request has its answer.
    since: Option<Instant>,
}

impl Dispatcher {
    /// If the render does not get to run, the request fails. The minion then keeps the pillar that it has.
    pub(super) async fn answer_pillar(
        self: &Arc<Self>,
        request: Verified,
        minion: VerifiedMinion,
        peer: SocketAddr,
        leaving: &mut BytePermit<'_>,
    ) -> Vec<u8> {
        let label = label_of(&request);
        let mut vigil = Vigil { dispatcher: self, minion: &minion, since: Some(Instant::now()) };
        let rendered = self.render(request, &minion, leaving).await;
        vigil.since = None;
        let reply = rendered.unwrap_or_else(|refusal| Err(self.master().pillar.turn_away(minion.id(), refusal)));
        reply.unwrap_or_else(|problem| failure(label, label, peer, Some(minion.id()), &problem))
    }

    pub(super) async fn answer_tops(
        self: &Arc<Self>,
        request: Verified,
        minion: VerifiedMinion,
        peer: SocketAddr,
    ) -> Vec<u8> {
        let label = label_of(&request);
        let reply = self.find_tops(request, &minion).await;
        reply.unwrap_or_else(|problem| failure(label, label, peer, Some(minion.id()), &problem))
    }

    /// The outer error says why there was no render.
    async fn render(
        self: &Arc<Self>,
        request: Verified,
        minion: &VerifiedMinion,
        leaving: &mut BytePermit<'_>,
    ) -> Result<Reply, String> {
        let order = self.take_order(request, minion).await?;
        self.master().pillar.evaluator.ready().await;
        let work = |defers_python| {
            let dispatcher = self.clone();
            let order = order.clone();
            move |arena: &Arena| dispatcher.try_render(arena, &order, defers_python)
        };
        let lanes = &self.lanes;
        let mut attempt = match self.master().python.is_likely_needed_by(minion.id()) {
            true => Ok(Attempt::NeedsPython),
            false => lanes.render.run(order.owner(), order.bytes, work(true)).await,
        };
        loop {
            attempt = match attempt.map_err(text)? {
                Attempt::NeedsRoom => lanes.render.run_seated(order.owner(), order.bytes, work(true)).await,
                Attempt::NeedsPython => lanes.python.run(order.owner(), order.bytes, work(false)).await,
                Attempt::Done(reply, slot) => {
                    if let (Ok(reply), Some(_)) = (&reply, &slot) {
                        leaving.grow(reply.len()).await;
                    }
                    return Ok(reply);
                }
            };
        }
    }

    fn try_render(&self, arena: &Arena, order: &Order, defers_python: bool) -> Attempt {
        match self.seal_pillar(arena, order, defers_python).transpose() {
            Some(Ok(reply)) if reply.len() > STEP_BYTES => Attempt::Done(Ok(reply), lane::keep_slot()),
            Some(reply) => Attempt::Done(reply, None),
            None if lane::was_turned_away() => Attempt::NeedsRoom,
            None => Attempt::NeedsPython,
        }
    }

    /// `None` if the render has to be repeated.
    fn seal_pillar(&self, arena: &Arena, order: &Order, defers_python: bool) -> Result<Option<Vec<u8>>, String> {
        let Order { request, minion, .. } = order;
        let master = self.master();
        if !master.fleet.confirm(minion) {
            return Ok(Some(reply::sign_in_again()));
        }
        let load = order.load.read().map_err(|problem| master.pillar.turn_away(minion.id(), problem))?;
        let load = Fields::parse(&load).map_err(text)?;
        master.jobs.note_pillar_request(minion.id(), &load);
        let Some(pillar) = master.pillar.answer(arena, minion, &load, defers_python)? else { return Ok(None) };
        let sealed =
            reply::pillar(master.fleet.master(), minion.key(), request.algorithms, &request.nonce, pillar.packed);
        sealed.map(Some).map_err(text)
    }

    async fn find_tops(self: &Arc<Self>, request: Verified, minion: &VerifiedMinion) -> Reply {
        let order = self.take_order(request, minion).await?;
        let owner = order.owner();
        let bytes = order.bytes;
        let dispatcher = self.clone();
        let work = move |arena: &Arena| {
            let master = dispatcher.master();
            if !master.fleet.confirm(&order.minion) {
                return Ok(reply::sign_in_again());
            }
            let load = order.load.read()?;
            let tops = master.python.tops(arena, order.minion.id(), &Fields::parse(&load).map_err(text)?)?;
            reply::sealed(&order.request.key, &order.request.nonce, &tops).map_err(text)
        };
        self.lanes.python.run(owner, bytes, work).await.map_err(text)?
    }

    async fn take_order(
        self: &Arc<Self>,
        mut request: Verified,
        minion: &VerifiedMinion,
    ) -> Result<Arc<Order>, String> {
        let load = request.take_load();
        let bytes = load.len();
        let load = if self.backlog.has_memory_for(bytes) {
            self.backlog.keep_in_memory(load)
        } else {
            let dispatcher = self.clone();
            let directory = self.master().config.cachedir.join("saltern");
            let keep = move |_: &_| dispatcher.backlog.keep_on_disk(&directory, load);
            self.lanes.request.run(Owner::Minion(minion.id().clone()), bytes, keep).await.map_err(text)??
        };
        Ok(Arc::new(Order { request, minion: minion.clone(), load, bytes }))
    }
}

impl Order {
    fn owner(&self) -> Owner {
        Owner::Minion(self.minion.id().clone())
    }
}

impl Drop for Vigil<'_> {
    fn drop(&mut self) {
        let Some(waited) = self.since.map(|since| since.elapsed()) else { return };
        let master = self.dispatcher.master();
        if waited > master.config.limits.queue_seconds {
            let id = self.minion.id();
            let reason = format!("it gave up after {} s (saltern: render_slots, render_waits)", waited.as_secs());
            LANE_REFUSALS.of(&[self.dispatcher.lanes.render.name, "expired"]).inc();
            warn!("The master is too slow for the pillar of {id}: {}", master.pillar.turn_away(id, reason));
        }
    }
}
