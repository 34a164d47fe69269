"""Our Parquet files, as pyarrow reads them."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ray_reshard.runtime import parquet


def read(data):
    return pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True).read()


@pytest.mark.parametrize(
    ("rows", "distinct"), [(0, 0), (3, 0), (1, 1), (9, 255), (999, 256), (140_001, 70_000)]
)
def test_the_columns_come_back(rows, distinct):
    random, names = np.random.default_rng(rows), [f"wé{n}" * (n % 3) for n in range(distinct)]
    places = random.integers(-1, distinct, rows)
    wide = random.integers(0, 1 << 64, rows, dtype=np.uint64)
    columns = {"name": parquet.Names(names, places), "signed": wide.view(np.int64), "wide": wide}
    table = read(parquet.encode(columns, rows))
    ours = parquet.decode(parquet.encode(columns, rows))
    assert (ours["name"].names, ours["name"].places.tolist()) == (names, places.tolist())
    assert (ours["wide"].tolist(), ours["signed"].tobytes()) == (wide.tolist(), wide.tobytes())
    assert table.schema.types == [pa.string(), pa.int64(), pa.uint64()]
    assert table.to_pydict() == {
        "name": [names[place] if place >= 0 else None for place in places],
        "signed": wide.view(np.int64).tolist(),
        "wide": wide.tolist(),
    }


def test_a_changed_value_is_noticed():
    data = parquet.encode({"n": np.int64([0x0123456789ABCDEF])}, 1)
    with pytest.raises(OSError, match="CRC"):
        read(data.replace(b"\xcd\xab", b"\xcd\xac"))


def test_a_damaged_file_is_refused_or_read_as_it_was():
    names, places = ["a", "b"], np.int64([1, -1, 0])
    data = parquet.encode({"name": parquet.Names(names, places), "n": places * 7}, 3)
    refused = 0
    for at in range(len(data)):
        try:
            columns = parquet.decode(data[:at] + bytes([data[at] ^ 0x55]) + data[at + 1 :])
        except ValueError:
            refused += 1
            continue
        if columns.keys() == {"name", "n"}:
            assert (columns["name"].names, columns["name"].places.tolist()) == (names, [1, -1, 0])
            assert columns["n"].tolist() == [7, -7, 0]
    assert refused > len(data) // 2
