import re

import pytest

from fusewright.errors import UnsupportedError
from fusewright.runtime.kernel import Kernel
from fusewright.targets.ascend import toolchain as ascend_tools
from fusewright.targets.ascend.compilation import SimulatedAscendCompilation
from fusewright.targets.ascend.simulator import simulated
from fusewright.targets.options import Options


@pytest.fixture(scope="session")
def toolchain():
    """The folder of the vendor's package."""
    try:
        ascend_tools.translator()
        return ascend_tools.vendor_tool("bishengir-opt").parent.parent
    except UnsupportedError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def accepted(toolchain):
    """Compiles a graph, has the vendor's passes take it, and returns its simulated kernel."""
    library = b"".join(path.read_bytes() for path in toolchain.glob("lib/meta_op.ai?.c220.bc"))

    def build(graph, signature, options=None):
        compilation = SimulatedAscendCompilation(graph, signature, options or Options())
        lowered = ascend_tools.lower_for_device(compilation.module.text, compilation.device)
        assert "memref.alloc" not in lowered, "a buffer was given no address"
        assert "hivm.hir.wait_flag" in lowered or "hivm.hir.pipe_barrier" in lowered
        # The passes let through some operations that the device has no routine for.
        assert not re.findall(r"hivm\.hir\.(?:v\w+|load|store|mmad|fixpipe|nd2nz)", lowered)
        for routine in re.findall(r"func\.func private @(\w+)", lowered):
            assert f"_mlir_ciface_{routine}".encode() in library, routine
        return Kernel(simulated(compilation.module, signature))

    return build
