"""PyTorch's files without torch, through the standard library's pickle and zipfile."""

import io
import pickle
import struct
import tarfile
import zipfile
from collections import defaultdict
from pathlib import Path

import numpy as np

_STORAGES = {"float32": "FloatStorage", "float16": "HalfStorage", "int64": "LongStorage"}
_STORAGES |= {"bfloat16": "BFloat16Storage", "uint8": "ByteStorage"}
_METADATA = "torch.distributed.checkpoint.metadata"


class Named:
    """A global that need not exist."""

    def __init__(self, path):
        self.module, _, self.name = path.rpartition(".")

    def __call__(self, *args, state=None):
        return Call(self, args, state)


class Call:
    def __init__(self, function, args, state):
        self.parts = (function, args, state)

    def __reduce__(self):
        return self.parts


class Storage:
    def __init__(self, array):
        self.array = array


class _Pickler(pickle._Pickler):
    def __init__(self, file):
        super().__init__(file, protocol=2)
        self.storages = []

    def persistent_id(self, value):
        if isinstance(value, Persistent):
            return value.saved_id
        if not isinstance(value, Storage):
            return None
        self.storages.append(value.array)
        kind = Named(f"torch.{_STORAGES[value.array.dtype.name]}")
        return "storage", kind, str(len(self.storages) - 1), "cpu", value.array.size

    def save(self, value, save_persistent_id=True):
        if isinstance(value, Named):
            self.write(f"c{value.module}\n{value.name}\n".encode())
        else:
            super().save(
                tensor(value) if isinstance(value, np.ndarray) else value, save_persistent_id
            )


def tensor(array, *, flags=None, shape=None):
    """A column-major array keeps its strides, as in torch."""
    array = array.copy(order="A")
    strides = tuple(stride // array.itemsize for stride in array.strides)
    args = (Storage(array.ravel(order="A")), 0, shape or array.shape, strides, False, {})
    return Named("torch._utils._rebuild_tensor_v2")(*args, *([flags] if flags else []))


def pickled(value):
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    return file.getvalue(), pickler.storages


class _Stream(io.BytesIO):
    """Unable to go back, zipfile puts each CRC after its record, as torch does."""

    def seek(self, *_):
        raise OSError


def zipped(records, compression=zipfile.ZIP_STORED):
    file = _Stream()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in records.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data, compression)
    return file.getvalue()


def saved(value, compression=zipfile.ZIP_STORED, **records):
    data, storages = pickled(value)
    payloads = {f"data/{key}": array.tobytes() for key, array in enumerate(storages)}
    return zipped({"data.pkl": data, **payloads, "version": b"3\n", **records}, compression)


def save(path, value, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(saved(value, **options))
    return path


class Persistent:
    """What a pickle refers to by this id."""

    def __init__(self, saved_id):
        self.saved_id = saved_id


def _pickles(*values):
    return b"".join(pickled(value)[0] for value in values)


def _elements(array):
    return struct.pack("<q", array.size) + array.tobytes()


def saved_in_2017(array):
    """Return a file in the manner of PyTorch 0.1 to 0.4, with views of a flat float32 array."""
    kind, rebuild = Named("torch.FloatStorage"), Named("torch._utils._rebuild_tensor")
    whole = Persistent(("storage", kind, "77", "cpu", array.size, None))
    part = Persistent(("storage", kind, "77", "cpu", array.size, ("78", 5, 12)))
    parameter, matrix = Named("torch.nn.parameter.Parameter"), rebuild(whole, 1, (2, 3), (1, 4))
    state = {
        "matrix": matrix,
        "in_a_view": rebuild(part, 2, (5,), (2,)),
        "parameter": parameter(matrix, True),
        "variable": parameter(state=(matrix, None, None, True, False)),
        "by_state": Named("torch.FloatTensor")(state=(whole, 3, (4,), (1,))),
    }
    return _pickles(0x1950A86A20F9469CFC6C, 1001, {}, state, ["77"]) + _elements(array)


def saved_as_tar(array):
    """Return the tar of PyTorch 0.1, with views of a flat float32 array."""
    kind = Named("torch.FloatTensor")
    parameter = Named("torch.nn.parameter.Parameter")
    state = {"matrix": parameter(state=(Persistent("1"), None, None, True, False))}
    members = {
        "sys_info": _pickles({}),
        "pickle": _pickles(state | {"in_a_view": Persistent("2")}),
        "tensors": _pickles(2, (1, 77, kind))
        + struct.pack("<2i5q", 2, -1, 2, 3, 1, 4, 1)
        + _pickles((2, 78, kind))
        + struct.pack("<2i3q", 1, 0, 5, 2, 2),
        "storages": _pickles(1, (77, "cpu", Named("torch.FloatStorage")))
        + _elements(array)
        + _pickles([(78, 77, 5, 12)]),
    }
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w:", format=tarfile.PAX_FORMAT) as tar:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), 0.5  # Such a time takes an extended header.
            tar.addfile(member, io.BytesIO(data))
    return file.getvalue()


def dtensor(local, shape, placements, coordinates):
    """Each placement is a dimension, None for a replica, or a pickled placement."""
    module = "torch.distributed.tensor"
    kinds = {
        int: lambda dim: Named(f"{module}.Shard")(state={"dim": dim}),
        type(None): lambda _: Named(f"{module}.Replicate")(),
        Call: lambda placement: placement,
    }
    mesh = Named("torch.distributed.DeviceMesh")(state={"_coordinate_on_dim": list(coordinates)})
    fields = {"mesh": mesh, "placements": tuple(kinds[type(p)](p) for p in placements)}
    kind = Named(f"{module}.DTensor")
    return Named("torch._tensor._rebuild_from_type_v2")(
        Named("torch._utils._rebuild_wrapper_subclass"),
        kind,
        (kind, Named(f"torch.{local.dtype}"), shape),
        (None, {"_local_tensor": local, "_spec": Named(f"{module}.DTensorSpec")(state=fields)}),
    )


def save_dcp(folder, tensors, others=None, *, file_of=lambda item: "__0_0.distcp", **info):
    """`tensors` has a shape and a list of (start, array) for each name. `others` has bytes."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    files, entries, storage = defaultdict(bytearray), {}, {}

    def add(data, **index):
        name = file_of(len(storage))
        place = {"relative_path": name, "offset": len(files[name]), "length": len(data), **info}
        storage[Named(f"{_METADATA}.MetadataIndex")(state=index)] = Named("x._StorageInfo")(
            state=place
        )
        files[name] += data

    for name, data in (others or {}).items():
        entries[name] = Named(f"{_METADATA}.BytesStorageMetadata")()
        add(data, fqn=name)
    for name, (shape, chunks) in tensors.items():
        boxes = []
        for start, array in chunks:
            add(saved(array), fqn=name, offset=start)
            box = {"offsets": start, "sizes": array.shape}
            boxes.append(Named(f"{_METADATA}.ChunkStorageMetadata")(state=box))
        properties = Named(f"{_METADATA}.TensorProperties")(state=(Named(f"torch.{array.dtype}"),))
        fields = {"properties": properties, "size": shape, "chunks": boxes}
        entries[name] = Named(f"{_METADATA}.TensorStorageMetadata")(state=fields)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    fields = {"state_dict_metadata": entries, "storage_data": storage}
    (folder / ".metadata").write_bytes(pickled(Named(f"{_METADATA}.Metadata")(state=fields))[0])
    return folder


def in_rows(array, parts):
    """Return a tensor for `save_dcp`, cut evenly along dimension 0."""
    step = len(array) // parts
    rest = (0,) * (array.ndim - 1)
    return array.shape, [((at, *rest), array[at : at + step]) for at in range(0, len(array), step)]
