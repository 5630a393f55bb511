//! What arrives on the request port. Commands are closed sets, one for each level of trust.

use super::crypto::Hash;
use crate::model::pack::Map;
use crate::model::{Fields, msgpack};

/// The version that proves which minion is asking.
pub const VERSION: i64 = 3;
/// Real nonces have 32 characters. Replies repeat them.
const MAX_NONCE_BYTES: usize = 128;

/// Why a frame is no request.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Msgpack(#[from] msgpack::Error),
    #[error("its '{0}' is missing or malformed")]
    Field(&'static str),
}

/// The outer layer of a request, with the version of Salt's protocol.
pub struct Envelope<'a> {
    /// 0 where the sender is too old to say.
    pub version: i64,
    pub content: Content<'a>,
}

/// A request's load, in the clear or encrypted.
pub enum Content<'a> {
    Clear(Fields<'a>),
    Sealed(Sealed<'a>),
}

/// An encrypted load, with the id that claims to have sent it.
pub struct Sealed<'a> {
    /// Only a claim, until the load opens with that minion's key.
    pub id: Option<&'a str>,
    pub load: &'a [u8],
    pub algorithms: Algorithms,
}

/// The hashes that a minion asks for in RSA encryption and in signatures.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Algorithms {
    pub encryption: Hash,
    pub signing: Hash,
}

/// Which of a minion's two algorithms is not supported.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum UnknownAlgorithm {
    Encryption,
    Signing,
}

macro_rules! commands {
    ($(#[$doc:meta])* $set:ident { $($variant:ident = $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum $set {
            $($variant,)*
        }

        impl $set {
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// `None` for a name outside the set.
            pub fn of(load: &Fields<'_>) -> Option<Self> {
                match load.str("cmd")? {
                    $($name => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }
    };
}

commands!(
    /// What anyone who can reach the port may send.
    ClearCommand {
        SignIn = "_auth",
        Ping = "ping",
        Publish = "publish",
        MakeToken = "mk_token",
        GetToken = "get_token",
        Runner = "runner",
        Wheel = "wheel",
    }
);

commands!(
    /// What a minion does in its own name.
    MinionCommand {
        Pillar = "_pillar",
        Return = "_return",
        SyndicReturn = "_syndic_return",
        Event = "_minion_event",
        MasterTops = "_master_tops",
        RegisterResources = "_register_resources",
        Mine = "_mine",
        MineGet = "_mine_get",
        MineDelete = "_mine_delete",
        MineFlush = "_mine_flush",
        FileReceive = "_file_recv",
        PeerPublish = "minion_pub",
        PeerReturns = "pub_ret",
        PeerRunner = "minion_runner",
        RevokeAuth = "revoke_auth",
    }
);

impl MinionCommand {
    pub fn is_return(self) -> bool {
        matches!(self, MinionCommand::Return | MinionCommand::SyndicReturn)
    }
}

impl<'a> Envelope<'a> {
    pub fn parse(frame: &'a [u8]) -> Result<Self, Error> {
        let fields = Fields::parse(frame)?;
        let load = fields.get("load").ok_or(Error::Field("load"))?;
        let content = match fields.str("enc") {
            Some("clear") => Content::Clear(Fields::parse(load.raw())?),
            Some("aes") => Content::Sealed(Sealed {
                id: fields.str("id"),
                load: load.bytes().ok_or(Error::Field("load"))?,
                algorithms: Algorithms::of(&fields).map_err(|unknown| Error::Field(unknown.field()))?,
            }),
            _ => return Err(Error::Field("enc")),
        };
        Ok(Envelope { version: fields.int("version").unwrap_or(0), content })
    }

    /// The request that an operator's tool sends.
    pub fn clear(load: Map) -> Vec<u8> {
        Map::new().with("enc", "clear").with("load", load).with("version", VERSION).finish()
    }
}

impl Algorithms {
    pub fn of(fields: &Fields<'_>) -> Result<Self, UnknownAlgorithm> {
        let hash = |unknown: UnknownAlgorithm, named: fn(&str) -> Option<Hash>| match fields.get(unknown.field()) {
            None => Ok(Hash::Sha1),
            Some(name) => name.str().and_then(named).ok_or(unknown),
        };
        Ok(Algorithms {
            encryption: hash(UnknownAlgorithm::Encryption, Hash::for_encryption)?,
            signing: hash(UnknownAlgorithm::Signing, Hash::for_signing)?,
        })
    }
}

impl UnknownAlgorithm {
    pub fn field(self) -> &'static str {
        match self {
            UnknownAlgorithm::Encryption => "enc_algo",
            UnknownAlgorithm::Signing => "sig_algo",
        }
    }
}

pub fn nonce<'a>(load: &Fields<'a>) -> Result<&'a str, Error> {
    load.str("nonce").filter(|nonce| (1..=MAX_NONCE_BYTES).contains(&nonce.len())).ok_or(Error::Field("nonce"))
}
