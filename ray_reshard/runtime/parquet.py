"""Writing a flat Parquet table and reading it back, as pyarrow is as slow to import as numpy."""

import io
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ray_reshard.core.arrays import Ints

_MARK = b"PAR1"
_PAGE_ROWS = 1 << 16
# The numbers of parquet.thrift.
_INT64, _BYTE_ARRAY, _OPTIONAL, _UTF8, _UINT_64 = 2, 6, 1, 0, 14
_PLAIN, _RLE, _RLE_DICTIONARY = 0, 3, 8
_DATA_PAGE, _DICTIONARY_PAGE = 0, 2


class Names(NamedTuple):
    """A column of strings, as places in `names`. -1 is a null."""

    names: Sequence[str]
    places: Ints


Column = Names | NDArray[np.int64] | NDArray[np.uint64]


class _Long(int):
    """Thrift's i64. Any other integer is an i32."""


def encode(columns: Mapping[str, Column], rows: int) -> bytes:
    """Return one row group, uncompressed, with a CRC for each page."""
    out, chunks = bytearray(_MARK), []
    schema: list[dict[int, Any]] = [{4: "schema", 5: len(columns)}]
    for name, column in columns.items():
        start, is_text = len(out), isinstance(column, Names)
        kind, meaning = (_BYTE_ARRAY, {6: _UTF8}) if is_text else (_INT64, {})
        if isinstance(column, Names):
            out += _dictionary_page(column.names)
        elif column.dtype == np.uint64:
            meaning = {6: _UINT_64}
        places = {9: _Long(len(out))} | ({11: _Long(start)} if is_text else {})
        for page in _data_pages(column, rows):
            out += page
        size, encodings = _Long(len(out) - start), [_PLAIN, _RLE] + [_RLE_DICTIONARY] * is_text
        facts = {1: kind, 2: encodings, 3: [name], 4: 0, 5: _Long(rows), 6: size, 7: size}
        chunks.append({2: _Long(0), 3: facts | places})
        schema.append({1: kind, 3: _OPTIONAL, 4: name, **meaning})
    group = {1: chunks, 2: _Long(len(out) - len(_MARK)), 3: _Long(rows)}
    footer = _thrift({1: 1, 2: schema, 3: _Long(rows), 4: [group]})
    out += footer + len(footer).to_bytes(4, "little") + _MARK
    return bytes(out)


def decode(data: bytes) -> dict[str, Column]:
    """Return the columns that `encode` wrote. Any other file raises a ValueError."""
    stream = io.BytesIO(data)
    try:
        stream.seek(len(data) - 8 - int.from_bytes(data[-8:-4], "little"))
        footer = _read_thrift(stream, _TYPES[dict])
        if [*footer] == [1, 2, 3, 4] and data.startswith(_MARK) and data.endswith(_MARK):
            stream.seek(len(_MARK))
            return {f[4].decode(): _read_column(stream, f, footer[3]) for f in footer[2][1:]}
    except (LookupError, TypeError, AttributeError, RecursionError):
        pass
    raise ValueError("it is damaged, or from another writer")


def _read_column(stream: io.BytesIO, field: dict[int, Any], rows: int) -> Column:
    names = _read_names(_read_page(stream)[1]) if field[1] == _BYTE_ARRAY else None
    pages = [np.zeros(0, np.int64)]
    for _ in range(0, rows, _PAGE_ROWS):
        header, body = _read_page(stream)
        count, levels = header[5][1], io.BytesIO(_read_sized(body))
        if names is None:
            pages.append(np.frombuffer(body.read(), "<i8"))
            continue
        _read_varint(levels)
        present = np.unpackbits(np.frombuffer(levels.read(), np.uint8), bitorder="little")[:count]
        width = body.read(1)[0] // 8
        _read_varint(body)
        pages.append(places := np.full(len(present), -1))
        places[present == 1] = np.frombuffer(body.read(), f"<u{width}", int(present.sum()))
    values = np.concatenate(pages)
    if len(values) != rows or (names is not None and (values >= len(names)).any()):
        raise ValueError("a column does not fit its table")
    if names is not None:
        return Names(names, values)
    return values.view(np.uint64) if field.get(6) == _UINT_64 else values


def _read_names(body: io.BytesIO) -> list[str]:
    names, end = [], len(body.getbuffer())
    while body.tell() < end:
        names.append(_read_sized(body).decode())
    return names


def _read_page(stream: io.BytesIO) -> tuple[dict[int, Any], io.BytesIO]:
    header = _read_thrift(stream, _TYPES[dict])
    if zlib.crc32(body := stream.read(header[3])) != header[4] % (1 << 32):
        raise ValueError("a page does not have its CRC")
    return header, io.BytesIO(body)


def _dictionary_page(names: Sequence[str]) -> bytes:
    body = b"".join(_sized(name.encode(errors="backslashreplace")) for name in names)
    return _page(_DICTIONARY_PAGE, {7: {1: len(names), 2: _PLAIN}}, body)


def _data_pages(column: Column, rows: int) -> Iterator[bytes]:
    for first in range(0, rows, _PAGE_ROWS):
        if isinstance(column, Names):
            places = column.places[first : first + _PAGE_ROWS]
            present, encoding = places >= 0, _RLE_DICTIONARY
            width = np.min_scalar_type(len(column.names)).itemsize
            packed = places[present].astype(f"<u{width}").tobytes()
            values = bytes([8 * width]) + _bit_packed(packed, 8 * width)
        else:
            numbers = column[first : first + _PAGE_ROWS]
            present, encoding, values = np.ones(len(numbers), bool), _PLAIN, numbers.tobytes()
        levels = _sized(_bit_packed(np.packbits(present, bitorder="little").tobytes(), 1))
        header = {1: len(present), 2: encoding, 3: _RLE, 4: _RLE}
        yield _page(_DATA_PAGE, {5: header}, levels + values)


def _page(kind: int, header: dict[int, Any], body: bytes) -> bytes:
    crc = (zlib.crc32(body) ^ 1 << 31) - (1 << 31)
    return _thrift({1: kind, 2: len(body), 3: len(body), 4: crc, **header}) + body


def _bit_packed(data: bytes, bits: int) -> bytes:
    """Return values as one bit-packed run.

    Values come in groups of eight, which take `bits` bytes.
    """
    groups = -(-len(data) // bits)
    return _varint(groups << 1 | 1) + data.ljust(groups * bits, b"\0")


def _sized(data: bytes) -> bytes:
    return len(data).to_bytes(4, "little") + data


_TYPES = {int: 5, _Long: 6, str: 8, list: 9, dict: 12}


def _thrift(value: Any) -> bytes:
    """Encode in the compact protocol: short lists, and structs as dicts by ascending field."""
    if isinstance(value, int):
        return _varint(value << 1 ^ value >> 63)
    if isinstance(value, str):
        return _varint(len(value.encode())) + value.encode()
    if isinstance(value, list):
        return bytes([len(value) << 4 | _TYPES[type(value[0])]]) + b"".join(map(_thrift, value))
    fields = (
        bytes([number - before << 4 | _TYPES[type(field)]]) + _thrift(field)
        for before, (number, field) in zip([0, *value], value.items(), strict=False)
    )
    return b"".join(fields) + b"\0"


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _read_sized(stream: io.BytesIO) -> bytes:
    return stream.read(int.from_bytes(stream.read(4), "little"))


def _read_thrift(stream: io.BytesIO, kind: int) -> Any:
    if kind == _TYPES[dict]:
        fields, number = {}, 0
        while head := stream.read(1)[0]:
            number += head >> 4
            fields[number] = _read_thrift(stream, head & 15)
        return fields
    if kind == _TYPES[list]:
        head = stream.read(1)[0]
        return [_read_thrift(stream, head & 15) for _ in range(head >> 4)]
    value = _read_varint(stream)
    return stream.read(value) if kind == _TYPES[str] else value >> 1 ^ -(value & 1)


def _read_varint(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 63, 7):
        value |= ((byte := stream.read(1)[0]) & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("a number does not end")
