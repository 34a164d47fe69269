"""peft's adapters: a file of factors, and the config that scales them."""

from ray_reshard.frameworks.framework import Framework, Writer

FRAMEWORK = Framework(
    "peft",
    (
        Writer(
            "peft",
            "peft.writing:write",
            files=r"adapter_model\.safetensors",
            markers=r"adapter_model\.safetensors",
            sharded=False,
            takes_adapter=True,
            export="peft.writing:exported",
            next_step="Load the folder onto its base with PeftModel.from_pretrained.",
        ),
    ),
)
