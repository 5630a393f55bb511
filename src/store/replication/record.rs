//! What the nodes share, and how it is sealed and shown to reporting tools.

use std::fmt::Write;
use std::time::Instant;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::model::pack::encode;
use crate::model::pack::{Map, Pack};
use crate::model::{Arena, Packed, Value};
use crate::store::keys::Status;
use crate::wire::crypto::{self, SharedKey};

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
    Job,
    Return,
    Event,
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
    /// A return's minion.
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

impl Kind {
    const OTHERS: [(Kind, &str); 11] = [
        (Kind::Secrets, "secrets"),
        (Kind::Data, "data"),
        (Kind::Mine, "mine"),
        (Kind::PillarErrors, "pillar_errors"),
        (Kind::Token, "token"),
        (Kind::Job, "job"),
        (Kind::Return, "return"),
        (Kind::Event, "event"),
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

    /// Whether it is what reporting tools read. All else is sealed, which also keeps the database from forging it.
    pub fn is_history(self) -> bool {
        matches!(self, Kind::Job | Kind::Return)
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

    pub fn bytes(&self) -> usize {
        256 + self.body.as_ref().map_or(0, Vec::len)
    }

    /// The body as it is stored. The seal covers the record's name.
    pub fn sealed(&self, key: &SharedKey) -> Result<Option<Vec<u8>>, crypto::Error> {
        match &self.body {
            Some(body) if !self.kind.is_history() => key.seal(&self.label(), body).map(Some),
            body => Ok(body.clone()),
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

    /// A job or a return as JSON, for the database's views.
    pub fn report(&self) -> Option<String> {
        let body = Packed::parse(self.body.as_ref().filter(|_| self.kind.is_history())?).ok()?;
        let mut json = String::new();
        write_json(&mut json, if self.kind == Kind::Job { body.get("load")? } else { body }, &Arena::default());
        Some(json)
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

/// What `jsonb` cannot hold, which is NUL, invalid UTF-8 and numbers that are not finite, becomes text with U+FFFD.
fn write_json(out: &mut String, value: Packed<'_>, arena: &Arena) {
    if value.is_map() {
        out.push('{');
        for (place, (key, value)) in value.entries().enumerate() {
            out.push_str(if place == 0 { "" } else { "," });
            match key.bytes() {
                Some(text) => write_text(out, text),
                None => write_text(out, key.to_value(arena).to_string().as_bytes()),
            }
            out.push(':');
            write_json(out, value, arena);
        }
        return out.push('}');
    }
    if value.is_array() {
        out.push('[');
        for (place, item) in value.items().enumerate() {
            out.push_str(if place == 0 { "" } else { "," });
            write_json(out, item, arena);
        }
        return out.push(']');
    }
    match value.to_value(arena) {
        Value::None => out.push_str("null"),
        Value::Bool(flag) => out.push_str(if flag { "true" } else { "false" }),
        number if number.is_number() && number.as_float().is_some_and(f64::is_finite) => _ = write!(out, "{number}"),
        other => write_text(out, &other.as_bytes().map_or_else(|| other.to_string().into_bytes(), <[u8]>::to_vec)),
    }
}

fn write_text(out: &mut String, text: &[u8]) {
    out.push('"');
    for c in String::from_utf8_lossy(text).chars() {
        match c {
            '\0' => out.push(char::REPLACEMENT_CHARACTER),
            '"' | '\\' => out.extend(['\\', c]),
            ..' ' => _ = write!(out, "\\u{:04x}", c as u32),
            _ => out.push(c),
        }
    }
    out.push('"');
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seal_holds_only_under_its_key_and_name() {
        let key = SharedKey::random().unwrap();
        let record = Record::named(Kind::Key(Status::Pending), "web", Some(b"pem".into()));
        let stored = Record { body: record.sealed(&key).unwrap(), ..record.clone() };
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
    fn a_report_is_json_that_postgresql_takes() {
        let arena = Arena::default();
        let odd = [Value::Bytes(b"\"\0\xff\n"), Value::Float(f64::NAN), Value::Float(1e30), Value::None, true.into()];
        let load = Value::Dict(arena.dict([(Value::Int(1), arena.list(odd))])).packed();
        let report = Record::job_return("1", "web", load).report().unwrap();
        assert_eq!(report, "{\"1\":[\"\\\"\u{fffd}\u{fffd}\\u000a\",\"nan\",1e+30,null,true]}");
    }
}
