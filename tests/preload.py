"""What the ranks of `tests.ranks` inherit."""

import torch._dynamo  # noqa: F401
from transformers import GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401

import trainlane.tasks.causal_lm.task
import trainlane.tasks.image.task
import trainlane.training.loop
import trainlane.training.rank
import trainlane.training.sharded  # noqa: F401
