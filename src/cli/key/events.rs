//! Makes a change of keys known: on the event bus, and in the audit log.

use super::super::inspecting::warn;
use crate::client::events::Sender;
use crate::config::Config;
use crate::daemon::logging;
use crate::events::audit;
use crate::keys::admin::Action;
use crate::model::MinionId;
use crate::model::pack::Map;
use crate::store::lock;

/// Announces the changes of one `master key` command.
pub struct KeyEventPublisher<'h> {
    config: &'h Config,
    operator: &'h str,
    bus: Option<Sender>,
    /// Then it writes the audit line for each event. Salt's master would not.
    daemon_listens: bool,
}

impl<'h> KeyEventPublisher<'h> {
    pub fn new(config: &'h Config, operator: &'h str) -> Self {
        let mut bus = Sender::connect(config);
        let introduce = |bus: &mut Sender| bus.fire(audit::INTRODUCTION, Map::new().with("user", operator)).is_ok();
        let daemon_listens = lock::is_held(&config.cachedir) && bus.as_mut().is_some_and(introduce);
        KeyEventPublisher { config, operator, bus, daemon_listens }
    }

    pub fn announce(&mut self, action: Action, id: &MinionId) {
        let (tag, data) = action.event(id);
        if let Some(Err(error)) = self.bus.as_mut().map(|bus| bus.fire(tag, data)) {
            warn(&format!("could not announce the change on the event bus: {error}"));
            (self.bus, self.daemon_listens) = (None, false);
        }
        if !self.daemon_listens {
            logging::audit_to_file(self.config);
            audit::changed_key(self.operator, action.name(), id);
        }
    }
}
