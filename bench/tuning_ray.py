"""Time Ray Tune's PBT on the workload of test_tuning.py, and print the seconds that follow its start-up."""

import os
import pickle
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

MEMBERS, ROUNDS, STATE_SIZE = 10, 10, 700_000  # 2.8 MB of float32


def turn_off_outside_requests(home):
    # Without this file Ray asks three clouds' metadata services where it is, even with statistics off.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
    os.environ.update(
        HOME=home,
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on Linux too: use loopback, and seek no outward route
        TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1",
    )


def time_ray(synchronous):
    with tempfile.TemporaryDirectory() as home:
        turn_off_outside_requests(home)  # before the import, which reads the environment
        import ray

        # Looking for a TPU also leads to a metadata service.
        ray.init(
            "local",
            num_cpus=2,
            resources={"TPU": 0},
            include_dashboard=False,
            log_to_driver=False,
            _temp_dir=home,
        )
        try:
            start = time.perf_counter()
            assert not make_tuner(home, synchronous).fit().errors
            return time.perf_counter() - start
        finally:
            ray.shutdown()


def make_tuner(storage, synchronous):
    from ray import tune

    class Member(tune.Trainable):
        def setup(self, config):
            self.weights, self.rng = np.ones(STATE_SIZE, np.float32), np.random.default_rng()

        def step(self):
            return {"score": self.rng.random()}

        def save_checkpoint(self, directory):
            Path(directory, "state").write_bytes(pickle.dumps(self.weights, protocol=5))

        def load_checkpoint(self, directory):
            self.weights = pickle.loads(Path(directory, "state").read_bytes())

        def reset_config(self, config):
            return True

    space = {"lr": tune.loguniform(1e-5, 1e-1), "decay": tune.uniform(0, 0.1)}
    scheduler = tune.schedulers.PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=1,
        hyperparam_mutations=space,
        quantile_fraction=0.2,
        synch=synchronous,
        log_config=False,
    )
    return tune.Tuner(
        Member,  # with a whole CPU each: a share that lets all members live at once is slower
        param_space=space,
        tune_config=tune.TuneConfig(
            metric="score", mode="max", scheduler=scheduler, num_samples=MEMBERS, reuse_actors=True
        ),
        run_config=tune.RunConfig(storage_path=storage, stop={"training_iteration": ROUNDS}, verbose=0),
    )


if __name__ == "__main__":
    print(time_ray(sys.argv[1] == "synchronous"))
