"""python -m scripts.type_table [TYPE...]: write the entries of these types, or of all."""

import sys
import time
import warnings

import msgspec
import transformers

from ray_reshard.model.table import FOLDER
from scripts.type_table.entry import as_text, make_entry
from tests.support.tiny_models import MAIN_CLASSES


def entry_text(model_type):
    with warnings.catch_warnings(action="ignore"):
        entry = make_entry(model_type)
    return entry and as_text(msgspec.to_builtins(entry))


def main(model_types):
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    for model_type in model_types or sorted(MAIN_CLASSES):
        start, file = time.process_time(), FOLDER / f"{model_type}.json"
        if text := entry_text(model_type):
            file.write_text(text)
        else:
            file.unlink(missing_ok=True)
        outcome = f"{time.process_time() - start:.1f} s" if text else "cannot be built"
        print(f"{model_type}: {outcome}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
