//! Hands running microVMs over, after their instances' images. Both daemons' workers are frozen
//! meanwhile. `pool::microvm::handover` says why a failed reload leaves the machines as they were.

use crate::control::registry::ChainRegistry;
use crate::control::transfer::Importer;
use crate::datapath::worker::{MachineLoan, Member, NewMachines, Worker};
use crate::image::batch::Origin;
use anyhow::{Context, Result, ensure};
use mma::Descriptors;
use pool::pipeline::{Pipeline, RunningPipeline};
use serde::{Deserialize, Serialize};
use std::iter::repeat_with;
use std::sync::atomic::Ordering::SeqCst;

/// The microVMs of all instances that have any.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Machines(Vec<(Origin, RunningPipeline)>);

/// The slots of the versions that run in microVMs, and how many instances those have.
fn micro_vm_versions(registry: &ChainRegistry) -> (Vec<usize>, usize) {
    let all = registry.chains.values().flat_map(|entry| &entry.versions);
    let versions = all.filter(|version| version.chain.isolation.is_micro_vm());
    let instances = versions.clone().map(|version| version.chain.instance_count.load(SeqCst)).sum();
    (versions.map(|version| version.slot()).collect(), instances)
}

impl Machines {
    pub fn collect(registry: &mut ChainRegistry, files: &mut Descriptors) -> Result<Self> {
        let (slots, instances) = micro_vm_versions(registry);
        if instances == 0 {
            return Ok(Self::default());
        }
        let loan = || MachineLoan { slots: slots.clone(), lent: Vec::with_capacity(instances) };
        let mut loans = registry.command(repeat_with(loan), Worker::lend_machines);
        let mut described = Vec::new();
        for (worker, loan) in (0..).zip(&mut loans) {
            for (Member { slot, id }, pipeline) in &mut loan.lent {
                let origin = Origin { slot: *slot, worker, id: *id };
                described.push(pipeline.hand_over(files).map(|running| (origin, running)));
            }
        }
        registry.command(loans, Worker::return_machines);
        let described: Result<_, _> = described.into_iter().collect();
        Ok(Self(described.context("a microVM cannot be handed over")?))
    }

    pub fn restore(
        self,
        registry: &mut ChainRegistry,
        importer: &Importer,
        files: &mut Descriptors,
    ) -> Result<()> {
        // An instance that was left without its machines would go on in new ones, and so lose its state.
        let (_, instances) = micro_vm_versions(registry);
        ensure!(self.0.len() == instances, "an instance has come without its microVMs");
        if instances == 0 {
            return Ok(());
        }
        let mut lists: Vec<_> = repeat_with(NewMachines::new).take(registry.workers()).collect();
        for (origin, running) in self.0 {
            let (worker, imported) =
                importer.locate(origin).context("a microVM has come without its instance")?;
            let chain = &registry.version(imported.slot as usize)?.chain;
            let pipeline = Pipeline::take_over(&chain.templates, &running, files)
                .with_context(|| format!("chain {}", chain.manifest.name))?;
            lists[worker].push((imported, Some(pipeline)));
        }
        let left = registry.command(lists, Worker::attach_machines);
        ensure!(left.iter().flatten().all(|(_, left)| left.is_none()), "a microVM was not taken");
        Ok(())
    }
}
