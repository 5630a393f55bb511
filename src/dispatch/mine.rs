//! A minion's `_mine_get`. It may go through the whole fleet, so it has a lane of its own. A long answer is made only
//! once there is room for it, and until then its request holds no thread.

use std::sync::Arc;

use super::{Dispatcher, Reply, text};
use crate::exec::Owner;
use crate::keys::{Verified, VerifiedMinion};
use crate::mine::Packing;
use crate::net::byte_pool::{BytePermit, STEP_BYTES};
use crate::wire::reply;

impl Dispatcher {
    /// After a fault, any sealed answer would pass for an empty mine, and end up in the minion's files.
    pub(super) async fn read_mine<'p>(
        self: &'p Arc<Self>,
        request: &Arc<Verified>,
        minion: &VerifiedMinion,
        leaving: &mut BytePermit<'p>,
    ) -> Reply {
        let mut room = STEP_BYTES;
        loop {
            let dispatcher = self.clone();
            let asked = request.clone();
            let asker = minion.clone();
            let work = move |_: &_| dispatcher.seal_mine(&asked, &asker, room);
            match self
                .lanes
                .mine
                .run(Owner::Minion(minion.id().clone()), request.size(), work)
                .await
                .map_err(text)??
            {
                Packing::Done(reply) => return Ok(reply),
                Packing::Needs(bytes) => {
                    room = bytes;
                    *leaving = self.mine_replies.charge();
                    leaving.grow(room).await;
                }
            }
        }
    }

    fn seal_mine(&self, request: &Verified, minion: &VerifiedMinion, room: usize) -> Result<Packing, String> {
        let master = self.master();
        if !master.fleet.confirm(minion) {
            return Ok(Packing::Done(reply::sign_in_again()));
        }
        Ok(match master.mine.get(minion.id(), &request.load(), room)? {
            Packing::Done(answer) => {
                Packing::Done(reply::sealed_in_place(&request.key, &request.nonce, answer).map_err(text)?)
            }
            needs => needs,
        })
    }
}
