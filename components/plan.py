from trainlane.components.base import component


@component
def plan(
    recipe: str,
    overrides: str,
    name: str,
    dataset: str,
    model: str,
    nodes: int,
    procs_per_node: int,
    accelerator: str,
    epochs: int,
    batch_size: int,
    learning_rate: float,
) -> str:
    """Merge and check the settings, and claim the run's folder."""
    form = dict(locals())
    from trainlane.stages import plan

    return plan.plan(form.pop("recipe"), form.pop("overrides"), form.pop("name"), form)
