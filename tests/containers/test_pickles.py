import argparse
import collections
import pickle
import struct
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ray_reshard.containers.pickles.emitter import dumps, segments
from ray_reshard.containers.pickles.objects import Blob, Global, Instance
from ray_reshard.containers.pickles.reader import load_bytes, load_file
from ray_reshard.containers.pickles.state import flatten, plain_value
from ray_reshard.core.errors import DamagedCheckpointError, ReshardError, UnsupportedError
from ray_reshard.storage.local import LocalStore
from tests.support.torch_files import Named, pickled

KEYS = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.text() | st.binary()
PLAIN = st.recursive(
    KEYS | st.floats(allow_nan=False) | st.integers(-(2**3000), 2**3000),
    lambda inner: (
        st.lists(inner) | st.lists(inner).map(tuple) | st.sets(KEYS) | st.dictionaries(KEYS, inner)
    ),
    max_leaves=12,
)
QUICK = settings(max_examples=60, derandomize=True, deadline=None)


def flat(value):
    root = load_bytes(pickle.dumps(value, 4), "state.pkl")
    return flatten(root, "state.pkl", lambda instance: instance.kind.name == "_reconstruct")


@QUICK
@given(value=PLAIN, protocol=st.integers(2, 5))
def test_plain_values_are_read_as_pickle_wrote_them(value, protocol):
    assert load_bytes(pickle.dumps(value, protocol), "x") == value


@QUICK
@given(value=PLAIN)
def test_pickle_reads_what_is_emitted(value):
    assert pickle.loads(dumps(value)) == value
    assert pickle.loads(b"".join(segments(value))) == value


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_long_pickle_is_read_across_windows(tmp_path, protocol):
    value = {f"key {n}": ("x" * (n % 3000), n, n / 7, 2**n % 10**30) for n in range(0, 9000, 3)}
    (tmp_path / "a").write_bytes(pickle.dumps(value, protocol))
    assert load_file(LocalStore().stat(str(tmp_path / "a"))) == value
    assert pickle.loads(dumps(value)) == value


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_payloads_stay_in_the_file(tmp_path, protocol):
    payloads = [np.random.default_rng(n).bytes(n) for n in (0, 5, 300, 5000, 70_000, 3 << 20)]
    data = pickle.dumps(payloads, protocol)
    (tmp_path / "a").write_bytes(data)
    blobs = load_file(LocalStore().stat(str(tmp_path / "a")))
    assert all(type(blob) is Blob for blob in blobs)
    assert [data[blob.offset : blob.offset + blob.length] for blob in blobs] == payloads
    assert [blob.data for blob in blobs] == [*payloads[:3], None, None, None]


def test_nothing_is_imported_or_called(tmp_path):
    made = tmp_path / "made"
    data, _ = pickled([Named("os.mkdir")(str(made)), Named("this.s")])
    call, constant = load_bytes(data, "x")
    assert (call.kind, call.args) == (Global("os", "mkdir"), (str(made),))
    assert constant == Global("this", "s")
    assert not made.exists()
    assert "this" not in sys.modules


def test_text_that_is_no_unicode_is_named_and_left_out():
    state = flat({"path": "\udc80", "step": 1})
    assert (state.values, list(state.skipped)) == ({"step": 1}, ["path"])


def test_objects_are_inert_and_hashable():
    data = pickle.dumps({"args": argparse.Namespace(layers=2), frozenset([1]): 0}, 4)
    (_, args), (key, _) = load_bytes(data, "x").items()
    assert args.fields == {"layers": 2}
    assert type(key) is Instance


SHARED_TUPLES = b"K\x01" + b"q\x00h\x00\x86" * 90
BOMBS = {
    "a memo index of four billion": b"Nr\xff\xff\xff\xff.",
    "a length of exabytes": b"\x8e" + struct.pack("<Q", 1 << 62) + b".",
    "a key nested 100,000 deep": b"})" + b"\x85" * 100_000 + b"Ns.",
    "a key of 2**90 parts": b"}" + SHARED_TUPLES + b"Ns.",
    "a set item of 2**90 parts": b"\x8f(" + SHARED_TUPLES + b"\x90.",
    "a value of 2**90 parts": SHARED_TUPLES + b".",
    "a value nested 100,000 deep": b")" + b"\x85" * 100_000 + b".",
    "a list inside itself": b"]q\x00h\x00a.",
    "a huge integer": b"\x8b" + struct.pack("<I", 10**5) + b"\x01" * 10**5 + b".",
    "keys with one hash": pickle.dumps({n * (2**61 - 1): 0 for n in range(99)}, 2)[2:],
    "one list copied often": b"cbuiltins\nset\nq\x00]("
    + b"N" * 50_000
    + b"e\x85q\x01"
    + b"h\x00h\x01R" * 50_000
    + b".",
    "one string used often": pickle.dumps(["x" * 100_000] * 10_000, 2)[2:],
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_bombs_are_refused(bomb):
    with pytest.raises(ReshardError, match=r"bomb\.pkl"):
        plain_value(load_bytes(b"\x80\x04" + BOMBS[bomb], "bomb.pkl"), "bomb.pkl")


def test_every_truncation_is_refused():
    data = pickle.dumps({"a": [1.5, 70_000, "text", b"bytes", collections.OrderedDict(b=2)]}, 3)
    for length in range(len(data)):
        with pytest.raises(DamagedCheckpointError, match="not a sound pickle"):
            load_bytes(data[:length], "x")


def test_state_is_flattened_as_a_distributed_checkpoint_does_it():
    array = np.zeros(2)
    state = flat(
        {
            "model": collections.OrderedDict({"a.b": array}),
            "optim": {"state": {0: {"m": array}}, "groups": [{"lr": np.float64(0.5), "p": [0]}]},
            "betas": (0.9, {"x": 1}),
            "by_epoch": {1: 0.1},
            "empty": {},
            "args": argparse.Namespace(),
        }
    )
    assert list(state.tensors) == ["model.a.b", "optim.state.0.m"]
    assert state.values == {
        "optim.groups.0.lr": 0.5,
        "optim.groups.0.p": [0],
        "betas": (0.9, {"x": 1}),
        "by_epoch": {1: 0.1},
        "empty": {},
    }
    assert state.paths["model.a.b"] == ("model", "a.b")
    assert state.paths["optim.state.0.m"] == ("optim", "state", "0", "m")
    assert state.paths["optim.groups.0.lr"] == ("optim", "groups", 0, "lr")
    assert "argparse.Namespace" in state.skipped["args"]


@pytest.mark.parametrize(
    "state", [{"a.b": 1, "a": {"b": 2}}, {"a": {0: np.zeros(1), "0": np.zeros(1)}}]
)
def test_two_entries_with_one_flat_name_are_refused(state):
    with pytest.raises(UnsupportedError, match=r"both would be called 'a\.[b0]'"):
        flat(state)
