"""Compiles a stage's .proto files into the code that serves and calls their procedures.

Loading the chain has parsed the files already. build/proto/ has the parser and the generators.
"""

from edgectl._internal.build.compilers import c
from edgectl._internal.build.compilers.interface import Compiled, Compiler, TenantSource
from edgectl._internal.build.targets import Target
from edgectl._internal.places import LIBS


def compile_tenant(target: Target, source: TenantSource) -> Compiled:
    """Gives the parts of libs/service that the stage needs, and the tables that they interpret."""
    from edgectl._internal.build.proto import c_code  # slow to import

    procedures = source.procedures
    assert procedures
    for_streams = ["callee"] * procedures.on_stream + ["caller"] * bool(procedures.called)
    names = ["service", *for_streams, *["frames"] * bool(for_streams)]
    objects = [c.compile_own(target, LIBS / f"service/{name}.c", ()) for name in names]
    return Compiled([*objects, c.compile_text(target, c_code.tables(procedures), c_code.FLAGS)])


COMPILER = Compiler("Protocol Buffers", compile_tenant=compile_tenant, stage_key="service")
