//! Loads a version of a chain and adds it to the chain registry: for the agent, or again from its
//! `Source`.

use crate::bundle::Bundle;
use crate::chain::Chain;
use crate::control::claims::Claimant;
use crate::control::protocol::{LoadReply, LoadRequest};
use crate::control::source::{Recipe, Source, fingerprint};
use crate::control::state::Control;
use crate::process::settings;
use anyhow::Result;
use pool::WarmPool;
use std::sync::Arc;

impl Control {
    /// Loads a version, fills its warm pools and adds it to the chain registry, where it waits for
    /// `/switch`. A trial load only finds out whether the chain would start: it makes no warm pools,
    /// and returns `None`.
    pub(super) fn load(&self, request: LoadRequest) -> Result<Option<LoadReply>> {
        let LoadRequest { bundle: path, secrets, ticket_secret, number, is_trial, serves_early } =
            request;
        self.await_release()?;
        let bundle = self.loader.open_bundle(&path)?;
        // Fails before the slow steps if the chain's addresses and ports are taken.
        self.registry().check_claims(Claimant { number, manifest: &bundle.manifest })?;
        let fingerprint = fingerprint(&bundle.manifest)?;
        let recipe = Recipe { number, secrets, ticket_secret, fingerprint };
        let source = Source::new(&self.loader, &path, recipe)?;
        let chain = self.load_chain(bundle, &source.recipe, is_trial)?;
        let other_chains: Vec<_> =
            self.registry().newest().filter(|other| other.number != number).cloned().collect();
        self.loader.check_memory(other_chains.iter().chain([&chain]).map(Arc::as_ref))?;
        if is_trial {
            return Ok(None);
        }
        let pools = if serves_early {
            self.loader.start_warm_pools(&chain, &self.workers)?
        } else {
            self.loader.fill_warm_pools(&chain, &self.workers)?
        };
        let loaded = self.add(chain, pools, source.into(), None)?;
        settings::return_free_memory();
        Ok(Some(loaded))
    }

    /// Likewise for a bundle from `source`, which this daemon or its predecessor has loaded before.
    pub(crate) fn load_again(
        &self,
        bundle: Bundle,
        source: Arc<Source>,
        slot: Option<usize>,
    ) -> Result<LoadReply> {
        let chain = self.load_chain(bundle, &source.recipe, false)?;
        let pools = self.loader.fill_warm_pools(&chain, &self.workers)?;
        self.add(chain, pools, source, slot)
    }

    fn load_chain(&self, bundle: Bundle, recipe: &Recipe, is_trial: bool) -> Result<Arc<Chain>> {
        let Recipe { number, secrets, ticket_secret, .. } = recipe;
        Ok(self.loader.load(bundle, secrets, ticket_secret.clone(), *number, is_trial)?.into())
    }

    fn add(
        &self,
        chain: Arc<Chain>,
        pools: Vec<WarmPool>,
        source: Arc<Source>,
        slot: Option<usize>,
    ) -> Result<LoadReply> {
        // Each worker's scheduler must learn of new tenants in the order of their indices, so `add`
        // gets them all. A trial or a failed load may have registered some.
        let tenants = self.loader.tenants().all.clone();
        let memory = chain.warm_pools_size();
        let mut registry = self.registry();
        let slot = registry.add(chain, pools, &tenants, slot)?;
        registry.version(slot)?.source = Some(source);
        Ok(LoadReply { slot, memory })
    }
}
