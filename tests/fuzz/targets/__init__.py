"""One module for each parser."""

import pkgutil

TARGETS = [module.name for module in pkgutil.iter_modules(__path__)]
