"""What a conversion ends in: whole tensors, or a refusal that wrote nothing."""

import pytest
import yaml

import ray_reshard
from ray_reshard.core.errors import ReshardError
from tests.support.tensors import load_whole


def merged(source, tmp_path, **options):
    ray_reshard.convert(source, tmp_path / "whole", overwrite=True, **options)
    return load_whole(tmp_path / "whole")


def refusal(source, tmp_path, error=ReshardError, **options):
    with pytest.raises(error) as caught:
        ray_reshard.convert(source, tmp_path / "refused", **options)
    assert not [path for path in tmp_path.glob("refused/**/*") if path.is_file()]
    return str(caught.value)


def layout_file(tmp_path, mesh, *rules, **more):
    path = tmp_path / "layout.yaml"
    path.write_text(yaml.safe_dump({"mesh": mesh, "rules": list(rules), **more}, sort_keys=False))
    return path
