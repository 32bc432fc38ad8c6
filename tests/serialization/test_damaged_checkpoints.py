"""Under memory and CPU limits, a damaged file raises a ValueError that names it and changes nothing."""

import bz2
import copy
import io
import json
import sys
import zipfile
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pytest

import fastopt
from fastopt import Group, schedules
from reference import compute_state_fingerprint, run_steps
from subprocesses import run_isolated

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux resource limits")
MEMORY_MARGIN_BYTES, CPU_SECONDS = 100 * 2**20, 30


def create_optimizer(steps):
    lr = schedules.Join([0.1, schedules.Cosine(0.1, 9)], [1])
    return run_steps(fastopt.AdaBound([Group(np.ones(3, np.float32), ema_decay=0.5)], lr), steps)


def check_files(directory, allowed_result):
    """Load every file. `allowed_result` says which loads may succeed: "never", "intact" or "usable"."""
    import resource

    opt, saved_fingerprint = create_optimizer(1), compute_state_fingerprint(create_optimizer(3))
    before = compute_state_fingerprint(opt)
    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + MEMORY_MARGIN_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS,) * 2)
    for path in sorted(Path(directory).iterdir()):
        print(path.name, file=sys.stderr, flush=True)
        try:
            opt.load(path)
        except ValueError as error:
            assert str(path) in str(error)
            assert len(str(error)) < 1000
            assert compute_state_fingerprint(opt) == before
            continue
        assert allowed_result == "usable" or (
            allowed_result == "intact" and compute_state_fingerprint(opt) == saved_fingerprint
        )
        assert np.isfinite(run_steps(opt, 1).params).all()
        opt = create_optimizer(1)


@pytest.fixture
def checkpoint_bytes(tmp_path):
    create_optimizer(3).save(tmp_path / "good")
    return (tmp_path / "good").read_bytes()


@pytest.fixture
def members(checkpoint_bytes):
    with zipfile.ZipFile(io.BytesIO(checkpoint_bytes)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.fixture
def header(members):
    return json.loads(np.load(io.BytesIO(members["header.npy"])).tobytes())


@pytest.fixture
def check_contents(tmp_path):
    def write_and_check(contents, allowed_result="never"):
        (tmp_path / "damaged").mkdir()
        for index, content in enumerate(contents):
            (tmp_path / "damaged" / f"{index:05}").write_bytes(content)
        run_isolated(check_files, str(tmp_path / "damaged"), allowed_result)

    return write_and_check


def create_zip(members, compression=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def create_npy(description, data=b""):
    return b"\x93NUMPY\x01\x00" + len(description).to_bytes(2, "little") + description.encode() + data


def create_npy_with_shape(shape, dtype, data=b""):
    return create_npy(repr({"descr": dtype, "fortran_order": False, "shape": shape}), data)


def replace_header(members, header):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return create_zip(members | {"header.npy": create_npy_with_shape((len(text),), "|u1", text)})


@pytest.mark.slow
def test_truncation_at_every_length(checkpoint_bytes, check_contents):
    check_contents(checkpoint_bytes[:length] for length in range(len(checkpoint_bytes)))


@pytest.mark.slow
@pytest.mark.parametrize("compressed", [False, True])
def test_bit_flips_in_every_byte(compressed, checkpoint_bytes, members, check_contents, rng):
    content = create_zip(members) if compressed else checkpoint_bytes
    flips = enumerate(rng.choice([1, 4, 0x80, 0xFF], len(content)))
    check_contents(
        (content[:index] + bytes([content[index] ^ bits]) + content[index + 1 :] for index, bits in flips),
        "intact",
    )


def test_missing_or_mistyped_members(members, check_contents):
    invalid_members = [
        b"",
        b"text",
        create_npy_with_shape((3,), "<i4", bytes(12)),
        create_npy_with_shape((3,), "|O", bytes(24)),
        create_npy_with_shape((), "<f4", b"1234"),
    ]
    check_contents(
        [create_zip(members | {name: content}) for name in members for content in invalid_members]
        + [create_zip({key: members[key] for key in members.keys() - {name}}) for name in members]
    )


def test_members_with_huge_declared_shapes(members, check_contents):
    invalid_members = [
        *(
            create_npy_with_shape(shape, "<f4", bytes(12))
            for shape in [(2**28,), (2**62, 4), (10**30,), (-1, -3), (1,) * 99]
        ),
        *(
            create_npy_with_shape((2**60,), dtype)
            for dtype in ["|V0", "|S0", "<U0", [], [("a", "<f4", (0,))]]
        ),
        create_npy_with_shape((0, 2**60), "<f4"),
        create_npy_with_shape((1,), "|V2000000000"),
        create_npy("-" * 9000 + "1"),
        create_npy("not " * 900 + "1"),
        create_npy("[" * 190 + "-" * 3000 + "1" + "]" * 190),
        b"\x93NUMPY\x02\x00\xff\xff\xff\xff",
    ]
    check_contents(
        create_zip(members | {name: content})
        for name in ("header.npy", "value/0.npy")
        for content in invalid_members
    )


@pytest.mark.slow
def test_decompression_bombs(members, header, check_contents):
    zeros = create_npy_with_shape((2**25,), "<f4", bytes(2**27))
    # zipfile unpacks bzip2 without a limit, whatever size the archive states.
    bzip2 = bytearray(create_zip({"header.npy": bz2.compress(zeros, 1)}, zipfile.ZIP_STORED))
    bzip2[8] = bzip2[bzip2.rindex(b"PK\x01\x02") + 10] = zipfile.ZIP_BZIP2
    large_members = {
        f"{index}.npy": create_npy_with_shape((50_000,), "<f4", bytes(200_000)) for index in range(700)
    }
    header["state"]["params[0]"]["value"] = [{"array": str(index)} for index in range(700)]
    zip_bomb = create_zip(members | {"value/0.npy": zeros})
    check_contents(
        [zip_bomb, create_zip({"header.npy": zeros}), bzip2, replace_header(members | large_members, header)]
    )


def test_invalid_headers(members, header, check_contents):
    texts = [b"", b"null", b"[]", b"\xff\xfe{", b"[" * 100_000, b"9" * 100_000, b'{"format": 1}']
    others = [header | {"format": 0}, header | {"format": True}, header | {"rule": "x" * 500_000}]
    check_contents(replace_header(members, content) for content in texts + others)


def test_exponentially_nested_schedule(members, header, check_contents):
    lr = header["groups"][0]["lr"]
    for level in range(100, 160):
        lr = {"type": "Join", "id": level, "schedules": [lr, {"id": lr["id"]}], "boundaries": [1]}
    header["groups"][0] |= {"lr": lr, "base_lr": None}
    check_contents([replace_header(members, header)])


def iterate_key_paths(item, path=()):
    if isinstance(item, dict | list):
        for key in item if isinstance(item, dict) else range(len(item)):
            yield path, key
            yield from iterate_key_paths(item[key], (*path, key))


@pytest.mark.slow
def test_every_header_entry_removed_or_replaced(members, header, check_contents):
    invalid_values = [None, True, -1, 2**63, 10**400, np.nan, np.inf, "x", [], [[0]], {}, {"array": "header"}]

    def generate_variants():
        for path, key in iterate_key_paths(header):
            changed = copy.deepcopy(header)
            parent = reduce(getitem, path, changed)
            for value in invalid_values:
                parent[key] = value
                yield replace_header(members, changed)
            del parent[key]
            yield replace_header(members, changed)

    check_contents(generate_variants(), "usable")
