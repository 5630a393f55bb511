//! What each node says about itself with its heartbeat, for `master status` and the metrics.

use serde::{Deserialize, Serialize};

use crate::master::Master;
use crate::model::pack::Pack;
use crate::model::pack::encode;
use crate::model::text::hex;
use crate::remotes::status::RemoteLine;
use crate::store::replication::{ClusterClient, Node, Unsent};

/// The content of [`Node::facts`]. Nodes may run different releases, so any field may be missing.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeFacts {
    pub version: Option<String>,
    /// The connections to its publish port.
    pub subscribers: usize,
    pub remotes: Option<Vec<RemoteFacts>>,
    /// A digest of all the commits that it serves.
    pub commits: Option<String>,
    /// How far it is behind the database.
    pub behind_seconds: u64,
    pub spool_bytes: usize,
    pub unsent: Unsent,
    /// The files with records that the database did not take.
    pub rejected: usize,
}

/// What a node serves of one git remote. These fields are also what `--out json` prints.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RemoteFacts {
    pub role: String,
    pub url: String,
    #[serde(rename = "ref")]
    pub reference: String,
    pub commit: Option<String>,
    pub error: Option<String>,
}

impl NodeFacts {
    /// Facts that cannot be read count as none.
    pub fn of(node: &Node) -> Self {
        rmp_serde::from_slice(&node.facts).unwrap_or_default()
    }

    pub(super) fn own(master: &Master, client: &ClusterClient) -> Self {
        let remotes = RemoteLine::all(&master.config, &master.mirrors).into_iter().map(|remote| RemoteFacts {
            role: remote.role.into(),
            url: remote.url,
            reference: remote.reference,
            commit: remote.commit,
            error: remote.error,
        });
        NodeFacts {
            version: Some(env!("CARGO_PKG_VERSION").into()),
            subscribers: master.presence.subscribers(),
            remotes: Some(remotes.collect()),
            commits: Some(hex(&master.jobs.digest_of_commits(None))),
            behind_seconds: client.status().lag().as_secs(),
            spool_bytes: client.spool_bytes(),
            unsent: client.unsent(),
            rejected: client.rejects.files(),
        }
    }
}

impl Pack for RemoteFacts {
    fn pack(&self, out: &mut Vec<u8>) {
        out.extend(encode(self));
    }
}
