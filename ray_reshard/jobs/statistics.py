"""A job's target with `stats: true`: a file with the figures of a step."""

from dataclasses import dataclass, replace

import msgspec
import xxhash

from ray_reshard.api.stats import scan
from ray_reshard.core.errors import DamagedCheckpointError, TargetError, some_names
from ray_reshard.jobs.job import JobTarget
from ray_reshard.jobs.logs import public_url
from ray_reshard.report.statistics import NotFinite, summarize
from ray_reshard.running import resources_for
from ray_reshard.runtime.progress import Progress
from ray_reshard.storage.state import JobRecord
from ray_reshard.storage.urls import first_inside, locate

_KEY = "job_fingerprint"


@dataclass(frozen=True, slots=True)
class _Written:
    """What a later pass needs of the file."""

    job_fingerprint: str
    first_not_finite: NotFinite | None


def write_stats(source: str, record: JobRecord, target: JobTarget, progress: Progress) -> bool:
    """Return whether the step had to be read. Raise, in every pass, if it is not finite.

    The record changes when the step is saved anew. Only a file that a job wrote is replaced.
    """
    options, step = target.options, record.step
    store, url = locate(target.path, options.target_storage)
    fingerprint = xxhash.xxh3_64_hexdigest(ascii((record, target.options_hash)).encode())
    if first_inside(locate(source, options.source_storage)[1], [url]):
        raise TargetError(f"{url} lies in the source, which is never changed. Choose another path.")
    written = None
    if file := store.stat(url):
        try:
            written = msgspec.json.decode(file.read(0, file.size), type=_Written)
        except msgspec.DecodeError:
            raise TargetError(
                f"{url} is not a file of stats that a job wrote. Move it, or choose another path."
            ) from None
    is_new = written is None or written.job_fingerprint != fingerprint
    if written is None or is_new:
        with resources_for(options, progress) as resources:
            found = scan(source, step, options, resources, output=url)
        result = summarize([replace(found, source=public_url(source))], {})
        store.put(url, msgspec.json.encode({_KEY: fingerprint, **msgspec.to_builtins(result)}))
        written = _Written(fingerprint, result.first_not_finite)
    if bad := written.first_not_finite:
        raise DamagedCheckpointError(
            f"{bad.source} holds NaN or infinity in {some_names(bad.tensors)}. See {url}."
        )
    return is_new
