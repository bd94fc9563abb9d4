"""Fine-tuning a causal language model, as the steps see it."""

from trainlane.tasks.spec import TaskSpec

SPEC = TaskSpec(
    modality="text",
    trainer=f"{__package__}.task:CausalLanguageModelling",
    preparation_module=f"{__package__}.preparation",
    plain_batches=f"{__package__}.plain_batches:Tokens",
    sizing_module=f"{__package__}.sizing",
    footprint=f"{__package__}.footprint:footprint",
    metrics={"perplexity": "lower", "loss": "lower"},
    # What suits small images would exhaust the memory, and wreck the weights.
    defaults=lambda given: {
        "train.batch_size": 1,
        "train.learning_rate": 2e-5 if given.get("model.method") == "full" else 2e-4,
    },
    has_base_model=True,
    can_predict=True,
    served=f"{__package__}.serving:served",
    verifier=f"{__package__}.verifying:verify",
    loss_terms=lambda settings: settings.data.max_seq_length,
    card_metadata=lambda settings: {
        "pipeline_tag": "text-generation",
        "base_model": settings.model.name,
        "library_name": "transformers" if settings.model.method == "full" else "peft",
    },
)
