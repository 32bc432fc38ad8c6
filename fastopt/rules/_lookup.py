"""Resolves a rule from its name or class and lists its keyword arguments, for the adapters."""

from typing import Any

from fastopt._core.options import Options
from fastopt._core.signatures import get_signature
from fastopt._optimizer.optimizer import Optimizer
from fastopt.rules import RULES


def find_rule(rule: object, argument: str) -> type[Optimizer]:
    """Return the class for a name in `RULES` or a subclass of `Optimizer`. Errors refer to `argument`."""
    rule_class = RULES.get(rule.lower()) if isinstance(rule, str) else rule
    if not isinstance(rule_class, type) or not issubclass(rule_class, Optimizer) or rule_class is Optimizer:
        error = ValueError if isinstance(rule, str) else TypeError
        raise error(
            f"{argument} must be an optimizer class, such as fastopt.Adam, or one of {list(RULES)}, "
            f"not {rule!r}"
        )
    return rule_class


def get_keyword_defaults(rule: type[Optimizer]) -> dict[str, Any]:
    """Return the hyperparameters and options that the rule takes, with the defaults that it declares."""
    defaults: dict[str, Any] = dict.fromkeys(Options.__annotations__)
    # A subclass may forward keyword arguments to its bases.
    for cls in reversed(rule.__mro__):
        if (issubclass(cls, Optimizer) and cls.__init__ is not Optimizer.__init__) or cls is rule:
            for parameter in list(get_signature(cls).parameters.values())[1:]:
                if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                    defaults[parameter.name] = (
                        None if parameter.default is parameter.empty else parameter.default
                    )
    return defaults
