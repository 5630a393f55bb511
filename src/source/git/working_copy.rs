//! Writing out a revision of an operator's own repository. That repository is only read.

use std::path::{Path, PathBuf};

use git2::Repository;
use git2::build::CheckoutBuilder;

use super::fetch;
use super::refs::Commit;
use crate::config::Config;
use crate::model::text::shorten;

/// Fills `target` with a revision of the repository that `directory` is in. Gives the place there of `directory`, and
/// the start of the commit's id.
pub fn check_out(
    directory: &Path,
    revision: &str,
    target: &Path,
    config: &Config,
) -> Result<(PathBuf, String), String> {
    let shown = directory.display();
    let failed = |error: git2::Error| format!("cannot read the git repository of {shown}: {}", error.message());
    fetch::configure_libgit2(&config.cachedir, &config.limits).map_err(failed)?;
    let repository = Repository::discover(directory).map_err(failed)?;
    let real = |path: &Path| path.canonicalize().ok();
    let within = real(directory).and_then(|own| Some(own.strip_prefix(real(repository.workdir()?)?).ok()?.to_owned()));
    let within = within.ok_or_else(|| format!("{shown} is not in a working copy"))?;
    let commit = repository.revparse_single(revision).and_then(|found| found.peel_to_commit()).map_err(|error| {
        let hint = if repository.is_shallow() { "; it is a shallow clone, so fetch that revision first" } else { "" };
        format!("the repository of {shown} has no revision '{}': {}{hint}", shorten(revision), error.message())
    })?;
    let mut options = CheckoutBuilder::new();
    options.target_dir(target).force().recreate_missing(true).update_index(false).refresh(false);
    repository.checkout_tree(commit.as_object(), Some(&mut options)).map_err(failed)?;
    let place = target.join(within);
    // The revision may be from before the directory was made.
    std::fs::create_dir_all(&place).map_err(|error| format!("cannot make {}: {error}", place.display()))?;
    Ok((place, Commit::of(&commit).short()))
}
