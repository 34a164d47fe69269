"""Redistribution steps, run in the simulator and held to what they declare."""

import numpy as np

from tests.support.simulator import Cluster


def block(whole, box):
    return np.asarray(whole[tuple(map(slice, box.start, box.stop))])


def simulate(steps, source, target, whole):
    """Return each target rank's array after the steps."""
    blocks = [block(whole, box) for _, box in source.boxes()]
    cluster = Cluster(source, target, blocks, whole.dtype)
    for step in steps:
        first = step.groups[0]
        if step.slice_shape is not None:
            assert cluster.slices[first[0]].shape == step.slice_shape
        received = cluster.run(step)
        assert sum(received.values()) == step.total_bytes
        assert max(received.values(), default=0) == step.bytes_per_rank
        if step.result_shape is not None:
            last = target.ranks[0] if step.kind == "collect" else first[-1]
            assert cluster.slices[last].shape == step.result_shape
    return {rank: cluster.slices[rank] for rank in target.ranks}
