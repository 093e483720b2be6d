//! All that it takes to load a version of a chain again: in this daemon's successor, or from the
//! snapshots of another host.

use crate::bundle::manifest::Manifest;
use crate::bundle::settings::Secrets;
use crate::bundle::{Bundle, Position};
use crate::control::loader::Loader;
use crate::services::tls::TicketSecret;
use anyhow::{Context, Result};
use mma::Descriptors;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;

const ADOPTED_SPARES: usize = 2;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Recipe {
    /// As `Chain::number`.
    pub number: u32,
    pub secrets: Secrets,
    pub ticket_secret: Option<TicketSecret>,
    /// Of the manifest, with the operator's groups.
    pub fingerprint: String,
}

/// `F` is an open file, or its index among the files that are handed over. The files are kept open
/// because the agent deletes a bundle that only a draining version uses.
#[derive(Serialize, Deserialize)]
pub(crate) struct Source<F = File> {
    pub recipe: Recipe,
    bundle: F,
    /// The operator's bundles, as they were when the version was loaded.
    before: Option<F>,
    after: Option<F>,
}

pub(crate) fn fingerprint(manifest: &Manifest) -> Result<String> {
    Ok(hex::encode(Sha256::digest(serde_json::to_vec(manifest)?)))
}

fn open_file(path: &Path) -> Result<File> {
    File::open(path).with_context(|| format!("cannot read {}", path.display()))
}

fn open_bundle(file: &File) -> Result<Bundle> {
    Bundle::open(format!("/proc/self/fd/{}", file.as_raw_fd()).as_ref())
}

impl<F> Source<F> {
    fn map<G>(&self, mut convert: impl FnMut(&F) -> Result<G>) -> Result<Source<G>> {
        Ok(Source {
            recipe: self.recipe.clone(),
            bundle: convert(&self.bundle)?,
            before: self.before.as_ref().map(&mut convert).transpose()?,
            after: self.after.as_ref().map(&mut convert).transpose()?,
        })
    }
}

impl Source {
    /// The source of a version that `loader` loads from the bundle at `path`.
    pub(crate) fn new(loader: &Loader, path: &Path, recipe: Recipe) -> Result<Self> {
        Self::with_operators_groups(loader, open_file(path)?, recipe)
    }

    fn with_operators_groups(loader: &Loader, bundle: File, recipe: Recipe) -> Result<Self> {
        let before = loader.required_before.as_deref().map(open_file).transpose()?;
        let after = loader.required_after.as_deref().map(open_file).transpose()?;
        Ok(Self { recipe, bundle, before, after })
    }

    /// The same bundle between the operator's groups that `loader` has, if those are other groups.
    pub(crate) fn renewed(&self, loader: &Loader) -> Result<Option<Self>> {
        let mut new =
            Self::with_operators_groups(loader, self.bundle.try_clone()?, self.recipe.clone())?;
        if [&self.before, &self.after, &new.before, &new.after].iter().any(|file| file.is_some()) {
            new.recipe.fingerprint = fingerprint(&new.open()?.manifest)?;
        }
        Ok((new.recipe.fingerprint != self.recipe.fingerprint).then_some(new))
    }

    pub(crate) fn open(&self) -> Result<Bundle> {
        let mut bundle = open_bundle(&self.bundle)?;
        for (file, position) in [(&self.before, Position::Before), (&self.after, Position::After)] {
            if let Some(file) = file {
                bundle.add_required(open_bundle(file)?, position)?;
            }
        }
        Ok(bundle)
    }

    /// For a version that has another host's snapshots. It takes no new clients, so it keeps few spares.
    pub(crate) fn open_adopted(&self) -> Result<Bundle> {
        let mut bundle = self.open()?;
        bundle.manifest.pool.warm = bundle.manifest.pool.warm.min(ADOPTED_SPARES);
        Ok(bundle)
    }

    pub(crate) fn hand_over(&self, files: &mut Descriptors) -> Result<Source<usize>> {
        self.map(|file| Ok(files.add(file)?))
    }
}

impl Source<usize> {
    pub(crate) fn take_over(&self, files: &mut Descriptors) -> Result<Source> {
        self.map(|&index| Ok(files.take(index)?.into()))
    }
}
