//! `key.*`: what `salt-key` does.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use super::{Context, Function, Outcome, PRIVATE_KEY};
use crate::events::audit;
use crate::keys::admin::{Action, KeyAdmin, Listing, Sections, Status};
use crate::keys::signing;
use crate::keys::signing::SignatureOrder;
use crate::model::text::shorten;
use crate::model::{MinionId, Value};
use crate::render::jinja::Args;
use crate::store::keys::KeyStore;
use crate::wire::crypto::MasterKey;

/// Larger keys take minutes to make.
const KEY_BITS: RangeInclusive<u32> = 2048..=8192;
const MASTER_KEY: &str = "master.pub";

pub(super) const FUNCTIONS: &[(&str, Function)] = &[
    ("key.accept", |context, args| change(context, args, Action::Accept)),
    ("key.accept_dict", |context, args| change(context, args, Action::Accept)),
    ("key.delete", |context, args| change(context, args, Action::Delete)),
    ("key.delete_dict", |context, args| change(context, args, Action::Delete)),
    ("key.finger", finger),
    ("key.finger_master", finger_master),
    ("key.gen", generate),
    ("key.gen_accept", generate_and_accept),
    ("key.gen_keys", generate_files),
    ("key.gen_signature", generate_signature),
    ("key.glob_match", name_match),
    ("key.key_str", print),
    ("key.list", list),
    ("key.list_all", |context, args| args.exactly(context.name, []).and_then(|_| list_all(context))),
    ("key.master_key_str", master_key),
    ("key.name_match", name_match),
    ("key.print", print),
    ("key.reject", |context, args| change(context, args, Action::Reject)),
    ("key.reject_dict", |context, args| change(context, args, Action::Reject)),
];

fn list<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    let wanted = args.exactly(context.name, ["match"])?[0].to_string();
    let status = match wanted.get(..3).unwrap_or(&wanted) {
        "all" => return list_all(context),
        "acc" => Status::Accepted,
        "rej" => Status::Rejected,
        "den" => Status::Denied,
        start if start == "pre" || start.starts_with("un") => Status::Pending,
        _ => return Ok(context.listing(Vec::new())),
    };
    Ok(context.listing(context.admin().list(&[status]).map_err(text)?))
}

fn list_all<'a>(context: &Context<'a>) -> Outcome<'a> {
    let all = context.listing(context.admin().list(&Status::ALL).map_err(text)?);
    let mut local: Vec<_> = context.store().local_files().map_err(text)?.into_iter().map(|(name, _)| name).collect();
    local.sort_by_key(|name| name.to_lowercase());
    all.as_dict().map(|all| all.insert("local", context.arena.strs(local)));
    Ok(all)
}

fn name_match<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    let globs = globs(args.exactly(context.name, ["match"])?[0])?;
    Ok(context.listing(context.admin().matching(&Status::ALL, &globs).map_err(text)?))
}

fn print<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    let globs = globs(args.exactly(context.name, ["match"])?[0])?;
    Ok(context.sections(context.admin().texts(&globs).map_err(text)?))
}

fn finger<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    let ([wanted], [hash]) = args.split(context.name, ["match"], ["hash_type"])?;
    let hash = given(hash);
    Ok(context.sections(context.admin().hashing(hash.as_deref()).fingerprints(&globs(wanted)?).map_err(text)?))
}

fn finger_master<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    let hash = given(args.bind(context.name, ["hash_type"], 0)?[0]);
    let pem = context.master_pem()?;
    let print = context.admin().hashing(hash.as_deref()).fingerprint(Some(pem)).map_err(text)?;
    Ok(context.sections(vec![("local", vec![(MASTER_KEY.into(), print)])]))
}

fn master_key<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    args.exactly(context.name, [])?;
    let pem = String::from_utf8_lossy(&context.master_pem()?).into_owned();
    let id = &context.master.config.id;
    let name = context.master.is_like_3008().then(|| format!("{}.pub", id.strip_suffix("_master").unwrap_or(id)));
    Ok(context.sections(vec![("local", vec![(name.unwrap_or(MASTER_KEY.into()), pem)])]))
}

/// Gives the keys that were named, as they stand afterwards. One key's fault does not spare the others.
fn change<'a>(context: &Context<'a>, args: Args<'a>, action: Action) -> Outcome<'a> {
    let other = if action == Action::Accept { "include_rejected" } else { "include_accepted" };
    let ([wanted], [with_other, with_denied]) = match action {
        Action::Delete => (args.exactly(context.name, ["match"])?, [None; 2]),
        _ => args.split(context.name, ["match"], [other, "include_denied"])?,
    };
    let includes = |status| if status == Status::Denied { with_denied } else { with_other }.is_some_and(Value::is_on);
    let admin = context.admin();
    let scope = action.scope(includes);
    let named = match context.name.ends_with("_dict") {
        true => spelled_out(&admin, wanted)?,
        false => admin.matching(&Status::ALL, &globs(wanted)?).map_err(text)?,
    };
    let mut has_changed = false;
    let mut faults = Vec::new();
    for (status, ids) in named.iter().filter(|(status, _)| scope.contains(status)) {
        for id in ids {
            match admin.apply(action, *status, id) {
                Ok(()) => {
                    has_changed = true;
                    context.announce(action, id);
                }
                Err(error) => faults.push(format!("cannot {} the key of {id}: {error}", action.name())),
            }
        }
    }
    if has_changed {
        admin.finish(action, false).and_then(|()| context.master.fleet.refresh()).map_err(text)?;
    }
    if !faults.is_empty() {
        return Err(faults.join("; "));
    }
    let ids: foldhash::HashSet<_> = named.into_iter().flat_map(|(_, ids)| ids).collect();
    Ok(context.listing(present(&admin, |_, id| ids.contains(id))?))
}

/// The keys on file among those of a map from directories to ids, which are not globs.
fn spelled_out(admin: &KeyAdmin<'_>, wanted: Value<'_>) -> Result<Listing, String> {
    const FORM: &str = "'match' must map minions, minions_pre, minions_rejected or minions_denied to a list of ids";
    let mut named = foldhash::HashSet::default();
    for (directory, ids) in wanted.as_dict().ok_or(FORM)?.iter() {
        let status = Status::ALL.into_iter().find(|status| directory.as_str() == Some(status.directory()));
        let (status, ids) = status.zip(ids.as_items()).ok_or(FORM)?;
        named.extend(ids.iter().map(|id| (status.directory(), id.to_string())));
    }
    present(admin, |status, id| named.contains(&(status.directory(), id.to_string())))
}

fn present(admin: &KeyAdmin<'_>, is_wanted: impl Fn(Status, &MinionId) -> bool) -> Result<Listing, String> {
    let mut listing = admin.list(&Status::ALL).map_err(text)?;
    for (status, ids) in listing.iter_mut() {
        ids.retain(|id| is_wanted(*status, id));
    }
    listing.retain(|(_, ids)| !ids.is_empty());
    Ok(listing)
}

fn generate<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    let [_, keysize] = args.bind(context.name, ["id_", "keysize"], 0)?;
    Ok(context.new_pair(keysize)?.0)
}

fn generate_and_accept<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    let ([id], [keysize, force]) = args.split(context.name, ["id_"], ["keysize", "force"])?;
    let id = MinionId::new(&id.to_string()).map_err(text)?;
    let store = context.store();
    if store.read(Status::Accepted, &id).map_err(text)?.is_some() && !force.is_some_and(Value::is_on) {
        return Ok(context.arena.empty_dict().into());
    }
    let (pair, key) = context.new_pair(keysize)?;
    store.write(Status::Accepted, &id, key.public_pem()).map_err(text)?;
    audit::changed_key(context.user, Action::Accept.name(), &id);
    context.master.fleet.refresh().map_err(text)?;
    Ok(pair)
}

fn generate_files<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    let config = &context.master.config;
    let [folder, name, keysize, user] = args.bind(context.name, ["keydir", "keyname", "keysize", "user"], 0)?;
    if given(user).is_some_and(|user| user != config.user) {
        return Err("'user' must be the master's own".into());
    }
    context.require_pki_dir("keydir", given(folder).as_deref().map(Path::new))?;
    let name = MinionId::new(&given(name).unwrap_or("minion".into())).map_err(text)?;
    // Salt 3008 and its successors would take it for the master's new key.
    if name.as_str() == config.id {
        return Err("'keyname' must not be the master's id".into());
    }
    let key = signing::make_pair(&config.pki_dir, name.as_str(), bits(keysize, config.keysize)?, None).map_err(text)?;
    let print = context.admin().hashing(Some("sha256")).fingerprint(Some(key.public_pem().into()));
    Ok(context.arena.str(print.map_err(text)?))
}

fn generate_signature<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    let config = &context.master.config;
    let [private, public, folder, creates, keysize] =
        args.bind(context.name, ["priv", "pub", "signature_path", "auto_create", "keysize"], 3)?;
    let [private, public, folder] = [private, public, folder].map(|path| given(path).map(PathBuf::from));
    let private = private.as_deref();
    let public = public.as_deref();
    context.require_pki_dir("priv", private.map(|path| path.parent().unwrap_or(path)))?;
    context.require_pki_dir("pub", public.map(|path| path.parent().unwrap_or(path)))?;
    context.require_pki_dir("signature_path", folder.as_deref())?;
    let create_with_bits = creates.is_some_and(Value::is_on).then(|| bits(keysize, config.keysize)).transpose()?;
    signing::store_signature(config, &SignatureOrder { private, public, folder: None, create_with_bits })
        .map_err(text)?;
    Ok(true.into())
}

impl<'a> Context<'a> {
    fn admin(&self) -> KeyAdmin<'a> {
        KeyAdmin::new(&self.master.config, self.master.stores.clone())
    }

    fn store(&self) -> &KeyStore {
        &self.master.stores.keys
    }

    fn master_pem(&self) -> Result<Vec<u8>, String> {
        let on_file = self.store().master_pair(&self.master.config.id).1.read().map_err(text)?;
        Ok(on_file.unwrap_or_else(|| self.master.fleet.master().public_pem().into()))
    }

    fn new_pair(&self, keysize: Option<Value<'_>>) -> Result<(Value<'a>, MasterKey), String> {
        let pem = MasterKey::generate_pem(bits(keysize, *KEY_BITS.start())?, None).map_err(text)?;
        let key = MasterKey::from_pem(pem.expose(), None).map_err(text)?;
        let private = self.arena.str(String::from_utf8_lossy(pem.expose()));
        let public = self.arena.str(key.public_pem());
        Ok((self.arena.dict([(PRIVATE_KEY, private), ("pub", public)]).into(), key))
    }

    /// A caller never chooses a directory.
    fn require_pki_dir(&self, parameter: &str, folder: Option<&Path>) -> Result<(), String> {
        match folder.is_none_or(|folder| folder == self.master.config.pki_dir) {
            true => Ok(()),
            false => Err(format!("'{parameter}' must be in pki_dir itself; `master key` can use other directories")),
        }
    }

    fn announce(&self, action: Action, id: &MinionId) {
        audit::changed_key(self.user, action.name(), id);
        let (tag, data) = action.event(id);
        self.master.events.fire(tag, || data);
    }

    fn listing(&self, listing: Listing) -> Value<'a> {
        let ids = |ids: &[MinionId]| self.arena.strs(ids.iter().map(MinionId::as_str));
        self.arena.dict(listing.iter().map(|(status, listed)| (status.directory(), ids(listed)))).into()
    }

    fn sections(&self, sections: Sections) -> Value<'a> {
        let arena = self.arena;
        let texts = |keys: Vec<_>| arena.dict(keys.into_iter().map(|(name, text)| (arena.str(name), arena.str(text))));
        arena.dict(sections.into_iter().map(|(section, keys)| (section, texts(keys).into()))).into()
    }
}

/// A glob, several with commas between them, or a list of them.
fn globs(wanted: Value<'_>) -> Result<String, String> {
    match wanted {
        Value::List(items) => Ok(items.iter().map(|item| item.to_string()).collect::<Vec<_>>().join(",")),
        Value::Str(_) | Value::Int(_) => Ok(wanted.to_string()),
        _ => Err("'match' must be a glob or a list of globs".into()),
    }
}

/// As in Salt, a size below the least counts as the least.
fn bits(keysize: Option<Value<'_>>, default: u32) -> Result<u32, String> {
    let Some(size) = given(keysize) else { return Ok(default) };
    let bits = size.parse().ok().map(|bits: u32| bits.max(*KEY_BITS.start())).filter(|bits| KEY_BITS.contains(bits));
    bits.ok_or_else(|| format!("'keysize' must be a number up to {}, not '{}'", KEY_BITS.end(), shorten(&size)))
}

fn given(argument: Option<Value<'_>>) -> Option<String> {
    argument.filter(|value| value.is_truthy()).map(|value| value.to_string())
}

fn text(error: impl ToString) -> String {
    error.to_string()
}
