//! What the nodes share, and how it is sealed.

use std::borrow::Cow;
use std::fmt;
use std::time::Instant;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::model::pack::encode;
use crate::model::pack::{Map, Pack};
use crate::model::text::shorten;
use crate::model::{Jid, Packed};
use crate::store::keys::Status;
use crate::wire::crypto::{self, SharedKey};
use crate::wire::event::Event;

/// No longer body is sent or read. It is also the most that is read of a file in the job cache.
pub const MAX_RECORD_BYTES: usize = 256 << 20;
/// Records are sent, read and spooled in batches. One ends with the record that takes it past either limit.
pub const BATCH_BYTES: usize = 4 << 20;
pub const BATCH_RECORDS: usize = 500;

/// Records keep their order within a stream. Each stream has a thread and a connection of its own, so none waits for a
/// later one in this list. The schema's `saltern_stream` gives the same numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stream {
    /// Keys, tokens, pins, and jobs on their way to the minions.
    Control = 0,
    MinionData = 1,
    /// The job cache, and events.
    History = 2,
}

/// What a record is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Key(Status),
    Secrets,
    /// Grains, pillar, and what the minion usually sends.
    Data,
    Mine,
    PillarErrors,
    Token,
    /// A pin, or a verdict of `hold_failing_pillar`.
    Ruling,
    /// The state of a rollout, a queued job or an orchestration, and the claim to one revision of it.
    Work,
    WorkRevision,
    Job,
    Return,
    /// Why a node did not send a job to its minions.
    Unsent,
    Event,
    /// An event that tells of a new job, and so must come before the job's returns.
    Announcement,
    Publication,
    /// One node asks the others to fetch, and each answers.
    Fetch,
    Fetched,
}

/// One entry of the cluster's log. Its kind, key and part are its name; one without a key is a message, and replaces nothing.
/// The spool has these fields under these names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub kind: Kind,
    pub key: Option<String>,
    /// A return's minion, or the node that did not send a job.
    pub part: String,
    /// `None` removes the record.
    #[serde(with = "serde_bytes")]
    pub body: Option<Vec<u8>>,
    /// Otherwise a record of the same name stays as it is.
    pub replaces: bool,
}

/// A record as the database gives it back.
pub struct Stored {
    /// Its place in the log.
    pub seq: i64,
    /// By this node's clock. It errs on the early side.
    pub written: Instant,
    /// This process wrote it.
    pub is_own: bool,
    pub record: Record,
}

/// The publish key, and the secret behind session keys.
#[derive(Clone)]
pub struct Secrets {
    pub publish_key: SharedKey,
    /// Unix seconds.
    pub made: u64,
    pub session_secret: SharedKey,
}

/// [`Secrets`] as the body of their record.
#[derive(Serialize, Deserialize)]
struct SecretsBody<'b> {
    #[serde(with = "serde_bytes")]
    publish_key: &'b [u8],
    made: u64,
    #[serde(with = "serde_bytes")]
    session_secret: &'b [u8],
}

impl Stream {
    pub const ALL: [Stream; 3] = [Stream::Control, Stream::MinionData, Stream::History];

    pub fn name(self) -> &'static str {
        match self {
            Stream::Control => "control",
            Stream::MinionData => "minion_data",
            Stream::History => "history",
        }
    }
}

impl Kind {
    const OTHERS: [(Kind, &str); 16] = [
        (Kind::Secrets, "secrets"),
        (Kind::Data, "data"),
        (Kind::Mine, "mine"),
        (Kind::PillarErrors, "pillar_errors"),
        (Kind::Token, "token"),
        (Kind::Ruling, "ruling"),
        (Kind::Work, "work"),
        (Kind::WorkRevision, "work_revision"),
        (Kind::Job, "job"),
        (Kind::Return, "return"),
        (Kind::Unsent, "unsent"),
        (Kind::Event, "event"),
        (Kind::Announcement, "announcement"),
        (Kind::Publication, "publication"),
        (Kind::Fetch, "fetch"),
        (Kind::Fetched, "fetched"),
    ];

    fn all() -> impl Iterator<Item = (Kind, &'static str)> {
        Kind::OTHERS.into_iter().chain(Status::ALL.map(|status| (Kind::Key(status), status.directory())))
    }

    pub fn named(name: &str) -> Option<Kind> {
        Kind::all().find(|(_, other)| *other == name).map(|(kind, _)| kind)
    }

    pub fn name(self) -> &'static str {
        Kind::all().find(|(other, _)| *other == self).map_or("", |(_, name)| name)
    }

    /// Whether it belongs to the job cache, which reporting tools read. All else is sealed, which also keeps the database
    /// from forging it.
    pub fn is_history(self) -> bool {
        matches!(self, Kind::Job | Kind::Return | Kind::Unsent)
    }

    pub fn stream(self) -> Stream {
        match self {
            Kind::Data | Kind::Mine | Kind::PillarErrors => Stream::MinionData,
            Kind::Job | Kind::Return | Kind::Unsent | Kind::Event => Stream::History,
            Kind::Key(_) | Kind::Secrets | Kind::Token | Kind::Ruling | Kind::Work | Kind::WorkRevision => {
                Stream::Control
            }
            Kind::Announcement | Kind::Publication | Kind::Fetch | Kind::Fetched => Stream::Control,
        }
    }
}

impl Serialize for Kind {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

impl<'de> Deserialize<'de> for Kind {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = String::deserialize(deserializer)?;
        Kind::named(&name).ok_or_else(|| serde::de::Error::custom("unknown kind of record"))
    }
}

impl Record {
    pub fn named(kind: Kind, key: &str, body: Option<Vec<u8>>) -> Self {
        Record { kind, key: Some(key.into()), part: String::new(), body, replaces: true }
    }

    pub fn unnamed(kind: Kind, body: Vec<u8>) -> Self {
        Record { kind, key: None, part: String::new(), body: Some(body), replaces: false }
    }

    /// `load` is the packed request. One that is only guessed from a return does not replace the real one.
    pub fn job(jid: &str, load: &[u8], minions: Option<impl Pack>, keeps_returns: bool, is_guessed: bool) -> Self {
        let load = Packed::parse(load).unwrap_or(Packed::EMPTY_MAP);
        let body = Map::new().with("load", load).with("minions", minions).with("keeps_returns", keeps_returns);
        Record { replaces: !is_guessed, ..Record::named(Kind::Job, jid, Some(body.finish())) }
    }

    /// `load` is the return as its event has it. A minion's first return stays.
    pub fn job_return(jid: &str, minion: &str, load: Vec<u8>) -> Self {
        Record { part: minion.into(), replaces: false, ..Record::named(Kind::Return, jid, Some(load)) }
    }

    pub fn unsent(jid: &str, node: &str, cause: &str) -> Self {
        Record { part: node.into(), ..Record::named(Kind::Unsent, jid, Some(cause.packed())) }
    }

    pub fn event(event: &Event) -> Self {
        let tag = std::str::from_utf8(event.tag()).unwrap_or_default();
        let jid = tag.strip_prefix("salt/job/").and_then(|rest| rest.strip_suffix("/new")).unwrap_or(tag);
        Record::unnamed(if Jid::new(jid).is_ok() { Kind::Announcement } else { Kind::Event }, event.body().into())
    }

    pub fn bytes(&self) -> usize {
        256 + self.body.as_ref().map_or(0, Vec::len)
    }

    /// The body as it is stored. The seal covers the record's name.
    pub fn sealed(&self, key: &SharedKey) -> Result<Option<Cow<'_, [u8]>>, crypto::Error> {
        match &self.body {
            Some(body) if !self.kind.is_history() => Ok(Some(key.seal(&self.label(), body)?.into())),
            body => Ok(body.as_deref().map(Cow::Borrowed)),
        }
    }

    /// `None` if another key or another name was sealed.
    pub fn opened(self, key: &SharedKey) -> Option<Record> {
        let Some(sealed) = self.body.as_ref().filter(|_| !self.kind.is_history()) else { return Some(self) };
        let body = key.open(sealed)?.strip_prefix(&self.label()[..])?.to_vec();
        Some(Record { body: Some(body), ..self })
    }

    fn label(&self) -> Vec<u8> {
        [Some(self.kind.name()), self.key.as_deref()][..].packed()
    }
}

/// Its name, for the log.
impl fmt::Display for Record {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.kind.name())?;
        if let Some(key) = &self.key {
            write!(out, " {}", shorten(key))?;
        }
        if self.part.is_empty() { Ok(()) } else { write!(out, " of {}", shorten(&self.part)) }
    }
}

impl Secrets {
    /// With a new publish key.
    pub fn fresh(session_secret: SharedKey) -> Result<Self, crypto::Error> {
        let made = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        Ok(Secrets { publish_key: SharedKey::random()?, made, session_secret })
    }

    pub fn record(&self) -> Record {
        let [publish_key, session_secret] = [&self.publish_key, &self.session_secret].map(SharedKey::text);
        let body =
            SecretsBody { publish_key: publish_key.expose(), made: self.made, session_secret: session_secret.expose() };
        Record::unnamed(Kind::Secrets, encode(&body))
    }

    pub fn read(body: &[u8]) -> Option<Self> {
        let body: SecretsBody<'_> = rmp_serde::from_slice(body).ok()?;
        Some(Secrets {
            publish_key: SharedKey::from_text(body.publish_key)?,
            made: body.made,
            session_secret: SharedKey::from_text(body.session_secret)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seal_holds_only_under_its_key_and_name() {
        let key = SharedKey::random().unwrap();
        let record = Record::named(Kind::Key(Status::Pending), "web", Some(b"pem".into()));
        let stored = Record { body: record.sealed(&key).unwrap().map(Cow::into_owned), ..record.clone() };
        assert_eq!(stored.clone().opened(&key).unwrap().body, record.body);
        assert!(stored.clone().opened(&SharedKey::random().unwrap()).is_none());
        assert!(Record { kind: Kind::Key(Status::Accepted), ..stored.clone() }.opened(&key).is_none());
        assert!(Record { key: Some("we".into()), ..stored }.opened(&key).is_none());
    }

    #[test]
    fn secrets_keep_their_bytes() {
        let secrets = Secrets { made: 7, ..Secrets::fresh(SharedKey::random().unwrap()).unwrap() };
        let bin = |key: &SharedKey| [&[0xc4, key.text().expose().len() as u8], key.text().expose()].concat();
        let expected = [
            &b"\x83\xabpublish_key"[..],
            &bin(&secrets.publish_key),
            b"\xa4made\x07\xaesession_secret",
            &bin(&secrets.session_secret),
        ]
        .concat();
        assert_eq!(Secrets::read(&expected).unwrap().record().body.unwrap(), expected);
    }

    #[test]
    fn only_the_events_that_announce_a_job_travel_with_it() {
        let stream = |tag: &str| Record::event(&Event::new(tag, Map::new(), 1024).unwrap()).kind.stream();
        assert_eq!(["salt/job/20260101120000123456/new", "20260101120000123456"].map(stream), [Stream::Control; 2]);
        assert_eq!(["salt/job/1/prog/web/new", "salt/run/1/new", "own"].map(stream), [Stream::History; 3]);
    }
}
