# LoRA on SmolLM2-135M with a shipped sample, which teaches it to write commands. Runs on a laptop.
task: causal-lm
data:
  source: sample://commands
  max_seq_length: 512
model:
  name: HuggingFaceTB/SmolLM2-135M
train:
  batch_size: 1
  learning_rate: 1e-3
  warmup: 0.1
  clip_norm: 1
