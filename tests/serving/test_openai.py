"""A tuned language model on `transformers serve`, a real OpenAI-compatible server."""

import functools
import shutil

from tests.serving import servers
from tests.support import tiny_models
from tests.support.tuning import tuned
from trainlane import client


def test_verify_passes_the_model_and_names_the_cause_otherwise(space, tmp_path):
    base = tiny_models.make(tmp_path / "base", chat_template=tiny_models.CHAT_TEMPLATE, initializer_range=0.2)
    settings = ["train.epochs=6", "train.batch_size=8", "lora.merge=true"]
    merged = tuned(space, base, tiny_models.counting(tmp_path / "rows"), *settings).run.model / "merged"
    other = shutil.copytree(merged, tmp_path / "other")
    (other / "chat_template.jinja").write_text("Be brief.\n" + tiny_models.CHAT_TEMPLATE)
    with servers.transformers(tmp_path) as server:
        verify = functools.partial(client.verify, "run", f"{server.url}/v1", workspace=space.root)
        right, untrained, templated = (verify(name=str(folder)) for folder in (merged, base, other))
    assert (right.passed, right.cause, right.samples) == (True, "same", 11), right
    assert (untrained.passed, untrained.cause) == (False, "model") and "as the base model does" in untrained.message
    assert (templated.passed, templated.cause) == (False, "template"), templated
