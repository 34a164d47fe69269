"""OLMo-core's steps: a DCP in `model_and_optim/`, and the run's settings as config.json."""

from ray_reshard.frameworks.framework import Framework, Naming

FRAMEWORK = Framework(
    "olmo-core",
    (
        Naming(
            "olmo-core",
            "olmo_core.mapping:imported",
            marks=r"(model\.)?(_orig_mod\.)?blocks\.\d+\.(_\w+\.)*attention\.w_(q|qkv|out)\.",
            pads=True,
        ),
    ),
)
