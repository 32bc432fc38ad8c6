"""The samples that each release stored load completely, and resume to the values that it computed.

Never rewrite a sample.
"""

import pickle
import shutil
import zipfile
from functools import cache
from pathlib import Path

import joblib
import numpy as np
import pytest

from stored_samples import SAMPLES

RELEASES = sorted(Path(__file__).parent.glob("*.zip"))


@pytest.fixture(scope="module")
def extract_release(tmp_path_factory):
    @cache
    def extract(release):
        directory = tmp_path_factory.mktemp(release.stem)
        shutil.unpack_archive(release, directory)
        return directory, pickle.loads((directory / "expected").read_bytes())

    return extract


def list_samples(release):
    with zipfile.ZipFile(release) as archive:
        names = {Path(name).parts[0] for name in archive.namelist() if Path(name).parts}
    for name in sorted(names - {"expected"}):
        marks = [pytest.mark.peers] if name.startswith("torch_") else []
        yield pytest.param(release, name, id=f"{release.stem}-{name}", marks=marks)


@pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")
@pytest.mark.parametrize(
    ("release", "name"), [sample for release in RELEASES for sample in list_samples(release)]
)
def test_stored_sample_resumes_to_its_expected_values(extract_release, release, name):
    directory, expected = extract_release(release)
    _, _, load, resume = SAMPLES[name]
    values = resume(load(directory / name))
    for key, value in expected[name].items():
        if np.asarray(value).dtype.kind == "f":
            tolerance = 1e-6 if np.asarray(value).dtype == np.float32 else 1e-12
            if release.stem == "94c71fa" and "ams" in name.lower() and not name.endswith(".joblib"):
                # 94c71fa stored AMSGrad's second moment in bfloat16, and it is now in full precision.
                tolerance = 2e-2 if key.endswith((" 2", " n", "narrow")) else 1e-5
            if name.lower().removeprefix("torch_int8_").startswith(("muon", "soap")):
                tolerance = 1e-5  # These depend on the summation order of matrix products.
            if name.startswith("narrow") and not key.startswith("opened"):
                tolerance = 2e-2  # Releases may use different noise to round int8 state.
            np.testing.assert_allclose(values[key], value, tolerance, tolerance / 10, err_msg=key)
        else:
            np.testing.assert_equal(values[key], value, err_msg=key)


def test_format_1_joblib_optimizer_raises_only_if_detached_from_its_model():
    """In the file, `parted` holds its weight as an attribute, and `pair` in its optimizer's list."""
    stored = joblib.load(Path(__file__).with_name("94c71fa_holders.joblib"))
    model, (weights, opt) = stored.pop("parted"), stored.pop("pair")
    with pytest.raises(RuntimeError, match="rebind"):
        model.opt.step([np.ones(2)])
    model.opt.rebind([model.w])
    model.opt.step([np.ones(2)])
    opt.step([[np.ones(2)]])
    assert model.w.tolist() == weights[0].tolist() == [-1, -1]
