//! Everything that changes a mirror's stores: fetching, mending and repacking.

use std::error::Error;
use std::fs::File;
use std::sync::Arc;

use git2::Repository;

use super::fetch::{self, FetchError, Progress};
use super::mirror::Mirror;
use super::refs::{Offer, Refs, View};
use super::repack::{self, Chore};
use super::store::{self, Store};
use super::{folder, local};

/// Holds the mirror's lock.
pub struct Writer<'m> {
    mirror: &'m Mirror,
    _lock: File,
}

impl<'m> Writer<'m> {
    pub fn lock(mirror: &'m Mirror, progress: &Progress) -> Result<Self, String> {
        let lock = mirror.folder.lock(progress.deadline).map_err(|error| mirror.folder.fault(error))?;
        Ok(Writer { mirror, _lock: lock })
    }

    /// The remote's refs as they are now. If nothing changed, it is the very view of the last fetch.
    pub fn fetch(&self, progress: &Progress) -> Result<Arc<View>, String> {
        let Some(store) = self.newest_store() else { return self.renew(progress) };
        store.verify();
        let repository = store.open_to_write().map_err(|error| store.report_damage(error.message()));
        let damage = match (repository, store.damage()) {
            (Ok(repository), None) => match self.fetch_into(&repository, &store, progress) {
                Err(FetchError::Objects(cause)) => cause,
                Err(FetchError::Remote(cause)) => return Err(cause),
                Ok(view) => return Ok(view),
            },
            (_, damage) => damage.unwrap_or_default().to_owned(),
        };
        let renewed = self.renew(progress)?;
        let damage = crate::model::text::sanitize(&damage);
        tracing::warn!("the mirror of {} was damaged and has been fetched afresh: {damage}", self.mirror.remote);
        Ok(renewed)
    }

    pub fn tidy(&self, chore: Chore, view: &View, progress: &Progress) -> Result<Arc<View>, String> {
        let Chore::Merge { kept } = chore else { return self.renew(progress) };
        let merge = || -> Result<_, Box<dyn Error>> {
            let new = store::create(&self.mirror.folder.draft())?;
            repack::merge(&view.store().open_to_write()?, &kept, &new)?;
            save_tips(&new, view.refs())?;
            Ok(self.mirror.view_of(self.adopt_draft()?, view.refs().clone()))
        };
        merge().map_err(|error| {
            view.store().report_damage(&format!("it cannot be repacked: {error}"));
            self.mirror.folder.fault(error)
        })
    }

    fn newest_store(&self) -> Option<Arc<Store>> {
        let path = self.mirror.folder.stores().ok()?.pop()?;
        let served = self.mirror.newest().ok().map(|view| view.store().clone());
        served.filter(|store| store.path == path).or_else(|| Store::lease(path, self.mirror.alarm.clone()).ok())
    }

    fn fetch_into(
        &self,
        repository: &Repository,
        store: &Arc<Store>,
        progress: &Progress,
    ) -> Result<Arc<View>, FetchError> {
        let offer = fetch::download(repository, &self.mirror.remote, progress)?;
        let served = self.mirror.newest().ok().filter(|view| Arc::ptr_eq(view.store(), store));
        if let Some(view) = served.filter(|view| view.refs().came_from(&offer)) {
            return Ok(view);
        }
        let refs = self.accept(repository, &offer).map_err(FetchError::Objects)?;
        store.note_new_packs().map_err(|error| FetchError::Objects(self.mirror.folder.fault(error)))?;
        Ok(self.mirror.view_of(store.clone(), refs))
    }

    /// The old store stays as it is, and in use, until the new one is whole.
    fn renew(&self, progress: &Progress) -> Result<Arc<View>, String> {
        let folder = &self.mirror.folder;
        let build = || {
            let repository = store::create(&folder.draft()).map_err(|error| folder.fault(error.message()))?;
            let offer = fetch::download(&repository, &self.mirror.remote, progress)
                .map_err(|(FetchError::Remote(cause) | FetchError::Objects(cause))| cause)?;
            let refs = self.accept(&repository, &offer)?;
            self.bring_along(&repository, progress)?;
            Ok(self.mirror.view_of(self.adopt_draft().map_err(|error| folder.fault(error))?, refs))
        };
        build().inspect_err(|_| _ = folder.draft())
    }

    /// Copies the commits that are served or ruled, which the remote may have dropped. What is damaged stays behind.
    fn bring_along(&self, new: &Repository, progress: &Progress) -> Result<(), String> {
        let Ok(old) = self.mirror.newest() else { return Ok(()) };
        let copied = local::copy(&old.store().path, &self.mirror.kept_commits(), new, progress);
        copied.or_else(|error| if old.store().is_sound() { Err(self.mirror.folder.fault(error)) } else { Ok(()) })
    }

    fn accept(&self, repository: &Repository, offer: &Offer) -> Result<Refs, String> {
        let refs = Refs::of(repository, offer, &self.mirror.remote.refspecs);
        let refs = refs.map_err(|error| error.message().to_owned())?;
        save_tips(repository, &refs).map_err(|error| self.mirror.folder.fault(error))?;
        Ok(refs)
    }

    fn adopt_draft(&self) -> std::io::Result<Arc<Store>> {
        Store::lease(self.mirror.folder.adopt_draft()?, self.mirror.alarm.clone()).inspect(|store| store.trust())
    }
}

/// libgit2 needs refs only to tell the remote what it has. One file for them all leaves no locks behind.
fn save_tips(repository: &Repository, refs: &Refs) -> std::io::Result<()> {
    let tips: std::collections::BTreeSet<_> = refs.commits().map(|commit| commit.to_string()).collect();
    let text: String = tips.iter().map(|tip| format!("{tip} refs/tips/{tip}\n")).collect();
    folder::replace(&repository.path().join("packed-refs"), &text, |_| Ok(()))
}
