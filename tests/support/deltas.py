"""Steps of a run, a reader of deltas that follows the manual, and a writer of slime's."""

import json
import zlib
from pathlib import Path

import blake3
import ml_dtypes
import numpy as np
import xxhash
import zstandard

import ray_reshard
from benchmarks.models import llama_config, llama_shapes
from tests.support.tensors import save_file

SMALL = llama_config(2, 64, 96, 8, 4, 256)


def trained(config=SMALL, seed=0):
    rng = np.random.default_rng(seed)
    return {
        name: (0.02 * rng.standard_normal(shape, np.float32)).astype(ml_dtypes.bfloat16)
        for name, shape in llama_shapes(config).items()
    }


def stepped(tensors, seed, share=0.01, most=1):
    """Return tensors in which that share of the elements has moved by up to `most` last bits."""
    rng, result = np.random.default_rng(seed), {}
    for name, array in tensors.items():
        bits = array.copy().reshape(-1).view(f"u{array.itemsize}")
        places = np.flatnonzero(rng.random(len(bits)) < share)
        moves = rng.integers(1, most + 1, len(places)) * rng.choice([-1, 1], len(places))
        bits[places] += moves.astype(bits.dtype)
        result[name] = bits.view(array.dtype).reshape(array.shape)
    return result


def save(folder, tensors, config=SMALL):
    save_file(folder / "model.safetensors", tensors)
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_run(folder, count, config=SMALL, **changes):
    """Write `step_0` and so many steps after it, and return the tensors of each."""
    steps = [trained(config)]
    for number in range(count):
        steps.append(stepped(steps[-1], number, **changes))
    for number, tensors in enumerate(steps):
        save(folder / f"step_{number}", tensors, config)
    return steps


def save_chain(folder, count, config=SMALL):
    """Write a run, and `delta_N` for each step after the first, each on the one before."""
    steps, base = save_run(folder, count, config), folder / "step_0"
    for number in range(1, count + 1):
        delta = folder / f"delta_{number}"
        ray_reshard.convert(folder / f"step_{number}", delta, to="delta", base=base)
        base = delta
    return steps


def size_of(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())


def flip(file, at):
    """Change one bit, and keep the file's size."""
    data = bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)


ROW = np.dtype("u1,<u4,<u4,<u8,<u4")


def index_of(folder):
    plain = zstandard.decompress((folder / "index.delta").read_bytes())
    end = 8 + int.from_bytes(plain[:8], "little")
    return json.loads(plain[8:end]), np.frombuffer(plain[end:], ROW).copy()


def save_index(folder, contents, rows):
    text = json.dumps(contents).encode()
    put_index(folder, zstandard.compress(len(text).to_bytes(8, "little") + text + rows.tobytes()))


def put_index(folder, data):
    (folder / "index.delta").write_bytes(data)
    edit_head(folder, index=xxhash.xxh3_128_hexdigest(data))


def edit_head(folder, **changes):
    head = folder / "delta.json"
    head.write_text(json.dumps(json.loads(head.read_text()) | changes))


def rebuilt_by_the_manual(folder, base):
    """Return the tensors of a delta, and the kinds of its blocks. `base` has the base's arrays."""
    contents, rows = index_of(folder)
    files = sorted(folder.glob("changes-*.delta"))
    stored, rows, arrays, kinds = b"".join(map(Path.read_bytes, files)), iter(rows), [], set()
    for name, shape, *key in contents["arrays"]:
        dtype = np.dtype(getattr(ml_dtypes, name, name))
        array = base[key[0]].copy() if any(key) else np.empty(shape, dtype)
        elements, count = (
            array.reshape(-1).view(f"u{dtype.itemsize}"),
            contents["block"] // dtype.itemsize,
        )
        for first in range(0, len(elements), count):
            kind, length, plain, expected, record_hash = next(rows).tolist()
            record, stored, block = stored[:length], stored[length:], elements[first:][:count]
            assert xxhash.xxh3_64_intdigest(record) % 2**32 == record_hash
            data = record if kind in (0, 4) else zstandard.decompress(record)
            assert len(data) == plain
            _apply(block, kind, np.frombuffer(data, np.uint8))
            assert xxhash.xxh3_64_intdigest(block) == expected
            kinds.add(kind)
        arrays.append(array)
    assert not stored
    return {name: arrays[n] for name, n in contents["step"]["tensors"].items()}, kinds


def _apply(block, kind, data):
    def joined(planes):
        return planes.reshape(block.itemsize, -1).T.copy().view(block.dtype).ravel()

    def differences(numbers):
        return (numbers >> 1) ^ -(numbers & 1)

    if kind == 1:
        gap_count, count, _ = data[:12].view("<u4").tolist()
        gaps, codes, wide = np.split(data[12:], [gap_count, gap_count + (count + 1) // 2])
        places = (np.cumsum(gaps.astype(int) + (gaps < 255)) - 1)[gaps < 255]
        numbers = np.stack([codes & 15, codes >> 4], axis=1).ravel()[:count].astype(block.dtype) + 1
        numbers[numbers == 16] = joined(wide)
        block[places] += differences(numbers)
    elif kind == 2:
        block += differences(joined(data))
    elif kind:
        block[:] = joined(data) if kind == 3 else data.view(block.dtype)


_CHECKSUMS = {
    "xxh3-128": xxhash.xxh3_128_hexdigest,
    "blake3": lambda data: blake3.blake3(data).hexdigest(),
    "adler32": lambda data: f"{zlib.adler32(data):08x}",
}


def save_slime_version(run, version, new, old, encoding="xor", checksum="xxh3-128", frames=None):
    """Write `weight_vN` as slime's trainer does, in two files. `frames` replace some contents."""
    changed = {}
    for name in new:
        after, before = (np.frombuffer(side[name].tobytes(), np.uint8) for side in (new, old))
        places = np.flatnonzero(after != before).astype("<u4")
        plain = len(places).to_bytes(4, "little") + places.tobytes() + after[places].tobytes()
        plain = (frames or {}).get(name, (after ^ before).tobytes() if encoding == "xor" else plain)
        if len(places):
            changed[name] = np.frombuffer(zstandard.compress(plain, 1), np.uint8)
    folder, weight_map = run / f"weight_v{version:06}", {}
    folder.mkdir(parents=True, exist_ok=True)
    groups = [names for names in ([*changed][::2], [*changed][1::2]) if names]
    for number, names in enumerate(groups):
        file = f"model-{number:05}-of-{len(groups):05}.safetensors"
        checksums = {name: _CHECKSUMS[checksum](new[name].tobytes()) for name in names}
        save_file(folder / file, {name: changed[name] for name in names}, checksums)
        weight_map |= dict.fromkeys(names, file)
    metadata = {"version": f"{version:06}", "base_version": f"{version - 1:06}"}
    metadata |= {
        "delta_encoding": encoding,
        "compression_format": "zstd",
        "checksum_format": checksum,
    }
    index = {"metadata": metadata, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder
