"""MindSpore's files, written and read by hand from the description of the format."""

import json
import math

import numpy as np

from tests.support.tensors import DTYPES

NAMES = {"Float32": "F32", "Float16": "F16", "BFloat16": "BF16", "Int64": "I64", "Bool": "BOOL"}
NAMES |= {"Int32": "I32", "UInt8": "U8", "Float64": "F64"}


def varint(value):
    value %= 2**64
    return bytes([value]) if value < 128 else bytes([value % 128 + 128]) + varint(value // 128)


def field(number, value):
    if isinstance(value, int):
        return varint(number * 8) + varint(value)
    return varint(number * 8 + 2) + varint(len(value)) + value


def record(name, dims, dtype, data):
    tensor = b"".join(field(1, n) for n in dims) + field(2, dtype.encode()) + field(3, data)
    return field(1, field(1, name.encode()) + field(2, tensor))


def ckpt(tensors):
    names = {np.dtype(DTYPES[tag]): name for name, tag in NAMES.items()}
    return b"".join(record(n, a.shape, names[a.dtype], a.tobytes()) for n, a in tensors.items())


def save_ranks(folder, ranks, name="net.ckpt"):
    for rank, tensors in enumerate(ranks):
        (folder / f"rank_{rank}").mkdir(parents=True, exist_ok=True)
        (folder / f"rank_{rank}" / name).write_bytes(ckpt(tensors))
    return folder


def entry(dev_matrix, tensor_map, size=0, **more):
    shard = {"opt_weight_shard_size": size, "opt_weight_shard_step": int(size != 0)}
    return {"dev_matrix": dev_matrix, "tensor_map": tensor_map, "field": 0} | shard | more


def save_strategy(path, entries, stage=0):
    operators = {"op": {"stage": stage, "parallel_strategy": []}}
    document = {"parallel_strategy_item": operators, "parallel_layout_item": entries}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"current_stage": 1} | document))
    return path


def shard_of(array, layout, rank):
    """What a rank of a stage holds, by the rule that MindSpore documents."""
    devices = layout["dev_matrix"]

    def parts_at(position):
        coordinates = np.unravel_index(position, devices)
        for axes in layout["tensor_map"]:
            part, count = 0, 1
            for axis in np.atleast_1d(axes):
                if axis != -1:
                    part = part * devices[-1 - axis] + coordinates[-1 - axis]
                    count *= devices[-1 - axis]
            yield part, count

    own = list(parts_at(rank))
    for dimension, (part, count) in enumerate(own):
        array = np.split(array, count, dimension)[part]
    if size := layout["opt_weight_shard_size"]:
        peers = [other for other in range(math.prod(devices)) if list(parts_at(other)) == own]
        size = len(peers) if size == -1 else size
        array = np.split(array, size)[peers.index(rank) % size]
    return array


def fields(data):
    def number(at):
        end = next(i for i in range(at, len(data)) if data[i] < 128) + 1
        value = sum((byte % 128) << 7 * i for i, byte in enumerate(data[at:end]))
        return value - 2**64 * (value >= 2**63), end

    found, at = {}, 0
    while at < len(data):
        tag, at = number(at)
        value, at = number(at)
        if tag % 8 == 2:
            value, at = data[at : at + value], at + value
        found.setdefault(tag // 8, []).append(value)
    return found


def load_ranks(folder):
    ranks = []
    for rank in range(len(list(folder.glob("rank_*")))):
        (path,) = (folder / f"rank_{rank}").iterdir()
        ranks.append({})
        for item in map(fields, fields(path.read_bytes())[1]):
            tensor = fields(item[2][0])
            array = np.frombuffer(tensor[3][0], DTYPES[NAMES[tensor[2][0].decode()]])
            ranks[-1][item[1][0].decode()] = array.reshape(tensor.get(1, ()))
    return ranks


def load_strategy(path):
    entries = {}
    for item in map(fields, fields(path.read_bytes())[3]):
        layout = fields(item[2][0])
        maps = [fields(data).get(1, []) for data in layout[2]]
        tensor_map = maps[0] if len(maps) == 1 else [axes for axes in maps if axes]
        entries[item[1][0].decode()] = entry(fields(layout[1][0])[1], tensor_map, layout[7][0])
    return entries
