"""infra/s3-policy.json on MinIO: it is enough, and no action of it can be left out."""

import json
import os
import subprocess
import uuid

import pytest

from ray_reshard.api.verify import clean
from ray_reshard.core.errors import ReshardError
from ray_reshard.jobs.run import run
from tests.support.infra import INFRA, tool
from tests.support.jobs import save_steps, statuses, weights_at, write_job
from tests.support.minio import KEY, SECRET, Bucket
from tests.support.proxy import running_proxy
from tests.support.tensors import assert_same_bits, load_whole

POLICY = (INFRA / "s3-policy.json").read_text()
GRANTS = [(s["Sid"], action) for s in json.loads(POLICY)["Statement"] for action in s["Action"]]


@pytest.fixture(scope="module")
def user_with(minio, tmp_path_factory):
    """Makes the policy's buckets, and gives the storage options of a new user with a policy."""
    folder = tmp_path_factory.mktemp("policy")
    save_steps(folder, 1)
    for name in ("runs", "models"):
        minio.filesystem().mkdir(name)
    Bucket(minio, "runs").upload(folder / "runs", "llama")
    alias = {"MC_HOST_local": minio.endpoint.replace("://", f"://{KEY}:{SECRET}@")}

    def admin(*arguments):
        command = [tool("mc"), "--config-dir", folder / "mc", "admin", *arguments]
        subprocess.run(command, env=os.environ | alias, check=True)

    def make(policy):
        name = uuid.uuid4().hex[:16]
        (file := folder / f"{name}.json").write_text(json.dumps(policy))
        admin("policy", "create", "local", name, file)
        admin("user", "add", "local", name, name * 2)
        admin("policy", "attach", "local", name, "--user", name)
        return {"key": name, "secret": name * 2, "endpoint_url": minio.endpoint}

    return make


def do_everything(minio, user, folder):
    """Lose an answer, fail, resume, skip, begin to overwrite and clean up, all as that user."""
    path, models = f"llama/{user['key']}", Bucket(minio, "models")

    def open_uploads():
        key = f"{path}/1/model.safetensors"
        return models.fs.call_s3("list_multipart_uploads", Bucket="models", Prefix=key).get(
            "Uploads", []
        )

    with running_proxy(minio.port) as link:
        storage = {"source_storage": user, "target_storage": user | {"endpoint_url": link.endpoint}}
        targets = [{"path": models.url(f"{path}/{{step}}")}]

        def outcome(**options):
            source = "s3://runs/llama/step_{step}"
            return statuses(
                run(write_job(folder, source=source, targets=targets, **storage, **options))
            )

        to_lose = ["lose"]

        def fault(request):
            if request.method == "POST" and request.target.endswith("?uploads") and to_lose:
                return to_lose.pop()
            return 507 if request.is_part else None

        link.fault = fault
        assert outcome() == [(1, "failed")]
        assert len(open_uploads()) == 1
        link.fault = lambda request: None
        assert outcome() == [(1, "converted")]
        assert outcome() == [(1, "skipped")]
        link.fault = fault
        assert outcome(overwrite=True, dtype="fp16") == [(1, "failed")]
    assert len(open_uploads()) == 1
    assert clean(models.url(f"{path}/1"), target_storage=user)
    assert open_uploads() == []
    assert_same_bits(load_whole(models.download(f"{path}/1", folder / "got")), weights_at(1))


def test_the_policy_is_enough_and_guards_the_rest(minio, user_with, tmp_path):
    user = user_with(json.loads(POLICY))
    do_everything(minio, user, tmp_path)
    targets = [{"path": "s3://runs/llama/copy"}, {"path": "s3://models/other"}]
    storage = {"source_storage": user, "target_storage": user}
    report = run(write_job(tmp_path, source="s3://runs/llama/step_1", targets=targets, **storage))
    assert [(o.status, "403" in o.reason) for o in report.outcomes] == [("failed", True)] * 2


@pytest.mark.parametrize(("statement", "action"), GRANTS)
def test_each_action_is_needed(minio, user_with, tmp_path, statement, action):
    policy = json.loads(POLICY)
    next(s for s in policy["Statement"] if s["Sid"] == statement)["Action"].remove(action)
    user = user_with(policy | {"Statement": [s for s in policy["Statement"] if s["Action"]]})
    with pytest.raises((AssertionError, ReshardError)):
        do_everything(minio, user, tmp_path)
