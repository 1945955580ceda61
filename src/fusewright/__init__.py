"""A graph-kernel fusion compiler.

`__init__.pyi` lists the public names. Each is imported when it is first used, so a program loads
only the front end that it needs.
"""

import lazy_loader

from fusewright.system import forks  # noqa: F401 (a fork must wait for those imports)

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
