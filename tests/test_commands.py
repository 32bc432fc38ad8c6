"""The main job and `python -m fastopt`, as a user calls them."""

import base64
import gzip
import subprocess
import time
from html.parser import HTMLParser

import numpy as np
import pytest

import fastopt
import train_mlp
from fastopt import tune
from fastopt.__main__ import main
from fastopt._runtime.timing import format_duration


def parse_table(capsys):
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    return {row[0].lower(): row[1:] for row in rows if row and row[0].lower() in fastopt.RULES}


@pytest.mark.slow
def test_every_rule_matches_numpy_accuracy_on_digits(capsys):
    train_mlp.main(["--epochs", "8"])
    rows = parse_table(capsys)
    assert list(rows) == list(fastopt.RULES)
    for accuracy, _, plain_accuracy, *_ in rows.values():
        assert float(accuracy[:-1]) > 80
        assert float(accuracy[:-1]) == pytest.approx(float(plain_accuracy[:-1]), abs=3)


def test_idx_directory_is_read(tmp_path, capsys):
    labels = np.arange(200, dtype=np.uint8) % 10
    images = 255 * np.eye(16, dtype=np.uint8)[labels].reshape(-1, 4, 4)
    for name, array in [("images-idx3", images), ("labels-idx1", labels)]:
        content = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
        (tmp_path / f"train-{name}-ubyte.gz").write_bytes(gzip.compress(content))
        (tmp_path / f"t10k-{name}-ubyte").write_bytes(content)
    train_mlp.main([str(tmp_path), "--rules", "Adam"])
    assert parse_table(capsys)["adam"][0] == "100.0%"


def test_missing_idx_file_is_named(tmp_path, capsys):
    with pytest.raises(SystemExit):
        train_mlp.main([str(tmp_path)])
    assert "lacks train-images-idx3-ubyte.gz" in capsys.readouterr().err


def test_bench_prints_time_and_bandwidth_per_rule_and_size(capsys):
    main(["bench", "--rules", "SGD", "amsgrad", "--sizes", "10", "5000", "--dtype", "float64"])
    assert {name: len(cells) for name, cells in parse_table(capsys).items()} == {"sgd": 6, "amsgrad": 6}


@pytest.mark.parametrize("arguments", [[], ["bench", "--sizes", "0"], ["bench", "--rules", "adan"]])
def test_bench_rejects_invalid_arguments(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)


def test_durations_have_three_significant_digits():
    written = [format_duration(seconds) for seconds in (8.4e-7, 1.2e-5, 9.996e-4, 0.1234, 75)]
    assert written == ["0.84 us", "12.0 us", "1.00 ms", "123 ms", "75.0 s"]


MARKUP = "<img src=x onerror=\"document.title='run'\"></pre><script>document.title='run'</script> & \x1b[2J é"


@pytest.fixture
def stored_run(tmp_path):
    def train(total, config, rng):
        if config["lr"] > 0.3:
            raise ValueError(MARKUP)
        return total + config["lr"], {"gain": total + config["lr"], MARKUP: 1}

    space = {"lr": tune.loguniform(0.01, 1), "note": [MARKUP], "opt": [None, {"beta": tune.uniform(0, 1)}]}
    options = {"population": 8, "rounds": 5, "mode": "max", "metric": "gain", "directory": tmp_path}
    return tune.pbt(lambda config, rng: 0, train, space, **options)


def test_tune_prints_status_without_unpickling(stored_run, tmp_path, capsys, monkeypatch):
    monkeypatch.delattr("pickle.load")
    main(["tune", str(tmp_path)])
    out = capsys.readouterr().out
    assert f"PBT, not running: 40 trials finished, {len(stored_run.failures)} of them failed" in out
    assert "Each trial is one round of one member; members so far: 8." in out
    assert f"{stored_run.best_score:.6g}, from trial {stored_run.lineage[-1].trial}" in out
    assert f"ValueError: {MARKUP}".replace("\x1b", r"\x1b") in out
    assert "\x1b" not in out


def test_tune_shows_live_run_from_first_trial(tmp_path, capsys):
    def objective(config):
        main(["tune", str(tmp_path), "--html"])
        return config["x"]

    assert not tune.grid_search(objective, {"x": [1, 2]}, mode="min", directory=tmp_path).failures
    assert capsys.readouterr().out.count("Grid search, running, 1 in progress") == 2
    assert "In progress" in (tmp_path / "report.html").read_text("utf-8")


def test_tune_reports_directory_without_run(tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["tune", str(tmp_path)])
    assert "holds no tuning run" in capsys.readouterr().err


class PageParser(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def render_in_chromium(path):
    """Return the page as the browser has built it. It may resolve no name and call no service."""
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-background-networking", "--no-first-run"]
    offline += [
        "--disable-component-update",
        "--no-proxy-server",
        f"--user-data-dir={path.parent / 'profile'}",
    ]
    command = [
        "chromium",
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        *offline,
        "--dump-dom",
        path.as_uri(),
    ]
    return subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()


@pytest.mark.parametrize(
    "read",
    [lambda path: path.read_text("utf-8"), pytest.param(render_in_chromium, marks=pytest.mark.frameworks)],
)
def test_html_report_is_self_contained_and_escaped(read, stored_run, tmp_path):
    main(["tune", str(tmp_path), "--html", str(tmp_path / "page.html")])
    page = PageParser(read(tmp_path / "page.html"))
    images = [attributes for tag, attributes in page.tags if tag == "img"]
    assert [image["alt"] for image in images] == ["Scores", "Score by hyperparameter", "Lineage", "Schedule"]
    assert all(base64.b64decode(image["src"].split(",")[1]).startswith(b"\x89PNG") for image in images)
    assert not {tag for tag, _ in page.tags} & {"script", "link", "a", "iframe"}
    assert f"ValueError: {MARKUP}" in page.text
    assert page.text.count(MARKUP.replace("\x1b", r"\x1b")) > 5


def test_html_report_of_halving_has_no_schedule(tmp_path):
    options = {"trials": 3, "rounds": 3, "mode": "min", "directory": tmp_path}
    tune.halving(
        lambda config, rng: 0, lambda state, config, rng: (0, config["x"]), {"x": range(9)}, **options
    )
    main(["tune", str(tmp_path), "--html"])
    page = PageParser((tmp_path / "report.html").read_text("utf-8"))
    titles = [attributes["alt"] for tag, attributes in page.tags if tag == "img"]
    assert titles == ["Scores", "Score by hyperparameter"]


def test_watch_rewrites_refreshing_report_until_run_ends(tmp_path, monkeypatch):
    pages = []

    def finish_run(seconds):
        pages.append((tmp_path / "report.html").read_text("utf-8"))
        controller.tell(trial, None, 1.5)
        controller.close()

    with tune.Controller({}, population=1, rounds=1, mode="min", directory=tmp_path) as controller:
        trial = controller.ask()
        monkeypatch.setattr(time, "sleep", finish_run)
        main(["tune", str(tmp_path), "--html", "--watch"])
    (live_page,), final_page = pages, (tmp_path / "report.html").read_text("utf-8")
    refresh_tag = ("meta", {"http-equiv": "refresh", "content": "5"})
    assert refresh_tag in PageParser(live_page).tags
    assert refresh_tag not in PageParser(final_page).tags
    assert "not running: 1 trials finished" in final_page


def test_html_report_escapes_surrogates(tmp_path):
    space = {"name\udc80": ["file\udc80", "other"]}
    tune.grid_search(len, space, mode="min", directory=tmp_path / "run\udc80")
    main(["tune", str(tmp_path / "run\udc80"), "--html"])
    assert r"file\udc80" in (tmp_path / "run\udc80/report.html").read_text("utf-8")
