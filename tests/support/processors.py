"""The processors that tests build for."""

import dataclasses

from fusewright.llvm.processor import PROCESSORS
from fusewright.runtime.system import host_processor
from fusewright.targets.cpu.compilation import CpuCompilation

RUNNABLE = [name for name, cpu in PROCESSORS.items() if cpu.features <= host_processor().features]


class SmallCaches(CpuCompilation):
    """Takes the paths for arrays that outgrow the caches, with arrays that do not."""

    @property
    def processor(self):
        return dataclasses.replace(
            super().processor, l2=4096, l3=8192, aligned_row_bytes=64, long_running=1000
        )
