# ResNet-50 on ImageNet, on two LUMI-G nodes. Give slurm.account, cluster.image and data.source.
task: image-classification
data:
  image_size: 224
  # max_side: 400  # for a new run: photos are shrunk once, while sharding, so each epoch reads and decodes less
  shard_size: 1GB  # Lustre is quick with few large files
model:
  name: resnet50
train:
  epochs: 90
  batch_size: 64
  global_batch_size: 1024  # the rate below belongs to it, so it stays the same on any number of GPUs
  optimizer: sgd
  learning_rate: 0.4
  weight_decay: 1e-4
  label_smoothing: 0.1
  compile: auto
cluster:
  launcher: slurm
  nodes: 2
  procs_per_node: 8  # four MI250X, each two devices
  accelerator: amd
  cpus: 56  # the other 8 are the system's
  memory: 480Gi
  image: trainlane.sif
  env:  # Slingshot
    NCCL_NET_GDR_LEVEL: 3
    CXI_FORK_SAFE: 1
    CXI_FORK_SAFE_HP: 1
    FI_CXI_DISABLE_CQ_HUGETLB: 1
network:
  interfaces: hsn*
slurm:
  partition: standard-g
  time: 2-00:00:00
  module_paths: /appl/local/laifs/modules
  modules: lumi-aif-singularity-bindings
  rank_cores: [49-55, 57-63, 17-23, 25-31, 1-7, 9-15, 33-39, 41-47]  # those beside GPUs 0 to 7
  shard_partition: small
