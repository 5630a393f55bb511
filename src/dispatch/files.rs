//! A minion's questions to the file server. Hashing or copying a large file has a lane of its own. One request does
//! it, and the others that need the same file wait without a thread.

use std::net::SocketAddr;
use std::sync::Arc;

use super::{Dispatcher, Reply, text};
use crate::exec::Owner;
use crate::fileserver::{Asker, Brief, Query};
use crate::keys::{Verified, VerifiedMinion};
use crate::net::byte_pool::{BytePermit, STEP_BYTES};
use crate::wire::reply;

impl Dispatcher {
    /// Handing a request to a lane costs more than most questions about a file do.
    pub(super) fn serve_file_at_once(&self, query: Query, request: &Verified, peer: SocketAddr) -> Option<Vec<u8>> {
        if request.size() > STEP_BYTES || request.minion().is_some_and(|minion| !minion.is_on_record()) {
            return None;
        }
        let result = self.master().files.answer_at_once(query, &request.load(), asker(request, peer))?;
        self.note_reading(query, request);
        sealed(request, &result).ok()
    }

    pub(super) async fn serve_file(
        self: &Arc<Self>,
        query: Query,
        request: &Arc<Verified>,
        peer: SocketAddr,
        leaving: &mut BytePermit<'_>,
    ) -> Reply {
        self.master().files.ready().await;
        // Before that wait there may have been no commit to note.
        self.note_reading(query, request);
        let owner = request.minion().map_or(Owner::Address(peer.ip()), |minion| Owner::Minion(minion.id().clone()));
        let mut has_waited = false;
        let turn = loop {
            if query == Query::Serve {
                let chunk_bytes = self.master().config.file_buffer_size;
                leaving.grow(chunk_bytes).await;
            }
            let dispatcher = self.clone();
            let asked = request.clone();
            let work = move |_: &_| dispatcher.serve_file_briefly(query, &asked, peer);
            let turns = match self.lanes.request.run(owner.clone(), request.size(), work).await.map_err(text)?? {
                Brief::Reply(reply) => return Ok(reply),
                Brief::Long(turns) => turns,
            };
            // Other downloads need the room meanwhile.
            leaving.release();
            if let Ok(turn) = turns.clone().try_lock_owned() {
                break turn;
            }
            let turn = turns.lock_owned().await;
            // Whoever had the turn has usually done the work. If that failed, each tries in its own turn.
            if has_waited {
                break turn;
            }
            has_waited = true;
        };
        let dispatcher = self.clone();
        let asked = request.clone();
        let work = move |_: &_| {
            // The turn lasts until the work is done, even if this minion gives up.
            let _turn = turn;
            sealed(&asked, &dispatcher.master().files.answer(query, &asked.load(), asker(&asked, peer))?)
        };
        self.lanes.large_file.run(owner, request.size(), work).await.map_err(text)?
    }

    fn note_reading(&self, query: Query, request: &Verified) {
        if let (Query::Hash, Some(minion)) = (query, request.minion()) {
            self.master().jobs.note_file_request(minion.id(), &request.load());
        }
    }

    fn serve_file_briefly(&self, query: Query, request: &Verified, peer: SocketAddr) -> Result<Brief, String> {
        let master = self.master();
        if request.minion().is_some_and(|minion| !master.fleet.confirm(minion)) {
            return Ok(Brief::Reply(reply::sign_in_again()));
        }
        match master.files.answer_briefly(query, &request.load(), asker(request, peer))? {
            Brief::Reply(result) => sealed(request, &result).map(Brief::Reply),
            long => Ok(long),
        }
    }
}

fn sealed(request: &Verified, result: &[u8]) -> Reply {
    reply::sealed(&request.key, &request.nonce, result).map_err(text)
}

fn asker(request: &Verified, peer: SocketAddr) -> Asker<'_> {
    Asker { peer, minion: request.minion().map(VerifiedMinion::id) }
}
