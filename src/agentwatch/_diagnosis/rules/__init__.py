"""The diagnosis rules, one per module.

Each module defines the pure function `generate_findings(context: DiagnosisContext) -> Iterator[Finding]`.
"""

import importlib
import pkgutil
from collections.abc import Callable, Iterable

from agentwatch._diagnosis.context import DiagnosisContext
from agentwatch._diagnosis.finding import Finding


def load_rules() -> list[Callable[[DiagnosisContext], Iterable[Finding]]]:
    """Import every module of this package, and return their `generate_findings` functions."""
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    return [importlib.import_module(f"{__name__}.{name}").generate_findings for name in names]
