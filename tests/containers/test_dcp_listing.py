"""Runs of records, against the values that Python's own pickler was given and the interpreter."""

import pickle
import random
import sys
import types

import numpy as np
import pytest

from ray_reshard.containers.dcp import listing as dcp_listing
from ray_reshard.containers.dcp import metadata as dcp_metadata
from ray_reshard.containers.pickles import emitter, reader, skimming
from ray_reshard.core.dtypes import BYTE
from ray_reshard.core.errors import DamagedCheckpointError, IncompleteCheckpointError, ReshardError
from ray_reshard.storage.local import LocalStore

METADATA = "torch.distributed.checkpoint.metadata"
MODULES = {
    "torch": ["Size", "float32"],
    "torch.distributed": [],
    "torch.distributed.checkpoint": [],
    "torch.distributed.checkpoint.filesystem": ["_StorageInfo"],
    METADATA: ["Metadata", "Tensor", "Properties", "ChunkStorageMetadata", "MetadataIndex"],
}
CLASSES = {
    name: type(name, (), {"__module__": module})
    for module, names in MODULES.items()
    for name in names
}
CLASSES["Size"].__reduce__ = lambda self: (type(self), (tuple(self.lengths),))
# The edges of each spelling of an integer, and bytes that look like opcodes.
NUMBERS = [1, 0x62, 0x94, 255, 256, 0x6862, 65535, 65536, 2**31 - 1, 2**31, 2**39, 2**44]


@pytest.fixture(autouse=True)
def picklable_classes_and_small_windows(monkeypatch):
    for name, classes in MODULES.items():
        module = types.ModuleType(name)
        vars(module).update({kind: CLASSES[kind] for kind in classes})
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(skimming, "_WINDOW", 9000)
    monkeypatch.setattr(reader, "_MAX_WINDOW", 9000)


def make(kind, **fields):
    value = CLASSES[kind]()
    vars(value).update(fields)
    return value


def random_metadata(seed, most=60, name_parts=(1, 1, 1, 9, 60)):
    """Return the metadata, and for each chunk its name, start, shape, file, offset and length."""
    rng = random.Random(seed)
    entries, stored, rows = {}, [], []
    files = [f"__{rank}_0.distcp" for rank in range(5)]
    for number in range(6):
        name = f"é{number}" + "obj)." * rng.choice(name_parts)
        ndim = rng.choice([0, 1, 2, 2, 3, 4, 12]) if number else 2
        draws = range(rng.randrange(most) if number else 50)
        starts = dict.fromkeys(tuple(rng.choices([0, *NUMBERS], k=ndim)) for _ in draws)
        chunks = []
        for index, start in enumerate(starts):
            shape, file = tuple(rng.choices(NUMBERS, k=ndim)), rng.choice(files)
            offset, length = rng.choices(NUMBERS, k=2)
            rows.append((name, start, shape, file, offset, length))
            chunks.append(make("ChunkStorageMetadata", offsets=size(start), sizes=size(shape)))
            fqn = name if rng.random() < 0.3 else name.encode().decode()
            key = make("MetadataIndex", fqn=fqn, index=index, offset=size(start))
            info = make("_StorageInfo", relative_path=file, offset=offset, length=length)
            stored.append((key, info))
        properties = make("Properties", dtype=CLASSES["float32"])
        entries[name] = make("Tensor", properties=properties, size=size([1] * ndim), chunks=chunks)
    rng.shuffle(stored)
    return make("Metadata", state_dict_metadata=entries, storage_data=dict(stored)), rows


def size(lengths):
    return make("Size", lengths=list(lengths))


def decode(tmp_path, data):
    (tmp_path / "metadata").write_bytes(data)
    return dcp_listing.decode(LocalStore().stat(str(tmp_path / "metadata")))


def rows_of(listing):
    rows = []
    for row, number in enumerate(listing.tensor):
        name, _, whole = listing.tensors[number]
        box = [tuple(part[row, : len(whole)].tolist()) for part in (listing.start, listing.shape)]
        rows.append((name, *box, *listing.item(row)))
    return rows


@pytest.fixture
def skimmed(monkeypatch):
    """How many records each load that did not start again took as runs."""
    counts, run = [], skimming._Skimmer._run

    def counting(self):
        root = run(self)
        counts.append(sum(len(records) for records, _ in self._runs))
        return root

    monkeypatch.setattr(skimming._Skimmer, "_run", counting)
    return counts


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("protocol", [2, 4])
def test_the_listing_is_what_was_pickled(tmp_path, seed, protocol):
    metadata, rows = random_metadata(seed)
    assert rows_of(decode(tmp_path, pickle.dumps(metadata, protocol))) == rows


def test_most_records_are_taken_as_runs_across_frames_and_batches(tmp_path, skimmed):
    metadata, rows = random_metadata(3, most=3000, name_parts=[1, 9])  # At most 255 bytes.
    assert rows_of(decode(tmp_path, pickle.dumps(metadata, 4))) == rows
    assert skimmed[0] > 1.8 * len(rows) > 2000


def test_a_shared_part_of_a_record_is_left_to_the_interpreter(tmp_path, skimmed):
    metadata, rows = random_metadata(0)
    chunks = next(iter(metadata.state_dict_metadata.values())).chunks
    chunks.append(chunks[-3])
    assert rows_of(decode(tmp_path, pickle.dumps(metadata, 4))) == rows
    assert skimmed == []


def test_damage_has_the_same_outcome_with_runs_as_without(tmp_path, monkeypatch, skimmed):
    def outcome(data, shortest_run):
        monkeypatch.setattr(skimming, "_MIN_RUN", shortest_run)
        try:
            listing = decode(tmp_path, data)
        except ReshardError as error:
            return type(error)
        return rows_of(listing), listing.tensors

    rng, sound = random.Random(0), pickle.dumps(random_metadata(1, most=12)[0], 4)
    ends = [at + 2 for at in range(len(sound)) if sound[at : at + 2] == b"ub"]
    after_records = [b"0", b"00", b"\x94", b"\x940", b"a", b"s", b"\x85", b"Nb", b"N", b"q\5", b"("]
    for _ in range(150):
        data = bytearray(sound)
        if rng.random() < 0.4:
            at = rng.choice(ends)
            data[at:at] = rng.choice(after_records)
        else:
            data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        assert outcome(data, 1) == outcome(data, 10**9)
    assert sum(map(bool, skimmed)) > 30


@pytest.mark.parametrize("number", [-1, -(2**35), 2**44 + 1, 2**47, 2**70, True])
def test_a_bad_number_inside_a_run_is_refused(tmp_path, number):
    metadata, _ = random_metadata(0)
    list(metadata.storage_data.values())[40].offset = number
    with pytest.raises(DamagedCheckpointError, match="negative, huge or no integer"):
        decode(tmp_path, pickle.dumps(metadata, 4))


def test_a_chunk_without_a_file_is_named(tmp_path):
    metadata, _ = random_metadata(0)
    key = list(metadata.storage_data)[40]
    del metadata.storage_data[key]
    with pytest.raises(DamagedCheckpointError, match="no file") as caught:
        decode(tmp_path, pickle.dumps(metadata, 4))
    assert f"{key.offset.lengths} of tensor {key.fqn!r}" in str(caught.value)


def test_metadata_that_is_cut_short_is_unfinished(tmp_path):
    data = pickle.dumps(random_metadata(0)[0], 4)
    with pytest.raises(IncompleteCheckpointError):
        decode(tmp_path, data[: data.rindex(b"ub", 0, -500)])


@pytest.mark.parametrize("seed", range(4))
def test_repeated_records_are_spelt_as_single_ones_are(seed):
    _, rows = random_metadata(seed, most=900)
    rows = [(name, number, start, *item) for number, (name, start, _, *item) in enumerate(rows)]
    before = [str(number) for number in range(37)]  # The next entry of the memo is spelt "%".
    records = [dcp_metadata.storage_record(*row) for row in rows]
    blocks = [list(zip(*rows[at : at + 700], strict=True)) for at in range(0, len(rows), 700)]
    repeated = {emitter.Repeated(dcp_metadata.storage_record, blocks): None}
    assert emitter.dumps([before, repeated]) == emitter.dumps([before, dict(records)])


def test_written_metadata_is_read_back_as_runs(tmp_path, skimmed):
    metadata, rows = dcp_metadata.Metadata(), []
    for name in map(str, range(300)):
        chunks = [((n, 0), (1, 300), f"__{n}_0.distcp", len(rows) << 24, 9) for n in range(20)]
        metadata.tensors[name] = dcp_metadata.TensorEntry(
            BYTE, (20, 300), *zip(*chunks, strict=True)
        )
        rows += [(name, *chunk) for chunk in chunks]
    assert rows_of(decode(tmp_path, dcp_metadata.encode(metadata))) == rows
    assert skimmed[0] > len(rows)


def test_row_keys_order_rows_of_any_size():
    rows = np.random.default_rng(0).choice([-1, 0, 5, 2**44], (500, 6))
    ranks = np.unique(dcp_listing.row_keys(rows.T), return_inverse=True)[1]
    assert np.array_equal(ranks, np.unique(rows, axis=0, return_inverse=True)[1].ravel())
