"""Hyperparameter tuning for any model: searches, successive halving and Population Based Training."""

from .api import grid_search, halving, pbt, random_search, replay
from .controller import Controller, Trial
from .errors import DirectoryError
from .loading import load, read_history
from .options import RunOptions
from .plots import plot_hyperparameters, plot_lineage, plot_schedule, plot_scores
from .record import Record
from .result import Result
from .schedulers.exploit import Ranking, Tournament, Truncation, TTest
from .schedulers.explore import Perturb
from .schedulers.multifrequency import MultiFrequency
from .schedulers.pb2 import PB2
from .schedulers.race import Race
from .service import Job, attach, submit
from .space.distributions import Distribution, choice, lograndint, loguniform, randint, uniform
from .space.entries import constant, fixed

__all__ = [
    "PB2",
    "Controller",
    "DirectoryError",
    "Distribution",
    "Job",
    "MultiFrequency",
    "Perturb",
    "Race",
    "Ranking",
    "Record",
    "Result",
    "RunOptions",
    "TTest",
    "Tournament",
    "Trial",
    "Truncation",
    "attach",
    "choice",
    "constant",
    "fixed",
    "grid_search",
    "halving",
    "load",
    "lograndint",
    "loguniform",
    "pbt",
    "plot_hyperparameters",
    "plot_lineage",
    "plot_schedule",
    "plot_scores",
    "randint",
    "random_search",
    "read_history",
    "replay",
    "submit",
    "uniform",
]

# Pickles then name the public module, so files can move without a migration.
for _name in __all__:
    globals()[_name].__module__ = __name__
