"""Which release saved some files. Its keys tell, unless two cut one key in different ways."""

from collections.abc import Collection

from ray_reshard.core.errors import UnsupportedError, UsageError, some_names
from ray_reshard.frameworks.vllm import OLDEST, RELEASES
from ray_reshard.frameworks.vllm.files import Ranks
from ray_reshard.frameworks.vllm.keys import Release
from ray_reshard.model.structure import Model

DERIVED = (".W_UV", ".W_UK_T")
"""Views of kv_b_proj, which latent attention makes anew after every load."""

_ADVICE = "Convert the model that these files were made from."


def release_of(ranks: Ranks, model: Model, given: str | None, *, is_ours: bool) -> Release:
    url = ranks.file_of(0)
    names = _candidates(ranks, given, is_ours=is_ours)
    releases = [Release(model, name) for name in names]
    releases = [release for release in releases if not release.obstacle()] or releases[-1:]
    releases[0].require_possible(url, _ADVICE)
    held = dict.fromkeys(key for tensors in ranks.tensors for key in tensors)
    unknown = {release: _unknown(release, held) for release in releases}
    fitting = [release for release in releases if not unknown[release]]
    if not fitting or model.config.get("quantization_config"):
        strange = some_names(min(unknown.values(), key=len)) or "quantised weights"
        raise UnsupportedError(
            f"{url} has {strange}, which {model.name} lacks in {', '.join(map(str, releases))}. "
            f"It is from another release, or vLLM has repacked it for its kernels. {_ADVICE}"
        )
    first, *others = fitting
    for other in others if ranks.mesh.axes["tp"] > 1 else ():
        if keys := [key for key in held if _cut(first, key) != _cut(other, key)]:
            raise UnsupportedError(
                f"{first} and {other} put different rows into a rank's {keys[0]!r}, and nothing in "
                f"{url} tells which release saved it. Say so with --source-release, which takes "
                f"{_choices()}."
            )
    return first


def _candidates(ranks: Ranks, given: str | None, *, is_ours: bool) -> list[str]:
    url, recorded = ranks.file_of(0), ranks.release or (OLDEST if is_ours else None)
    if recorded not in (None, *RELEASES):
        raise UnsupportedError(
            f"{url} was written for {str(recorded)[:40]!r}, which this ray-reshard does not know. "
            "Upgrade it."
        )
    if given is None:
        return [recorded] if recorded else [*RELEASES]["pp" in ranks.mesh.names :]
    number = given.strip().lower().removeprefix("vllm").lstrip("-= v")
    if (name := f"vllm-{'.'.join(number.split('.')[:2])}") not in RELEASES:
        raise UsageError(f"--source-release takes {_choices()}, and not {given!r}.")
    if recorded not in (None, name):
        raise UsageError(f"{url} was written for {recorded}. Drop --source-release {given}.")
    return [name]


def _choices() -> str:
    return ", ".join(name.removeprefix("vllm-") for name in RELEASES)


def _unknown(release: Release, held: Collection[str]) -> list[str]:
    scales = {scale for key in release.keys for scale in release.scales_beside(key)}
    others = (key for key in held if not release.find(key) and key not in scales)
    return [key for key in others if not key.endswith(DERIVED)]


def _cut(release: Release, key: str) -> object:
    slot = release.keys[key].slot if key in release.keys else None
    return slot and (slot.role, slot.cut, slot.shares)
