//! One simulated minion's requests, with a real one's patience. Every signature, seal and nonce is checked.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::key::Key;
use super::line::Line;
use super::tally::{Fault, Tally};
use crate::model::pack::{Bin, Map, Pack, Verbatim};
use crate::model::text::{hex, shorten};
use crate::model::{Fields, Packed, Secret};
use crate::wire::crypto::{Hash, MinionKey, SharedKey};
use crate::wire::envelope::{Envelope, VERSION};
use crate::wire::reply;

/// Salt's defaults: how long a minion waits for each try, and how many it makes.
const SIGN_IN: Patience = Patience(Duration::from_secs(5), 7);
const RETURN: Patience = Patience(Duration::from_secs(5), 3);
const OTHER: Patience = Patience(Duration::from_secs(60), 3);
const ACCEPTANCE_WAIT: Duration = Duration::from_secs(10);
const RECONNECT_WAIT: Duration = Duration::from_millis(100);

/// Real highstates do not all end in the same second, and this process could not hold all their returns.
static HIGHSTATES: Semaphore = Semaphore::const_new(128);

#[derive(Clone, Copy)]
struct Patience(Duration, usize);

/// One simulated minion's identity, connection and keys.
pub struct Minion {
    pub id: String,
    key: Arc<Key>,
    master: SocketAddr,
    tally: Arc<Tally>,
    line: Option<Line>,
    grant: Option<Grant>,
    serial: i64,
}

struct Grant {
    master_key: MinionKey,
    publish_key: SharedKey,
    session_key: SharedKey,
    publish_port: u16,
}

impl Minion {
    pub fn new(id: String, key: Arc<Key>, master: SocketAddr, tally: Arc<Tally>) -> Self {
        Minion { id, key, master, tally, line: None, grant: None, serial: 0 }
    }

    /// Waits for as long as its key is pending.
    pub async fn sign_in(&mut self) -> Result<(), Fault> {
        loop {
            let (nonce, challenge) = (nonce(), Secret::new(nonce()));
            let token =
                self.grant.as_ref().map(|grant| grant.master_key.encrypt(Hash::Sha1, &challenge)).transpose()?;
            let load = Map::new().with("cmd", "_auth").with("id", &self.id).with("pub", &self.key.public_pem);
            let load = load.with("nonce", &nonce).with_some("token", token.as_deref().map(Bin));
            let request = Envelope::clear(load);
            let reply = self.exchange(|_| Ok(request.clone()), SIGN_IN).await?;
            let reply = Fields::parse(&reply).map_err(|_| unsealed(&reply))?;
            let signed = reply.bytes("load").ok_or("a sign-in's reply has no load")?;
            let verdict = Fields::parse(signed).map_err(|_| "a sign-in's reply is malformed")?;
            match verdict.get("ret") {
                Some(waiting) if waiting.is_truthy() => {
                    self.tally.note(|counts| counts.kept_waiting += 1);
                    sleep(ACCEPTANCE_WAIT).await;
                    continue;
                }
                Some(_) => return Err("the master rejected the key".into()),
                None => {}
            }
            let grant = self.read_grant(&verdict).ok_or("a sign-in's keys do not open")?;
            check(grant.master_key.signed(Hash::Sha1, signed, reply.bytes("sig").unwrap_or_default()), "signature")?;
            check(verdict.str("nonce") == Some(&nonce), "nonce")?;
            let answer = verdict.bytes("token").and_then(|answer| self.key.decrypt(answer));
            check(token.is_none() || answer.as_deref() == Some(challenge.expose()), "answer to the challenge")?;
            if self.grant.as_ref().is_none_or(|old| old.publish_key.text() != grant.publish_key.text()) {
                self.serial = 0;
            }
            self.grant = Some(grant);
            self.tally.note(|counts| counts.sign_ins += 1);
            return Ok(());
        }
    }

    /// Tries until the master is there.
    pub async fn subscribe(&self) -> Result<Line, Fault> {
        let address = SocketAddr::new(self.master.ip(), self.grant()?.publish_port);
        let persist = async {
            loop {
                match Line::for_publications(address).await {
                    Ok(line) => return line,
                    Err(_) => sleep(RECONNECT_WAIT).await,
                }
            }
        };
        timeout(OTHER.0, persist).await.map_err(|_| format!("the publish port {address} does not answer").into())
    }

    /// ZeroMQ does this beneath a real minion, whether or not it has anything to send.
    pub async fn reconnect(&mut self) {
        self.line = None;
        self.line = timeout(OTHER.0, Line::for_requests(self.master)).await.ok().and_then(Result::ok);
    }

    /// Both the grains and the pillar are packed.
    pub async fn pillar(&mut self, grains: impl Fn() -> Vec<u8>) -> Result<Vec<u8>, Fault> {
        let load =
            || Map::new().with("grains", Verbatim(&grains())).with("pillar_override", Map::new()).with("ver", "2");
        let (reply, nonce) = self.send("_pillar", load, OTHER).await?;
        let reply = Fields::parse(&reply).map_err(|_| unsealed(&reply))?;
        let opened = || self.shared_key(reply.bytes("key")?)?.open(reply.bytes("pillar")?);
        let opened = opened().ok_or("a pillar does not open")?;
        let signed = Fields::parse(&opened).ok().and_then(|parts| Some((parts.bytes("data")?, parts.bytes("sig")?)));
        let (data, signature) = signed.ok_or("a pillar is not signed")?;
        check(self.grant()?.master_key.signed(Hash::Sha1, data, signature), "signature")?;
        let data = Fields::parse(data).map_err(|_| "a pillar is malformed")?;
        check(data.str("nonce") == Some(&nonce), "nonce")?;
        Ok(data.get("pillar").filter(|pillar| pillar.is_map()).ok_or("a pillar is not a map")?.packed())
    }

    pub async fn fire(&mut self, tag: &str) -> Result<(), Fault> {
        self.tell("_minion_event", || Map::new().with("tag", tag).with("data", Map::new()), OTHER).await
    }

    pub async fn return_ping(&mut self, jid: &str) -> Result<(), Fault> {
        self.tell("_return", || success(jid, "test.ping").with("return", true), RETURN).await
    }

    /// `states` are packed.
    pub async fn return_highstate(&mut self, jid: &str, function: &str, states: &[u8]) -> Result<(), Fault> {
        let _turn = HIGHSTATES.acquire().await?;
        let load = || success(jid, function).with("out", "highstate").with("return", Verbatim(states));
        self.tell("_return", load, RETURN).await
    }

    /// The packed job. If it does not open, the minion signs in and tries once more.
    pub async fn open_publication(&mut self, message: &[u8]) -> Result<Vec<u8>, Fault> {
        let sealed = Fields::parse(message).ok().and_then(|message| message.bytes("load"));
        let sealed = sealed.ok_or("a publication is malformed")?;
        let mut job = self.grant()?.publish_key.open(sealed);
        if job.is_none() {
            self.sign_in().await?;
            job = self.grant()?.publish_key.open(sealed);
        }
        let job = job.ok_or("a publication does not open")?;
        let serial = Fields::parse(&job).ok().and_then(|job| job.int("serial")).unwrap_or(self.serial + 1);
        check(serial > std::mem::replace(&mut self.serial, serial), "serial")?;
        Ok(job)
    }

    async fn tell(&mut self, command: &str, load: impl Fn() -> Map, time_limit: Patience) -> Result<(), Fault> {
        let (reply, nonce) = self.send(command, load, time_limit).await?;
        let session_key = &self.grant()?.session_key;
        let opened = Packed::parse(&reply).ok().and_then(|sealed| session_key.open(sealed.bytes()?));
        let opened = opened.ok_or_else(|| unsealed(&reply))?;
        let result = opened.strip_prefix(nonce.as_bytes());
        check(result.is_some(), "nonce")?;
        if result == Some(&false.packed()) { Err(format!("the master refused {command}").into()) } else { Ok(()) }
    }

    /// Gives the reply and the nonce that it must hold.
    async fn send(
        &mut self,
        command: &str,
        load: impl Fn() -> Map,
        time_limit: Patience,
    ) -> Result<(Vec<u8>, String), Fault> {
        for _ in 0..2 {
            let nonce = nonce();
            let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
            let request = |minion: &Minion| {
                let load = load().with("cmd", command).with("id", &minion.id).with("tok", Bin(&minion.key.token));
                let load = load.with("ts", now).with("nonce", &nonce).finish();
                let sealed = minion.grant()?.session_key.seal(b"", &load)?;
                let envelope = Map::new().with("enc", "aes").with("load", Bin(&sealed)).with("version", VERSION);
                Ok(envelope.with("id", &minion.id).finish())
            };
            let reply = self.exchange(request, time_limit).await?;
            if reply != reply::sign_in_again() {
                return Ok((reply, nonce));
            }
            self.sign_in().await?;
        }
        Err(format!("the master refused {command} even after a sign-in").into())
    }

    /// `request` is called for each sending, so that thousands of waiting minions hold no copy of theirs.
    async fn exchange(
        &mut self,
        request: impl Fn(&Minion) -> Result<Vec<u8>, Fault>,
        Patience(wait, tries): Patience,
    ) -> Result<Vec<u8>, Fault> {
        let mut trouble = String::from("no answer");
        for _ in 0..tries {
            let persist = async {
                loop {
                    let attempt = async {
                        let mut line = match self.line.take() {
                            Some(line) => line,
                            None => Line::for_requests(self.master).await?,
                        };
                        let request = request(self).map_err(|Fault(cause)| std::io::Error::other(cause))?;
                        line.exchange(request).await.map(|reply| (line, reply))
                    };
                    match attempt.await {
                        Ok(answered) => return answered,
                        Err(error) => trouble = error.to_string(),
                    }
                    sleep(RECONNECT_WAIT).await;
                }
            };
            if let Ok((line, reply)) = timeout(wait, persist).await {
                self.line = Some(line);
                return Ok(reply);
            }
            self.tally.note(|counts| counts.timeouts += 1);
        }
        Err(format!("gave up on {} after {tries} tries of {} s: {trouble}", self.master, wait.as_secs()).into())
    }

    fn read_grant(&self, verdict: &Fields<'_>) -> Option<Grant> {
        let known = self.grant.as_ref().map(|grant| grant.master_key.clone());
        Some(Grant {
            master_key: known.or_else(|| MinionKey::from_pem(verdict.str("pub_key")?.trim()).ok())?,
            publish_key: self.shared_key(verdict.bytes("aes")?)?,
            session_key: self.shared_key(verdict.bytes("session")?)?,
            publish_port: verdict.int("publish_port")?.try_into().ok()?,
        })
    }

    fn shared_key(&self, wrapped: &[u8]) -> Option<SharedKey> {
        SharedKey::from_text(&self.key.decrypt(wrapped)?)
    }

    fn grant(&self) -> Result<&Grant, Fault> {
        Ok(self.grant.as_ref().ok_or("it has not signed in")?)
    }
}

pub fn random_bytes<const COUNT: usize>() -> [u8; COUNT] {
    let mut bytes = [0; COUNT];
    // Zeros would only make the simulation tamer.
    _ = openssl::rand::rand_bytes(&mut bytes);
    bytes
}

/// A return, but for its result.
fn success(jid: &str, function: &str) -> Map {
    let about = Map::new().with("jid", jid).with("fun", function).with("fun_args", Packed::EMPTY_ARRAY);
    about.with("retcode", 0_i64).with("success", true)
}

fn nonce() -> String {
    hex(&random_bytes::<16>())
}

fn check(is_right: bool, what: &str) -> Result<(), Fault> {
    if is_right { Ok(()) } else { Err(format!("a message has a wrong {what}").into()) }
}

fn unsealed(reply: &[u8]) -> String {
    let words = Packed::parse(reply).ok().and_then(Packed::str);
    words.map_or("a reply does not open".into(), |words| format!("the master said: {}", shorten(words)))
}
