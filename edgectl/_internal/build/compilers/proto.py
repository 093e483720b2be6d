"""Compiles a stage's .proto into the code that decodes requests and calls its procedures.

Loading the chain has parsed the file already. build/proto/ has the parser and the C generator.
"""

from edgectl._internal.build.compilers import c
from edgectl._internal.build.compilers.interface import Compiled, Compiler, TenantSource
from edgectl._internal.build.targets import Target
from edgectl._internal.places import LIBS


def compile_tenant(target: Target, source: TenantSource) -> Compiled:
    """Gives the codec that all services share, and the tables that describe this one to it."""
    from edgectl._internal.build.proto import c_code  # slow to import

    assert source.service
    codec = c.compile_own(target, LIBS / "service/service.c", ())
    tables = c.compile_text(target, c_code.tables(source.service.schema), c_code.FLAGS)
    return Compiled([codec, tables])


COMPILER = Compiler("Protocol Buffers", compile_tenant=compile_tenant, stage_key="service")
