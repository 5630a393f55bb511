//! From a frame to its reply: who sent it, which lane it takes, and which service answers.

mod backlog;
mod exchange;
mod files;
mod local_events;
mod logins;
mod long_replies;
mod mine;
mod operators;
mod pacing;
mod peers;
mod renders;
mod runners;
mod salt_command;

use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::Arc;

use tracing::{info, warn};

use self::backlog::Backlog;
pub use self::exchange::Requester;
use self::local_events::DeployQueue;
use self::long_replies::LongReply;
use crate::access;
use crate::access::{AccessError, Principal};
use crate::automation::runners::checks_rights_itself;
use crate::events::Sending;
use crate::exec::Lanes;
use crate::exec::{Owner, SENDER};
use crate::fileserver::Query;
use crate::jobs::{Pending, PublishError, PublishRequest, Receipt};
use crate::keys::{Sender, Verified, VerifiedMinion, VerifyError};
use crate::master::Master;
use crate::model::pack::{Map, Pack};
use crate::model::text::shorten;
use crate::model::{Fields, Jid, MinionId, Packed, msgpack};
use crate::net::byte_pool::{BytePermit, BytePool, STEP_BYTES};
use crate::net::drain::Drain;
use crate::util::live::Live;
use crate::util::metrics::{FAILED_REQUESTS, LIMIT_HITS};
use crate::wire::envelope::{self, ClearCommand, Content, Envelope, MinionCommand};
use crate::wire::reply;

/// The label of refused requests, unknown commands and pings.
const OTHER: &str = "other";

type Reply = Result<Vec<u8>, String>;
/// Takes the envelope's version and its load.
type ClearHandler = fn(&Dispatcher, i64, &Fields<'_>) -> Reply;

/// Answers requests, whichever transport or API they came by.
pub struct Dispatcher {
    pub live: Arc<Live<Master>>,
    pub lanes: Arc<Lanes>,
    pub drain: Drain,
    /// Each login that pauses holds a copy, since it holds its request too.
    pausing_logins: Arc<()>,
    deploys: [DeployQueue; 2],
    backlog: Backlog,
    /// Long answers of the mine have room of their own, so that downloads do not wait behind them.
    mine_replies: BytePool,
}

/// A request whose sender has been checked as far as its command needs.
enum Admitted {
    Answered(Vec<u8>),
    /// With its id, if it offers that minion's accepted key.
    SignIn(Vec<u8>, Option<MinionId>),
    Publish(Vec<u8>),
    /// The load alone.
    Runner(Vec<u8>),
    Wheel(Vec<u8>),
    PublishAs(Principal, Vec<u8>),
    /// A frame with a password or a token. It never leaves `check_sender`.
    Unproven(Vec<u8>),
    Sealed(Verified),
}

impl Admitted {
    /// For metrics: one of a closed set, whatever was sent.
    fn label(&self) -> &'static str {
        match self {
            Admitted::Answered(_) | Admitted::Unproven(_) => OTHER,
            Admitted::SignIn(..) => ClearCommand::SignIn.name(),
            Admitted::Publish(_) | Admitted::PublishAs(..) => ClearCommand::Publish.name(),
            Admitted::Wheel(_) => ClearCommand::Wheel.name(),
            Admitted::Runner(_) => ClearCommand::Runner.name(),
            Admitted::Sealed(request) => label_of(request),
        }
    }

    fn sender(&self, peer: SocketAddr) -> Owner {
        match self {
            Admitted::Sealed(Verified { sender: Sender::Minion(minion, _), .. }) => Owner::Minion(minion.id().clone()),
            _ => Owner::Address(peer.ip()),
        }
    }

    /// A minion waits only seconds for a return to be taken, and after a few tries the result is lost for good.
    fn outlives_its_sender(&self) -> bool {
        matches!(self, Admitted::Sealed(request) if is_return(request))
    }
}

/// Each user has an allowance in the log, since all commands come from one address.
fn log_refusal(what: &str, user: &str, refusal: &dyn std::fmt::Display) {
    let user = shorten(user);
    SENDER.sync_scope(Owner::Named(user.to_string()), || warn!("Refused {what} of {user}: {refusal}"));
}

impl Dispatcher {
    pub fn new(live: Arc<Live<Master>>) -> Self {
        let lanes = live.get().lanes.clone();
        let limits = live.get().config.limits.clone();
        let mine_replies = BytePool::new("mine_reply_bytes", limits.mine_reply_bytes, limits.frame_seconds);
        Dispatcher {
            live,
            lanes,
            mine_replies,
            drain: Drain::default(),
            pausing_logins: Arc::default(),
            deploys: Default::default(),
            backlog: Backlog::default(),
        }
    }

    /// That of the configuration in force. Whatever waits for long must not keep it.
    pub fn master(&self) -> Arc<Master> {
        self.live.get()
    }

    async fn check_sender(self: &Arc<Self>, frame: Vec<u8>, peer: SocketAddr) -> Admitted {
        let admitted = self.check_keys(frame, peer).await;
        if matches!(admitted, Admitted::SignIn(..) | Admitted::Unproven(_)) {
            // The key or the token may be one that another node has just accepted or issued.
            self.master().stores.replication.catch_up_briefly().await;
        }
        match admitted {
            // Boxed, or every connection's task would keep room for it.
            Admitted::Unproven(frame) => Box::pin(self.check_credentials(frame, peer)).await,
            admitted => admitted,
        }
    }

    async fn check_keys(self: &Arc<Self>, frame: Vec<u8>, peer: SocketAddr) -> Admitted {
        let dispatcher = self.clone();
        let bytes = self.weight_in_lane(frame.len());
        if frame.len() <= STEP_BYTES && self.master().fleet.is_current() {
            return self.admit(frame, peer);
        }
        // It may be a return.
        let is_sealed = matches!(Envelope::parse(&frame), Ok(Envelope { content: Content::Sealed(_), .. }));
        let admit =
            move |_: &_| dispatcher.master().fleet.refresh().map(|()| dispatcher.admit(frame, peer)).map_err(text);
        let admitted = self.lanes.request.run_or_expire(!is_sealed, Owner::Address(peer.ip()), bytes, admit);
        let admitted = admitted.await.map_err(text).flatten();
        admitted.unwrap_or_else(|problem| Admitted::Answered(failure(OTHER, "a request", peer, None, &problem)))
    }

    /// A syndic's request may be longer than a whole queue. There is only one such at a time: see `BytePool`.
    fn weight_in_lane(&self, bytes: usize) -> usize {
        bytes.min(self.master().config.limits.frame_bytes)
    }

    /// `leaving` pays for the reply, where its size is known beforehand.
    async fn answer<'p>(
        self: &'p Arc<Self>,
        admitted: Admitted,
        peer: SocketAddr,
        leaving: &mut BytePermit<'p>,
        long: &mut LongReply,
    ) -> Vec<u8> {
        let label = admitted.label();
        let stranger = Owner::Address(peer.ip());
        let (lane, owner, what, frame, handler): (_, _, _, _, ClearHandler) = match admitted {
            Admitted::Answered(reply) => return reply,
            Admitted::Sealed(request) => return self.answer_sealed(request, peer, leaving).await,
            Admitted::Runner(load) => return Box::pin(self.answer_runner(load, peer, long)).await,
            Admitted::Wheel(load) => return Box::pin(self.answer_wheel(load, peer)).await,
            Admitted::PublishAs(principal, load) => {
                return Box::pin(self.publish_as(principal, load, peer, long)).await;
            }
            Admitted::Unproven(_) => unreachable!("its credentials were checked"),
            Admitted::SignIn(frame, known) => {
                // A flood of new ids must not hold up the minions that share its address.
                let owner = known.map_or(stranger, |id| Owner::Claimant(id, peer.ip()));
                (&self.lanes.sign_in, owner, "a sign-in", frame, Dispatcher::sign_in)
            }
            Admitted::Publish(frame) => (self.lanes.publish(), stranger, "a job", frame, Dispatcher::publish),
        };
        let dispatcher = self.clone();
        let bytes = frame.len();
        let work = move |_: &_| match Envelope::parse(&frame).map_err(text)? {
            Envelope { version, content: Content::Clear(load) } => handler(&dispatcher, version, &load),
            _ => unreachable!("it was admitted as a clear request"),
        };
        let outcome = lane.run(owner, bytes, work).await.map_err(text).flatten();
        outcome.unwrap_or_else(|problem| failure(label, what, peer, None, &problem))
    }

    /// Does no I/O.
    fn admit(&self, frame: Vec<u8>, peer: SocketAddr) -> Admitted {
        let (version, load) = match Envelope::parse(&frame) {
            Ok(Envelope { version, content: Content::Clear(load) }) => (version, load),
            Ok(Envelope { version, content: Content::Sealed(sealed) }) => {
                let verified = self.master().fleet.verify(version, &sealed);
                return verified.map_or_else(|refusal| refuse(peer, &refusal), Admitted::Sealed);
            }
            Err(error) => return refuse(peer, &error.into()),
        };
        let is_short = frame.len() <= STEP_BYTES;
        let name = || shorten(load.str("cmd").unwrap_or_default());
        match (ClearCommand::of(&load), self.master().fleet.allow_version(version)) {
            (Some(ClearCommand::SignIn), _) if is_short => {
                let known = self.master().sign_ins.recognise(&load);
                Admitted::SignIn(frame, known)
            }
            (_, Err(refusal)) => refuse(peer, &refusal),
            (Some(ClearCommand::MakeToken | ClearCommand::GetToken), _) if is_short => Admitted::Unproven(frame),
            (Some(command @ (ClearCommand::Publish | ClearCommand::Runner | ClearCommand::Wheel)), _) => {
                if access::is_external(&load) {
                    return Admitted::Unproven(frame);
                }
                let master = self.master();
                let user = load.str("user").unwrap_or(&master.config.user);
                let needs_root = match command {
                    ClearCommand::Runner => !checks_rights_itself(load.str("fun").unwrap_or_default()),
                    command => !matches!(command, ClearCommand::Publish),
                };
                match master.access.authenticate(&load, needs_root) {
                    Ok(author) => match command {
                        ClearCommand::Runner => {
                            Admitted::Runner(operators::runner_load(&load, user, &author.unwrap_or_default()))
                        }
                        ClearCommand::Wheel => Admitted::Wheel(operators::wheel_load(&load, user)),
                        _ => Admitted::Publish(frame),
                    },
                    Err(refusal) => {
                        warn!("Refused a job from {peer}: {refusal}");
                        Admitted::Answered(reply::error("AuthenticationError", "Authentication error occurred."))
                    }
                }
            }
            (Some(ClearCommand::Ping), _) if is_short => Admitted::Answered(Map::copy_of(&load, &[]).finish()),
            (Some(_), _) => {
                LIMIT_HITS.count("sign_in_bytes");
                let problem = format!("it is longer than {STEP_BYTES} bytes");
                Admitted::Answered(failure(OTHER, &name(), peer, None, &problem))
            }
            (None, _) => {
                warn!("Refused '{}' from {peer}: there is no such command for those who have not signed in", name());
                Admitted::Answered(Map::new().finish())
            }
        }
    }

    fn sign_in(&self, version: i64, load: &Fields<'_>) -> Reply {
        let master = self.master();
        let answer = || master.sign_ins.answer(version, load).map_err(text);
        // Many minions may share an address, and a flood of new ids from it must not hide what a known one is refused.
        match load.str("id").filter(|id| master.sign_ins.is_accepted(id)) {
            Some(id) => SENDER.sync_scope(Owner::Named(id.to_owned()), answer),
            None => answer(),
        }
    }

    fn publish(&self, _version: i64, load: &Fields<'_>) -> Reply {
        let narrowed = match self.master().access.authorize(load) {
            Ok(narrowed) => narrowed,
            Err(refusal) => {
                log_refusal("a job", load.str("user").unwrap_or_default(), &refusal);
                self.tell_master_of_masters(load, &refusal);
                return Ok(reply::error("AuthorizationError", "Authorization error occurred."));
            }
        };
        let narrowed = narrowed.as_deref().map(Fields::parse).transpose().map_err(text)?;
        Ok(self.publish_checked(load, narrowed.as_ref().unwrap_or(load)))
    }

    /// A syndic drops our reply, but forwards events. A target that matches nobody here may be meant for another syndic.
    fn tell_master_of_masters(&self, load: &Fields<'_>, refusal: &AccessError) {
        let is_news = access::handed_down_rights(load).is_some() && !matches!(refusal, AccessError::NoMinions);
        let Some(jid) = load.str("jid").and_then(|jid| Jid::new(jid).ok()).filter(|_| is_news) else { return };
        let error = Map::new().with("name", "AuthorizationError").with("message", refusal.to_string());
        let data = Map::new().with("jid", &jid).with("error", error);
        self.master().events.fire(&format!("salt/job/{jid}/error"), || data);
    }

    /// `load` is what `access` has made of the `request`.
    fn publish_checked(&self, request: &Fields<'_>, load: &Fields<'_>) -> Vec<u8> {
        let master = self.master();
        let published = PublishRequest::read(load, &master.config).and_then(|order| master.jobs.publish(&order));
        if let Ok(Some(job)) = &published {
            self.master().access.show_job_to_sender(request, &job.jid);
        }
        match published {
            Ok(Some(job)) => reply::clear(
                Map::new()
                    .with("jid", job.jid)
                    .with("minions", &job.minions[..])
                    .with("missing", &job.missing[..])
                    .with_some("warning", job.warning),
            ),
            Ok(None) => reply::no_minions(&format!(
                "Master could not resolve minions for target {}",
                shorten(load.str("tgt").unwrap_or(""))
            )),
            Err(error) => {
                let user = shorten(load.str("user").unwrap_or_default());
                warn!("Did not publish a job of {user}: {error}");
                let is_of_target = matches!(error, PublishError::Target(_));
                reply::error(if is_of_target { "SaltInvocationError" } else { "PublishError" }, &error.to_string())
            }
        }
    }

    async fn answer_sealed<'p>(
        self: &'p Arc<Self>,
        request: Verified,
        peer: SocketAddr,
        leaving: &mut BytePermit<'p>,
    ) -> Vec<u8> {
        if let Some(query) = Query::named(&request.command) {
            if let Some(reply) = self.serve_file_at_once(query, &request, peer) {
                return reply;
            }
            let request = Arc::new(request);
            return or_failure(Box::pin(self.serve_file(query, &request, peer, leaving)).await, &request, peer);
        }
        if let Sender::Minion(minion, Some(command)) = &request.sender {
            let minion = minion.clone();
            match command {
                MinionCommand::Pillar => return Box::pin(self.answer_pillar(request, minion, peer, leaving)).await,
                MinionCommand::MasterTops if self.master().python.has_tops() => {
                    return Box::pin(self.answer_tops(request, minion, peer)).await;
                }
                _ => {}
            }
        }
        let request = Arc::new(request);
        let dispatcher = self.clone();
        let outcome = match &request.sender {
            Sender::Minion(minion, Some(MinionCommand::MineGet)) => {
                Box::pin(self.read_mine(&request, minion, leaving)).await
            }
            Sender::Minion(minion, Some(MinionCommand::PeerRunner)) => self.run_for_peer(&request, minion).await,
            _ => {
                let owner =
                    request.minion().map_or(Owner::Address(peer.ip()), |minion| Owner::Minion(minion.id().clone()));
                let lane = match request.sender {
                    Sender::Minion(_, Some(MinionCommand::PeerPublish | MinionCommand::RevokeAuth)) => {
                        self.lanes.publish()
                    }
                    _ => &self.lanes.request,
                };
                let may_expire = !is_return(&request);
                let request = request.clone();
                let bytes = self.weight_in_lane(request.size());
                let serve = move |_: &_| {
                    let mut pending = Vec::new();
                    dispatcher.serve(&request, peer, &mut pending).map(|reply| (reply, pending))
                };
                match lane.run_or_expire(may_expire, owner, bytes, serve).await.map_err(text).flatten() {
                    Ok((reply, pending)) => all_stored(pending).await.map(|()| reply),
                    Err(problem) => Err(problem),
                }
            }
        };
        or_failure(outcome, &request, peer)
    }

    fn serve(&self, request: &Verified, peer: SocketAddr, pending: &mut Vec<Pending>) -> Reply {
        if request.minion().is_some_and(|minion| !self.master().fleet.confirm(minion)) {
            return Ok(reply::sign_in_again());
        }
        let result = match &request.sender {
            Sender::Minion(minion, Some(command)) => self.serve_minion(minion, *command, request, peer, pending)?,
            _ => {
                let sender = request.minion().map_or("a minion", |minion| minion.id().as_str());
                warn!("Refused '{}' from {sender}: there is no such command", request.command);
                Map::new().finish()
            }
        };
        reply::sealed(&request.key, &request.nonce, &result).map_err(text)
    }

    fn serve_minion(
        &self,
        minion: &VerifiedMinion,
        command: MinionCommand,
        request: &Verified,
        peer: SocketAddr,
        pending: &mut Vec<Pending>,
    ) -> Reply {
        let unsupported = |result: Vec<u8>| {
            warn!("Refused '{}' from {}: it is not supported", request.command, minion.id());
            result
        };
        let refused = |reason: &String| {
            warn!("Refused '{}' from {}: {reason}", request.command, minion.id());
        };
        let done = |outcome: Result<(), String>| outcome.inspect_err(refused).is_ok().packed();
        let or_empty = |answer: Reply| answer.inspect_err(refused).unwrap_or_else(|_| Map::new().finish());
        let master = self.master();
        let Master { mine, peers, jobs, events, .. } = &*master;
        let is_sub_proxy = |other: &str| master.is_control_proxy_of(minion, other);
        if command.is_return()
            && let Err(refusal) = self.master().fleet.check_signature(minion, request)
        {
            warn!("Refused a return from {}: {refusal}", minion.id());
            return Ok(false.packed());
        }
        Ok(match command {
            MinionCommand::RevokeAuth => {
                self.master().fleet.revoke(minion, request.load().flag("preserve_minion_cache")).map_err(text)?;
                true.packed()
            }
            MinionCommand::Return => acknowledge(minion, jobs.take_return(minion, &request.load()).map(Some), pending),
            MinionCommand::SyndicReturn => {
                let receipts = jobs.syndic(minion.id()).map(|it| jobs.take_forwarded_returns(&it, &request.load()));
                acknowledge(minion, receipts, pending)
            }
            MinionCommand::Event => {
                let load = request.load();
                let sending = Sending::of(&load, peer);
                if load.str("tag").is_some_and(|tag| tag == format!("salt/minion/{}/start", minion.id())) {
                    master.pillar.note_start(minion.id());
                }
                let taken = match jobs.take_forwarded_events(minion.id(), sending, &load) {
                    Ok(false) => events.take_from(minion, sending, &load, &is_sub_proxy).map_err(text),
                    forwarded => forwarded.map(drop).map_err(text),
                };
                if taken.is_ok() { Packed::NIL.packed() } else { done(taken) }
            }
            // None is configured.
            MinionCommand::MasterTops => Map::new().finish(),
            MinionCommand::RegisterResources if !request.load().flag("resources") => true.packed(),
            MinionCommand::Mine => done(mine.update(minion.id(), &request.load())),
            MinionCommand::MineDelete => done(mine.delete(minion.id(), &request.load())),
            MinionCommand::MineFlush => done(mine.flush(minion.id())),
            MinionCommand::FileReceive => {
                let received = self.master().files.receive(minion, &request.load());
                received.inspect_err(|reason| warn!("Refused a file from {}: {reason}", minion.id())).is_ok().packed()
            }
            MinionCommand::PeerPublish => or_empty(peers.publish(jobs, minion.id(), &request.load())),
            MinionCommand::PeerReturns => match peers.own_job(minion.id(), &request.load()) {
                // After a fault, an empty answer would say that nobody has returned.
                Ok(jid) => jobs.returns_so_far(&jid).map_err(text)?,
                Err(refusal) => or_empty(Err(refusal)),
            },
            MinionCommand::RegisterResources => unsupported("".packed()),
            MinionCommand::Pillar | MinionCommand::PeerRunner | MinionCommand::MineGet => {
                unreachable!("it takes another lane")
            }
        })
    }
}

fn is_return(request: &Verified) -> bool {
    matches!(request.sender, Sender::Minion(_, Some(command)) if command.is_return())
}

/// The answer to a request with returns. It is sent once those that it adds to `pending` are in the store.
fn acknowledge(
    sender: &VerifiedMinion,
    taken: Result<impl IntoIterator<Item = Receipt>, impl Display>,
    pending: &mut Vec<Pending>,
) -> Vec<u8> {
    let taken = taken.inspect_err(|refusal| warn!("Refused a return from {}: {refusal}", sender.id()));
    let mut is_kept = taken.is_ok();
    for receipt in taken.into_iter().flatten() {
        match receipt {
            Receipt::Kept => {}
            Receipt::OnlyAnnounced => is_kept = false,
            Receipt::Pending(receipt) => pending.push(receipt),
        }
    }
    if is_kept { Packed::NIL.packed() } else { false.packed() }
}

async fn all_stored(returns: Vec<Pending>) -> Result<(), String> {
    for pending in returns {
        pending.await.map_err(text)?.map_err(text)?;
    }
    Ok(())
}

fn label_of(request: &Verified) -> &'static str {
    match &request.sender {
        Sender::Minion(_, Some(command)) => command.name(),
        _ => Query::named(&request.command).map_or(OTHER, Query::name),
    }
}

fn or_failure(outcome: Reply, request: &Verified, peer: SocketAddr) -> Vec<u8> {
    let minion = request.minion().map(VerifiedMinion::id);
    outcome.unwrap_or_else(|problem| failure(label_of(request), &request.command, peer, minion, &problem))
}

fn refuse(peer: SocketAddr, refusal: &VerifyError) -> Admitted {
    match refusal {
        VerifyError::Malformed(envelope::Error::Msgpack(msgpack::Error::TooDeep)) => LIMIT_HITS.count("msgpack_depth"),
        VerifyError::Malformed(envelope::Error::Msgpack(msgpack::Error::NotFields)) => {
            LIMIT_HITS.count("request_fields")
        }
        _ => {}
    }
    match refusal {
        // Every minion does this once after its key has changed.
        VerifyError::WrongKey => info!("Asked {peer} to sign in again: {refusal}"),
        _ => warn!("Refused a request from {peer}: {refusal}"),
    }
    Admitted::Answered(reply::sign_in_again())
}

/// The reason stays in the log: it may name the master's files.
fn failure(label: &'static str, what: &str, peer: SocketAddr, minion: Option<&MinionId>, problem: &str) -> Vec<u8> {
    FAILED_REQUESTS.count(label);
    let sender: &dyn Display = minion.map_or(&peer, |id| id);
    warn!("Could not serve {what} from {sender}: {problem}");
    reply::failure(&format!("{what} failed; see the master's log"))
}

fn text(error: impl Display) -> String {
    error.to_string()
}
