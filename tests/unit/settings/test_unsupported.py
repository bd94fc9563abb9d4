import pytest

from trainlane.errors import InputError
from trainlane.settings import load, unsupported


@pytest.mark.parametrize(
    ("recipe", "override", "kind"),
    [
        ("photos", "task=multi-label-classification", "Multi-label"),
        ("photos", "data.multilabel=true", "Multi-label"),
        ("photos", "task=object_detection", "Object detection"),
        ("yolo", "train.epochs=1", "Object detection"),
        ("lora", "task=image-text-to-text", "Vision-language"),
        ("lora", "task=VLM", "Vision-language"),
        ("lora", "task=grpo", "Online reinforcement"),
        ("lora", "task=ppo", "Online reinforcement"),
        ("lora", "task=online-dpo", "Online reinforcement"),
        ("lora", "grpo.beta=0.1", "Online reinforcement"),
        ("lora", "model.method=rlhf", "Online reinforcement"),
    ],
)
def test_the_answer_is_that_it_is_not_supported_and_what_to_do(recipe, override, kind):
    with pytest.raises(InputError, match=f"(?s){kind}.* is not supported.*train.script") as caught:
        load(recipe, [override])
    assert "Did you mean" not in str(caught.value)


@pytest.mark.parametrize("name", ["train.lr", "data.url", "causal_lm", "support", "resnet81", "dpo"])
def test_other_mistakes_are_left_to_their_own_messages(name):
    assert unsupported.refuse(name) is None
