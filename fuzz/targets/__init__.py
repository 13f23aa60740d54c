"""Each module has `SEEDS`, a dictionary of `WORDS`, and `check(data)`, which raises on a fault."""

import pkgutil

NAMES = sorted(module.name for module in pkgutil.iter_modules(__path__))
