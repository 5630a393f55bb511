//! Logins, which have a lane of their own: a back end may take seconds, and anyone may ask.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};
use tracing::warn;

use super::Dispatcher;
use crate::access::{Access, AccessError, Principal, Token};
use crate::exec::Owner;
use crate::model::Secret;
use crate::model::text::shorten;
use crate::util::metrics::{LIMIT_HITS, LOGINS};

/// A refusal takes at least this long, as in Salt, so that its speed does not tell which users exist.
const REFUSAL_TIME: Duration = Duration::from_secs(1);
/// How long a login waits for its turn after failures.
const TURN_TIMEOUT: Duration = Duration::from_secs(10);

impl Dispatcher {
    /// Waits, without a thread, as long as earlier failures call for. Logs why it refuses.
    pub async fn log_in(
        self: &Arc<Self>,
        eauth: &str,
        username: &str,
        password: &Secret,
        from: IpAddr,
    ) -> Result<Principal, AccessError> {
        let started = Instant::now();
        let refusal = loop {
            let bytes = eauth.len() + username.len() + password.expose().len();
            let eauth = eauth.to_owned();
            let username = username.to_owned();
            let password = password.clone();
            match self.on_login_lane(from, bytes, move |access| access.log_in(&eauth, &username, &password, from)).await
            {
                Ok(principal) => return Ok(principal),
                Err(AccessError::TooSoon(wait)) if started.elapsed() + wait < TURN_TIMEOUT => {
                    if !self.pause_login(Instant::now() + wait).await {
                        break AccessError::TooSoon(wait);
                    }
                }
                Err(refusal) => break refusal,
            }
        };
        if !matches!(refusal, AccessError::BadLogin) {
            LOGINS.count(if matches!(refusal, AccessError::TooSoon(_)) { "slowed" } else { "error" });
            warn!("Did not check the login of '{}' from {from}: {refusal}", shorten(username));
        }
        self.pause_login(started + REFUSAL_TIME).await;
        Err(refusal)
    }

    /// `Access::issue_token`, off the runtime.
    pub async fn issue_token(
        self: &Arc<Self>,
        principal: Principal,
        token_expire: Option<f64>,
        from: IpAddr,
    ) -> Result<Token, AccessError> {
        let token = self.on_login_lane(from, 0, move |access| access.issue_token(&principal, token_expire)).await;
        token.inspect_err(|refusal| warn!("Did not issue a token to {from}: {refusal}"))
    }

    /// For whatever else of `Access` blocks, such as `revoke`.
    pub async fn on_login_lane<T: Send + 'static>(
        self: &Arc<Self>,
        from: IpAddr,
        bytes: usize,
        work: impl FnOnce(&Access) -> Result<T, AccessError> + Send + 'static,
    ) -> Result<T, AccessError> {
        let dispatcher = self.clone();
        let outcome =
            self.lanes.login.run(Owner::Address(from), bytes, move |_| work(&dispatcher.master().access)).await;
        outcome.map_err(|refusal| AccessError::Unavailable(refusal.to_string()))?
    }

    /// False if too many pause already.
    async fn pause_login(&self, end: Instant) -> bool {
        let place = self.pausing_logins.clone();
        if Arc::strong_count(&place) - 1 > self.master().config.limits.login_waits {
            LIMIT_HITS.count("login_waits");
            warn!("Answered a login without its pause: too many are waiting (saltern: login_waits)");
            return false;
        }
        sleep_until(end).await;
        true
    }
}
