"""The command tokenises without torch, and gives the shards that transformers gives with it."""

import os
import subprocess
import sys

from tests.support import samples, tiny_models
from trainlane import client

_COMMAND = """
import atexit, sys
from trainlane.__main__ import main
atexit.register(lambda: print(sorted({"torch", "requests"} & sys.modules.keys())))
main()
"""


def test_the_command_shards_conversations_alike_without_torch(space, tmp_path):
    tiny_models.make(tmp_path / "base", chat_template=tiny_models.CHAT_TEMPLATE)
    given = [f"model.name={tmp_path / 'base'}", f"data.source={tiny_models.counting(tmp_path / 'rows')}"]
    given += ["data.max_seq_length=64", "model.new_tokens=three"]
    arguments = ["prepare", "lora", *given, "--workspace", tmp_path / "other"]
    done = subprocess.run([sys.executable, "-c", _COMMAND, *arguments], capture_output=True, text=True)
    assert done.returncode == 0 and "PyTorch" not in done.stderr, done.stderr
    ours, with_torch = tmp_path / "other/datasets", client.prepare("lora", given, workspace=space.root)
    assert done.stdout.splitlines() == [str(ours / with_torch.name), "[]"] and "torch" in sys.modules
    assert samples.files_of(ours / with_torch.name) == samples.files_of(with_torch)


def test_where_transformers_fails_without_torch_it_is_imported_afresh(tmp_path):
    """The fake gets as far as a submodule, which remembers that torch was missing."""
    samples.write(
        tmp_path / "transformers",
        {
            "__init__.py": "from transformers.auto import AutoTokenizer",
            "auto.py": "import importlib.util\nfound = importlib.util.find_spec('torch')\n"
            "class AutoTokenizer:\n    from_pretrained = lambda *_, **__: found.name",
        },
    )
    script = "from trainlane.data.text import tokenizer as t\nt.load_without_torch()\n"
    script += "print(t._without_torch('.'), t._stock('.', trusted=False))"
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    assert subprocess.check_output([sys.executable, "-c", script], env=variables, text=True) == "None torch\n"
