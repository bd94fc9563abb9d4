"""What the ranks of `tests.support.ranks` inherit."""

import gc
import importlib
import os

os.environ["HF_HUB_OFFLINE"] = "1"  # a real rank sets it before these imports

gc.disable()  # as in a real rank
for module in (
    "torch._dynamo",
    "trainlane.tasks.causal_lm.task",
    "trainlane.tasks.image_classification.task",
    "trainlane.tasks.image_classification.trivial_augment",
    "trainlane.training.loop",
    "trainlane.training.rank",
    "trainlane.training.sharded",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.llama.modeling_llama",
    "peft.tuners.lora.bnb",
):
    importlib.import_module(module)
gc.freeze()
gc.enable()
