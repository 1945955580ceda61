"""Python runs this as it starts, once `fusewright.mindspore` has put the folder on its path.

The process that MindSpore starts as its build server turns into ours, before it spends a second
or two on importing MindSpore. Any other goes on to the `sitecustomize` that this one hides.
"""

import importlib.machinery
import importlib.util
import os
import sys

if os.path.basename(sys.argv[0]) == "kernel_build_server_akg.py":
    python = os.environ["FUSEWRIGHT_PYTHON"]
    os.execv(python, [python, "-P", "-m", "fusewright.mindspore.server", *sys.argv[1:]])

sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
if (hidden := importlib.machinery.PathFinder.find_spec(__name__)) and hidden.loader:
    sys.modules[__name__] = importlib.util.module_from_spec(hidden)
    hidden.loader.exec_module(sys.modules[__name__])
