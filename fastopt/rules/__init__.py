"""The update rules, one family per module. `fastopt._core.rule.Rule` describes their declarations."""

from fastopt._optimizer.optimizer import Optimizer
from fastopt.rules.adabelief import AdaBelief
from fastopt.rules.adabound import AdaBound, AMSBound
from fastopt.rules.adadelta import Adadelta
from fastopt.rules.adafactor import Adafactor
from fastopt.rules.adagrad import Adagrad
from fastopt.rules.adam import Adam, AdamW, AMSGrad
from fastopt.rules.adamax import Adamax
from fastopt.rules.asgd import ASGD
from fastopt.rules.custom import define_rule
from fastopt.rules.lion import Lion
from fastopt.rules.muon import Muon
from fastopt.rules.nadam import NAdam
from fastopt.rules.prodigy import Prodigy
from fastopt.rules.radam import RAdam
from fastopt.rules.rmsprop import RMSprop
from fastopt.rules.rprop import Rprop
from fastopt.rules.schedule_free import ScheduleFreeAdamW, ScheduleFreeSGD
from fastopt.rules.sgd import SGD, Momentum, Nesterov
from fastopt.rules.soap import SOAP
from fastopt.rules.trust_ratios import LAMB, LARS

__all__ = [
    "ASGD",
    "LAMB",
    "LARS",
    "RULES",
    "SGD",
    "SOAP",
    "AMSBound",
    "AMSGrad",
    "AdaBelief",
    "AdaBound",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Lion",
    "Momentum",
    "Muon",
    "NAdam",
    "Nesterov",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "Rprop",
    "ScheduleFreeAdamW",
    "ScheduleFreeSGD",
    "define_rule",
]

RULES: dict[str, type[Optimizer]] = {
    name.lower(): value
    for name, value in globals().items()
    if isinstance(value, type) and issubclass(value, Optimizer) and value is not Optimizer
}
"""Every optimizer class, by its name in lower case."""
