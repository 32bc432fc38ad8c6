"""The five systems of the PBT paper learn, and their commands work."""

import re

import pytest

from fastopt import tune
from subprocesses import run_python

pytestmark = pytest.mark.frameworks

SMALL_RUN_ARGUMENTS = ["--population", "2", "--rounds", "2"]


def train_one_round(system, rng, **config):
    return system.train(system.init(config, rng), config, rng)[0]


def test_a3c_learns(import_example, rng):
    system = import_example("a3c").A3C("breakout", 60_000, actor_count=2)
    state = train_one_round(system, rng, lr=5e-3, entropy_cost=0.01, unroll=5)
    assert system.test(state, {}) > 2 * system.compute_baselines()["Random policy"]


@pytest.mark.parametrize("name", ["Unreal", "Feudal"])
def test_maze_agents_learn(name, import_example, rng):
    system = getattr(import_example(name.lower()), name)("Empty-Random-5x5", 20_000, True)
    state = train_one_round(system, rng, lr=3e-3, entropy_cost=0.003, unroll=8, intrinsic_weight=0.3)
    assert system.test(state, {}) > 0.7 > 0.55 > system.compute_baselines()["Random policy"]


def test_transformer_learns(import_example, dictionary_path, rng):
    translation = import_example("translation")
    system = translation.Translation(translation.read_entries(dictionary_path), 80)
    state = train_one_round(
        system, rng, lr=3e-3, attention_dropout=0.05, layer_dropout=0.05, relu_dropout=0.05
    )
    assert system.test(state, {}) > 90 > 10 > system.compute_baselines()["Copy of the source"]


def test_gan_learns(import_example, image_directory, rng):
    system = import_example("gan").GAN(import_example("image_data").load_fashion_mnist(image_directory), 300)
    state = train_one_round(system, rng, generator_lr=2e-3, critic_lr=2e-3)
    assert system.test(state, {}) > 2 * system.compute_baselines()["Untrained generator"]


@pytest.fixture
def run_example(pbt_directory, tmp_path):
    """Return a function that runs an example and returns its printed results by method."""

    def run(name, *arguments, directory="runs"):
        output = run_python(
            pbt_directory / f"{name}.py",
            *SMALL_RUN_ARGUMENTS,
            "--directory",
            tmp_path / directory,
            *arguments,
        )
        return dict(re.findall(r"(.*), seed 0: (.*)", output))

    return run


@pytest.mark.parametrize(
    ("name", "arguments", "sample_files"),
    [
        ("a3c", "--steps 320 --workers 2", []),
        ("unreal", "--steps 640 --game Empty-5x5", []),
        ("feudal", "--steps 640 --game Empty-5x5", []),
        ("translation", "--steps 3 --data {dictionary_path}", ["samples.txt"]),
        ("gan", "--steps 3 --data {image_directory}", ["samples.png"]),
    ],
)
def test_command_compares_plots_and_resumes(
    name, arguments, sample_files, run_example, dictionary_path, image_directory, tmp_path
):
    arguments = [
        argument.format(dictionary_path=dictionary_path, image_directory=image_directory)
        for argument in arguments.split()
    ]
    assert list(run_example(name, *arguments)) == ["PBT", "Random search"]
    (system_directory,) = (tmp_path / "runs").iterdir()
    assert sorted(path.name for path in system_directory.glob("*.png")) == ["curves.png", "schedule.png"]
    assert [path.name for path in system_directory.glob("pbt-0/samples.*")] == sample_files
    pbt_history, search_history = (
        tune.load(system_directory / run, state=False).history for run in ("pbt-0", "search-0")
    )
    pbt_configs, search_configs = (
        [record.config for record in history] for history in (pbt_history, search_history)
    )
    assert pbt_configs[:2] == search_configs[:2] == search_configs[2:]

    run_example(name, *arguments, "--rounds", "3", "--methods", "pbt")
    extended = tune.load(system_directory / "pbt-0", state=False)
    assert (len(extended.history), extended.failures) == (6, [])
    assert [record.started for record in extended.history[:4]] == [record.started for record in pbt_history]


def test_dask_cluster_runs_actors_and_matches_local_run(
    run_example, dictionary_path, pbt_directory, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(pbt_directory.parents[1] / "tests" / "tune")
    from dask_processes import Processes

    arguments = ["translation", "--steps", "20", "--data", dictionary_path, "--methods", "pbt"]
    with Processes(tmp_path) as cluster:
        cluster.add_worker(nanny=True)  # A nanny starts the worker as a daemon process.
        assert "PBT" in run_example("a3c", "--steps", "320", "--methods", "pbt", "--dask", cluster.address)
        cluster_output = run_example(*arguments, "--dask", cluster.address)
    assert cluster_output == run_example(*arguments, directory="local") != {}


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("translation", "--data {}/nothing", "Install Debian's trans-de-en"),
        ("gan", "--data {}", "lacks train-images"),
        ("a3c", "--rounds 0", "must be at least 1"),
        ("unreal", "--workers 0", "must be at least 1"),
    ],
)
def test_invalid_arguments_exit_with_message(name, arguments, message, import_example, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        import_example(name).main([argument.format(tmp_path) for argument in arguments.split()])
    assert message in capsys.readouterr().err
