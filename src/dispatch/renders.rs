//! A minion's `_pillar` and `_master_tops`. What needs Python waits in a lane of its own, so that nothing else does.

use std::sync::Arc;

use super::Dispatcher;
use crate::exec::Owner;
use crate::keys::{Verified, VerifiedMinion};
use crate::model::Arena;
use crate::sls::Compiled;
use crate::wire::reply;

type Reply = Result<Vec<u8>, String>;

impl Dispatcher {
    /// If the render does not get to run, the request fails. The minion then keeps the pillar that it has.
    pub(super) async fn render(self: &Arc<Self>, request: &Arc<Verified>, minion: &VerifiedMinion) -> Reply {
        self.master().pillar.evaluator.ready().await;
        let owner = Owner::Minion(minion.id().clone());
        let work = |defers_python| {
            let dispatcher = self.clone();
            let asked = request.clone();
            let asker = minion.clone();
            move |arena: &Arena| {
                dispatcher.seal_pillar(&asked, &asker, || {
                    dispatcher.master().pillar.answer(arena, &asker, &asked.load(), defers_python)
                })
            }
        };
        let mut rendered = match self.master().python.is_likely_needed_by(minion.id()) {
            true => Ok(None),
            false => self
                .lanes
                .render
                .run(owner.clone(), request.size(), work(true))
                .await
                .map_err(|refusal| refusal.to_string()),
        };
        if let Ok(None) = rendered {
            rendered = Box::pin(self.on_python_lane(owner.clone(), request.size(), work(false))).await;
        }
        let rendered = rendered.map_err(|refusal| self.master().pillar.turn_away(minion.id(), refusal))?;
        rendered.ok_or("the render gave nothing")?
    }

    pub(super) async fn find_tops(self: &Arc<Self>, request: &Arc<Verified>, minion: &VerifiedMinion) -> Reply {
        let master = self.master();
        let asked = request.clone();
        let asker = minion.clone();
        let work = move |arena: &Arena| {
            if !master.fleet.confirm(&asker) {
                return Ok(reply::sign_in_again());
            }
            let tops = master.python.tops(arena, asker.id(), &asked.load())?;
            reply::sealed(&asked.key, &asked.nonce, &tops).map_err(|error| error.to_string())
        };
        Box::pin(self.on_python_lane(Owner::Minion(minion.id().clone()), request.size(), work)).await?
    }

    fn seal_pillar(
        &self,
        request: &Verified,
        minion: &VerifiedMinion,
        pillar: impl FnOnce() -> Result<Option<Compiled>, String>,
    ) -> Option<Reply> {
        let fleet = &self.master().fleet;
        if !fleet.confirm(minion) {
            return Some(Ok(reply::sign_in_again()));
        }
        Some(pillar().transpose()?.and_then(|pillar| {
            let sealed =
                reply::pillar(fleet.master(), minion.key(), request.algorithms, &request.nonce, &pillar.packed);
            sealed.map_err(|error| error.to_string())
        }))
    }

    async fn on_python_lane<T: Send + 'static>(
        &self,
        owner: Owner,
        bytes: usize,
        work: impl FnOnce(&Arena) -> T + Send + 'static,
    ) -> Result<T, String> {
        self.lanes.python.run(owner, bytes, work).await.map_err(|refusal| refusal.to_string())
    }
}
