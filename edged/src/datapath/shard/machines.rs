//! A shard's part in handing microVMs to the daemon's successor. They cannot be parked, so they go on
//! running. Such an instance's image has no lines, and its machines follow the image.

use super::Shard;
use super::arrival::Imported;
use crate::datapath::context::WorkerContext;
use crate::datapath::instances::InstanceId;
use pool::pipeline::Pipeline;

impl Shard {
    /// Takes the machines of an instance whose image still holds. The worker must stay frozen until
    /// `return_machines`.
    pub fn lend_machines(&mut self, id: InstanceId) -> Option<Pipeline> {
        let instances = &mut self.lifecycle.instances;
        instances.copied.contains(id).then(|| instances.lend_sandboxes(id))?
    }

    pub fn return_machines(&mut self, id: InstanceId, machines: Pipeline) {
        self.lifecycle.instances.return_sandboxes(id, machines);
    }

    /// Gives an imported instance its machines, unless it is gone. Its first turn has the worker watch
    /// their descriptors.
    pub fn attach_machines(
        &mut self,
        imported: Imported,
        machines: &mut Option<Pipeline>,
        context: &mut WorkerContext,
    ) {
        let id = imported.id;
        let awaits_them = self.has(imported) && !self.lifecycle.instances[id].has_sandboxes();
        let Some(mut pipeline) = machines.take_if(|_| awaits_them) else { return };
        let lifecycle = &mut self.lifecycle;
        pipeline.set_middlebox(lifecycle.scope.chain.manifest.is_middlebox());
        pipeline.set_clock(lifecycle.instances[id].clock);
        pipeline.expect_output();
        lifecycle.pool.count_adopted();
        lifecycle.instances.attach_running(id, pipeline, &mut context.resources.arena);
        lifecycle.report_memory();
        lifecycle.enqueue(id, context);
    }
}
