"""In a clone, loads the folder `flowsheets/` beside the package as `idaes_estim.flowsheets`.

An installed package has that folder inside it, and Python then passes over this file. A symbolic link would
do the same, but Git on Windows makes none by default.
"""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

_spec = spec_from_file_location(__name__, Path(__file__).parents[1] / "flowsheets" / "__init__.py")
assert _spec is not None and _spec.loader is not None
sys.modules[__name__] = module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[__name__])
