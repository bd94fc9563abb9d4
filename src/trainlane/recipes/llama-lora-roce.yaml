# LoRA on Llama 3.1 8B, on 2 nodes x 8 GPUs of 80 GB with RoCE. Give data.source, and HF_TOKEN for the model.
# Each GPU holds the whole model and its activations, so only the adapters' gradients cross the network.
# For smaller GPUs add train.gradient_checkpointing=true, and for a larger model also train.parallelism=hybrid.
task: causal-lm
data:
  max_seq_length: 4096
  max_eval_samples: 2000
model:
  name: meta-llama/Llama-3.1-8B-Instruct
lora:
  rank: 8
  target_modules: [q_proj, k_proj, v_proj, o_proj]
train:
  batch_size: 2
  learning_rate: 2e-4
  clip_norm: 1
  precision: bf16
  parallelism: ddp
  compile: auto
cluster:
  nodes: 2
  procs_per_node: 8
  accelerator: nvidia
network:
  rdma: require
