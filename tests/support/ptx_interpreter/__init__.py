"""Executes the text of PTX with NumPy, all threads of a grid at once.

`cuda-sim` starts from LLVM IR, so it cannot see a fault in the translation to PTX. This can.
It knows the instructions that our kernels compile to, and fails on any other.
"""

from tests.support.ptx_interpreter.grid import PtxModule
from tests.support.ptx_interpreter.memory import PtxFault

__all__ = ["PtxFault", "PtxModule"]
