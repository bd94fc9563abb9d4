"""DPO, as the steps see it. Its model and its export are those of `causal-lm`."""

import dataclasses

from trainlane.tasks.causal_lm.spec import SPEC as _FINE_TUNING

SPEC = dataclasses.replace(
    _FINE_TUNING,
    trainer=f"{__package__}.task:DirectPreferenceOptimization",
    preparation_module=f"{__package__}.preparation",
    footprint=f"{__package__}.task:footprint",
    metrics={"reward_accuracy": "higher", "reward_margin": "higher", "loss": "lower"},
    defaults=lambda given: {
        "train.batch_size": 1,
        "train.learning_rate": 1e-6 if given.get("model.method") == "full" else 2e-5,
    },
)
