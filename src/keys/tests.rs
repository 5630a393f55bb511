use std::sync::{Arc, LazyLock};

use openssl::pkey::Private;
use openssl::rsa::{Padding, Rsa};
use tempfile::TempDir;

use super::admin::{Action, KeyAdmin, Status};
use super::presence::Presence;
use super::sign_in::Verdict;
use super::*;
use crate::config::{self, Config};
use crate::events::Events;
use crate::model::MinionId;
use crate::model::pack::{Bin, Map};
use crate::store::Stores;
use crate::store::replication::Replication;
use crate::wire::crypto::{Hash, SharedKey, tidy_pem};
use crate::wire::envelope::{Algorithms, Sealed};

const NOW: u64 = 1_800_000_000;

static KEYS: LazyLock<[Rsa<Private>; 2]> = LazyLock::new(|| [0, 1].map(|_| Rsa::generate(2048).unwrap()));

struct Site {
    config: Arc<Config>,
    fleet: Arc<Fleet>,
    _folder: TempDir,
}

fn id(name: &str) -> MinionId {
    MinionId::new(name).unwrap()
}

fn pem(key: usize) -> String {
    tidy_pem(&KEYS[key].public_key_to_pem().unwrap())
}

fn token(key: usize) -> Vec<u8> {
    let mut token = vec![0; 256];
    KEYS[key].private_encrypt(b"salt", &mut token, Padding::from_raw(5)).unwrap();
    token
}

fn open(config: &Arc<Config>) -> Arc<Fleet> {
    let events = Arc::new(Events::new(config, Replication::Local));
    Arc::new(Fleet::open(config.clone(), Stores::local(config), events).unwrap())
}

impl Site {
    /// With `web` and `db` accepted and signed in.
    fn new(options: &str) -> Site {
        let folder = tempfile::tempdir().unwrap();
        let text = format!("root_dir: @ROOT@\n{options}");
        let config = Arc::new(config::tests::load(folder.path(), &[("master", &text)]).unwrap());
        let fleet = open(&config);
        for (key, name) in ["web", "db"].into_iter().enumerate() {
            fleet.stores.keys.write(Status::Accepted, &id(name), &pem(key)).unwrap();
            fleet.enrol(&id(name), &pem(key)).unwrap().unwrap();
        }
        Site { config, fleet, _folder: folder }
    }

    fn publish_key(&self) -> crate::model::Secret {
        self.fleet.publish_key().key.text()
    }

    fn session(&self) -> SharedKey {
        self.fleet.session_key(&self.fleet.member("web").unwrap(), NOW, 0)
    }

    /// Sends `load` as `web`, `later` seconds after it signed in.
    fn ask(&self, version: i64, later: u64, load: Map) -> Result<(), VerifyError> {
        let key = if version == 2 { self.fleet.publish_key().key.clone() } else { self.session() };
        let load = key.seal(b"", &load.with("nonce", "n").with("ts", NOW).finish()).unwrap();
        let algorithms = Algorithms { encryption: Hash::Sha1, signing: Hash::Sha1 };
        let verified =
            self.fleet.verify_at(NOW + later, version, &Sealed { id: Some("web"), load: &load, algorithms })?;
        assert!(verified.minion().is_none_or(|minion| self.fleet.confirm(minion)));
        Ok(())
    }
}

fn request(command: &str, name: &str, token_of: Option<usize>) -> Map {
    Map::new().with("cmd", command).with("id", name).with_some("tok", token_of.map(token).as_deref().map(Bin))
}

#[test]
fn version_3_needs_the_session_key_the_id_and_the_token_of_one_minion() {
    let site = Site::new("request_server_ttl: 60");
    assert_eq!(site.ask(3, 60, request("_pillar", "web", Some(0))), Ok(()));
    assert_eq!(site.ask(3, 0, request("_pillar", "db", Some(1))), Err(VerifyError::WrongId(id("web"))));
    assert_eq!(site.ask(3, 0, request("_pillar", "web", Some(1))), Err(VerifyError::WrongToken(id("web"))));
    assert_eq!(site.ask(3, 0, request("_pillar", "web", None)), Err(VerifyError::WrongToken(id("web"))));
    assert_eq!(site.ask(3, 61, request("_pillar", "web", Some(0))), Err(VerifyError::Expired(id("web"))));
    assert_eq!(site.ask(2, 0, request("_pillar", "db", None)), Err(VerifyError::TooOld(2, 3)));
}

#[test]
fn a_session_key_lasts_at_least_half_of_publish_session_and_at_most_all_of_it() {
    let site = Site::new("publish_session: 1000");
    assert_eq!(site.ask(3, 500, request("_pillar", "web", Some(0))), Ok(()));
    assert_eq!(site.ask(3, 1000, request("_pillar", "web", Some(0))), Err(VerifyError::WrongKey));
}

#[test]
fn version_2_is_closed_to_an_id_seen_on_3_until_its_key_is_deleted() {
    let mut site = Site::new("minimum_auth_version: 2");
    let old = |site: &Site| site.ask(2, 0, request("_return", "web", None));
    assert_eq!((old(&site), site.ask(2, 0, Map::new().with("cmd", "_file_envs"))), (Ok(()), Ok(())));
    assert_eq!(site.ask(2, 0, request("_minion_event", "web", None)), Err(VerifyError::WrongToken(id("web"))));
    site.ask(3, 0, request("_return", "web", Some(0))).unwrap();
    site.fleet = open(&site.config);
    assert_eq!(old(&site), Err(VerifyError::Downgraded(id("web"))));

    site.fleet.stores.keys.remove(Status::Accepted, &id("web")).unwrap();
    site.fleet.refresh().unwrap();
    assert_eq!(old(&site), Err(VerifyError::NotAccepted("web".into())));
    site.fleet.stores.keys.write(Status::Accepted, &id("web"), &pem(0)).unwrap();
    site.fleet = open(&site.config);
    assert_eq!(old(&site), Ok(()));
}

#[test]
fn a_restart_keeps_the_keys_and_raises_the_serial_unless_a_holder_left_meanwhile() {
    let mut site = Site::new("");
    let key = site.publish_key();
    let session = site.session().text();
    let serial = site.fleet.next_publication().1;
    site.fleet = open(&site.config);
    assert_eq!((site.publish_key(), site.session().text()), (key.clone(), session));
    assert!(site.fleet.next_publication().1 > serial);

    site.fleet.stores.keys.write(Status::Accepted, &id("db"), &pem(0)).unwrap();
    site.fleet = open(&site.config);
    assert_ne!(site.publish_key(), key);
}

#[test]
fn a_delete_and_its_dropfile_make_one_rotation() {
    let site = Site::new("");
    let admin = KeyAdmin::new(&site.config, Stores::local(&site.config));
    let first = site.publish_key();
    admin.apply(Action::Delete, Status::Accepted, &id("db")).unwrap();
    assert!(!site.fleet.is_current());
    site.fleet.refresh().unwrap();
    let second = site.publish_key();
    assert_ne!(second, first);
    assert_eq!(site.fleet.accepted(), [id("web")]);
    let after_dropfile = || {
        admin.finish(Action::Delete, false).unwrap();
        site.fleet.rotate_if_due().unwrap();
        site.publish_key()
    };
    assert_eq!(after_dropfile(), second);
    assert_ne!(after_dropfile(), second);
}

#[test]
fn an_offered_key_is_judged_by_what_is_on_file() {
    let site = Site::new("saltern: {pending_keys: 1}");
    let sign_ins = SignIns::new(site.fleet.clone(), Arc::new(Presence::new(site.fleet.clone(), Vec::new())));
    let judge = |name, key| sign_ins.judge(&id(name), &pem(key), None).unwrap();
    assert_eq!([judge("web", 0), judge("web", 1)], [Verdict::Accepted, Verdict::Denied]);
    assert_eq!(
        [judge("new", 0), judge("new", 1), judge("more", 0)],
        [Verdict::Pending, Verdict::Denied, Verdict::Full]
    );
    KeyAdmin::new(&site.config, Stores::local(&site.config))
        .apply(Action::Reject, Status::Pending, &id("new"))
        .unwrap();
    assert_eq!(judge("new", 0), Verdict::Rejected);
}
