//! `master_tops`.

use super::{Purpose, Python, call};
use crate::model::pack::{Bin, Map, Pack};
use crate::model::{Arena, Fields, MinionId, Packed, exact};

impl Python {
    pub fn has_tops(&self) -> bool {
        self.config.python.as_ref().is_some_and(|python| !python.tops.is_empty())
    }

    /// Salt leaves out a top that fails, and the minion would then apply only a part of its states.
    pub fn tops(&self, arena: &Arena, id: &MinionId, load: &Fields<'_>) -> Result<Vec<u8>, String> {
        let mut session = self.session(Purpose::Minion);
        let data = ["grains", "template_grains", "pillar"]
            .iter()
            .fold(Map::new(), |map, name| map.with(name, Packed::EMPTY_MAP));
        let none = Map::new().with("data", Bin(&data.finish())).with("extra", Packed::EMPTY_MAP);
        session.serve(none.with("opts", Map::new().with("id", id)).finish());
        let opts = load.get("opts").filter(|opts| opts.is_map()).unwrap_or(Packed::EMPTY_MAP).packed();
        let reply = session.call(call("tops").with("minion_id", id).with("packed", Bin(&opts)));
        let reply = arena.slice(&reply.map_err(|fault| format!("master_tops: {fault}"))?);
        let result =
            Packed::parse(reply).ok().and_then(|reply| reply.get("result")).ok_or("master_tops gave nothing")?;
        Ok(exact::unpack(arena, result).packed())
    }
}
