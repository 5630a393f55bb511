//! Operators' requests on the request port that are not a plain job: those with a password or a token, runners, and
//! the wheel. No credential gets past here.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tracing::warn;

use super::Admitted;
use super::Dispatcher;
use super::long_replies::LongReply;
use crate::access::{AccessError, Author, CREDENTIALS, Principal, Token};
use crate::automation::{runners, wheel};
use crate::document::{Builder, Document};
use crate::exec::Owner;
use crate::jobs::follow::{Gathered, Plan};
use crate::model::pack::{Map, Pack};
use crate::model::text::shorten;
use crate::model::{Arena, Fields, Packed, Secret};
use crate::wire::envelope::{ClearCommand, Content, Envelope};
use crate::wire::reply;

const NOT_AUTHORIZED: &str = "Authorization error occurred.";
/// A SHA-512 digest in hex.
const LONGEST_TOKEN_BYTES: usize = 128;

impl Dispatcher {
    /// `frame` is a clear request that offers a password or a token.
    pub(super) async fn check_credentials(self: &Arc<Self>, frame: Vec<u8>, peer: SocketAddr) -> Admitted {
        let Ok(Envelope { content: Content::Clear(load), .. }) = Envelope::parse(&frame) else {
            unreachable!("it was admitted as a clear request")
        };
        let options = load.get("kwargs").and_then(|options| Fields::parse(options.raw()).ok());
        let holder = options.as_ref().filter(|options| offers_credentials(options)).unwrap_or(&load);
        match ClearCommand::of(&load) {
            Some(ClearCommand::MakeToken) => Admitted::Answered(self.make_token(&load, peer).await),
            Some(ClearCommand::GetToken) => Admitted::Answered(self.describe_token(&load, peer).await),
            Some(ClearCommand::Publish) => match self.identify(holder, peer).await {
                Ok(principal) => Admitted::PublishAs(principal, Map::copy_of(&load, &[]).finish()),
                Err(_) => Admitted::Answered(reply::error("AuthenticationError", "Authentication error occurred.")),
            },
            command => {
                let is_for_wheel = matches!(command, Some(ClearCommand::Wheel));
                match self.identify(holder, peer).await {
                    Ok(principal) => self.admit_call(&load, is_for_wheel, &principal),
                    Err(_) => Admitted::Answered(denial(&load, holder.str("username").filter(|_| !has_token(&load)))),
                }
            }
        }
    }

    async fn describe_token(&self, load: &Fields<'_>, peer: SocketAddr) -> Vec<u8> {
        self.redeem(load, peer).await.map_or_else(|_| Map::new(), |token| token.record()).finish()
    }

    async fn redeem(&self, holder: &Fields<'_>, peer: SocketAddr) -> Result<Token, AccessError> {
        let master = self.master();
        let token = holder.str("token").unwrap_or_default();
        match master.access.redeem(token) {
            Err(AccessError::BadToken) if token.len() <= LONGEST_TOKEN_BYTES => {
                let token = token.to_owned();
                let work = move |_: &Arena| master.access.redeem_from_salt(&token);
                let outcome = self.lanes.login.run(Owner::Address(peer.ip()), 0, work).await;
                outcome.map_err(|refusal| AccessError::Unavailable(refusal.to_string()))?
            }
            outcome => outcome,
        }
    }

    pub(super) async fn publish_as(
        self: &Arc<Self>,
        principal: Principal,
        load: Vec<u8>,
        peer: SocketAddr,
        long: &mut LongReply,
    ) -> Vec<u8> {
        if let Some(seconds) = Fields::parse(&load).ok().and_then(|load| u32::try_from(load.int("wait")?).ok()) {
            return match self.gather_as(principal, &load, Duration::from_secs(seconds.into()), peer).await {
                Ok(reply) => long.begin(reply).await,
                Err(problem) => reply::error("PublishError", &problem),
            };
        }
        let dispatcher = self.clone();
        let bytes = load.len();
        let work = move |_: &Arena| {
            let load = Fields::parse(&load).ok()?;
            Some(match dispatcher.master().access.authorize_job(&principal, &load) {
                Ok(job) => dispatcher.publish_checked(&load, &Fields::parse(&job).ok()?),
                Err(refusal) => {
                    super::log_refusal("a job", &principal.name, &refusal);
                    reply::error("AuthorizationError", NOT_AUTHORIZED)
                }
            })
        };
        match self.lanes.publish().run(Owner::Address(peer.ip()), bytes, work).await {
            Ok(reply) => reply.unwrap_or_else(|| reply::error("PublishError", "the job has too many fields")),
            Err(refusal) => reply::error("PublishError", &refusal.to_string()),
        }
    }

    /// For `master cmd` run by a user who may not listen to events: the reply holds the `returns` too.
    async fn gather_as(
        self: &Arc<Self>,
        principal: Principal,
        load: &[u8],
        timeout: Duration,
        peer: SocketAddr,
    ) -> Result<Document, String> {
        let publish = |load: Vec<u8>| {
            let dispatcher = self.clone();
            let principal = principal.clone();
            let bytes = load.len();
            let work = move |_: &Arena| {
                let master = dispatcher.master();
                let load = Fields::parse(&load).map_err(|error| error.to_string())?;
                let job = master.access.authorize_job(&principal, &load).map_err(|refusal| {
                    super::log_refusal("a job", &principal.name, &refusal);
                    NOT_AUTHORIZED
                });
                master.jobs.publish_packed(&job?)
            };
            let queued = self.lanes.publish().run(Owner::Address(peer.ip()), bytes, work);
            async { queued.await.map_err(|refusal| refusal.to_string())? }
        };
        let plan = Plan { timeout, ..Plan::new(&self.master().config) };
        let following = self.master().jobs.follow(load, &plan, publish);
        let Gathered { jid, answers, missing, .. } = following.await?.unwrap_or_default();
        let job = Map::new().with("jid", jid).with("minions", &Vec::from_iter(answers.keys())[..]);
        let returns = answers.into_iter().chain(missing.into_iter().map(|id| (id, None)));
        let returns = Document::map(returns.map(|(id, event)| (id, event.unwrap_or_else(Document::nil))));
        let load = Builder::from(job).with("returns", returns).finish();
        Ok(Document::map([("enc", Document::of("clear")), ("load", load)]))
    }

    /// `load` is a packed map whose sender has passed `access`. The reply is Salt's: `tag` and `data`, or `error`.
    pub(super) async fn answer_wheel(self: &Arc<Self>, load: Vec<u8>, peer: SocketAddr) -> Vec<u8> {
        let dispatcher = self.clone();
        let bytes = load.len();
        let work = move |arena: &Arena| {
            let master = dispatcher.master();
            let load = Fields::parse(&load).map_err(|error| error.to_string())?;
            let call = wheel::Call::read(&load)?;
            let jid = master.jobs.new_jid();
            Ok(Map::new().with("tag", wheel::tag(&jid)).with("data", call.run(&master, arena, &jid).reply()).finish())
        };
        match self.lanes.runner.run(Owner::Address(peer.ip()), bytes, work).await {
            Ok(outcome) => outcome.unwrap_or_else(|problem: String| reply::error("SaltInvocationError", &problem)),
            Err(refusal) => reply::error("SaltWheelError", &refusal.to_string()),
        }
    }

    /// A token counts before a password, as in Salt.
    async fn identify(self: &Arc<Self>, holder: &Fields<'_>, peer: SocketAddr) -> Result<Principal, AccessError> {
        if !has_token(holder) {
            return self.log_in_with(holder, peer).await;
        }
        let token =
            self.redeem(holder, peer).await.inspect_err(|refusal| warn!("Refused a request from {peer}: {refusal}"))?;
        Ok(Principal::clone(&token.principal))
    }

    async fn log_in_with(self: &Arc<Self>, holder: &Fields<'_>, peer: SocketAddr) -> Result<Principal, AccessError> {
        let [eauth, username] = ["eauth", "username"].map(|name| holder.str(name).unwrap_or_default());
        self.log_in(eauth, username, &Secret::new(holder.bytes("password").unwrap_or_default()), peer.ip()).await
    }

    async fn make_token(self: &Arc<Self>, load: &Fields<'_>, peer: SocketAddr) -> Vec<u8> {
        let token_expire = load.get("token_expire").map(seconds);
        let token = async { self.issue_token(self.log_in_with(load, peer).await?, token_expire, peer.ip()).await };
        token.await.map_or_else(|_| "".packed(), |token| token.record().finish())
    }

    /// Checks the very arguments that will run.
    fn admit_call(&self, load: &Fields<'_>, is_for_wheel: bool, principal: &Principal) -> Admitted {
        let master = self.master();
        let fun = load.str("fun").unwrap_or_default();
        let packed = if is_for_wheel {
            wheel_load(load, &principal.name)
        } else {
            runner_load(load, &principal.name, &Author::of_login(principal))
        };
        let verdict = Fields::parse(&packed).map_err(|_| AccessError::Field("kwarg")).and_then(|call| {
            let arg = call.get("arg");
            let kwarg = call.get("kwarg");
            let given = (arg.unwrap_or(Packed::EMPTY_ARRAY), kwarg.unwrap_or(Packed::EMPTY_MAP));
            if !is_for_wheel {
                return runners::authorize(&master, principal, fun, given.0, given.1);
            }
            // A call that cannot be read will be refused by name, to those who would have had the right.
            let call = wheel::Call::read(&call).ok();
            let (arg, kwarg) = call.as_ref().map_or(given, wheel::Call::arguments);
            master.access.authorize_wheel(principal, fun, arg, kwarg)
        });
        match verdict {
            Ok(()) if is_for_wheel => Admitted::Wheel(packed),
            Ok(()) => Admitted::Runner(packed),
            Err(refusal) => {
                super::log_refusal("a call", &principal.name, &refusal);
                Admitted::Answered(denial(load, Some(&principal.name)))
            }
        }
    }
}

pub(super) fn wheel_load(load: &Fields<'_>, user: &str) -> Vec<u8> {
    Map::copy_of(load, &[&CREDENTIALS[..], &["user"]].concat()).with("user", user).finish()
}

/// `master run` sends `arg` and `kwarg`. Salt's clients put both inside `kwarg`, or the whole low chunk.
pub(super) fn runner_load(load: &Fields<'_>, user: &str, author: &[u8]) -> Vec<u8> {
    let outline = runners::in_name_of(load, &[&CREDENTIALS[..], &["arg", "kwarg"]].concat(), user, author);
    let chunk =
        load.get("kwarg").filter(|_| load.get("arg").is_none()).and_then(|chunk| Fields::parse(chunk.raw()).ok());
    match chunk {
        None => outline.with_some("arg", load.get("arg")).with_some("kwarg", load.get("kwarg")),
        Some(chunk) if chunk.raw("arg").is_some() && chunk.raw("kwarg").is_some() => {
            outline.with_some("arg", chunk.get("arg")).with_some("kwarg", chunk.get("kwarg"))
        }
        // `key` may be a parameter.
        Some(chunk) => {
            outline.with("kwarg", Map::copy_of(&chunk, &["eauth", "username", "password", "token", "client"]))
        }
    }
    .finish()
}

/// What is not a number is refused when the token is issued.
fn seconds(value: Packed<'_>) -> f64 {
    let is_scalar = !value.is_map() && !value.is_array();
    is_scalar.then(|| value.to_value(&Arena::default()).to_string().parse().ok()).flatten().unwrap_or(f64::NAN)
}

fn offers_credentials(holder: &Fields<'_>) -> bool {
    has_token(holder) || holder.flag("eauth")
}

fn has_token(holder: &Fields<'_>) -> bool {
    holder.flag("token")
}

/// Salt's words, whether the user is unknown or lacks the right.
fn denial(load: &Fields<'_>, user: Option<&str>) -> Vec<u8> {
    let (name, kind) =
        if has_token(load) { ("TokenAuthenticationError", "token") } else { ("EauthAuthenticationError", "eauth") };
    let whom = user.map(|user| format!(" for user {}", shorten(user))).unwrap_or_default();
    reply::error(name, &format!("Authentication failure of type \"{kind}\" occurred{whom}."))
}
