apiVersion: v1
kind: ServiceAccount
metadata:
  name: tuner
---
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: lora
  labels:
    kueue.x-k8s.io/queue-name: team
spec:
  pytorchReplicaSpecs:
    Master: &replica
      replicas: 1
      restartPolicy: Never
      template:
        metadata:
          annotations:
            k8s.v1.cni.cncf.io/networks: |
              [{"name": "multi-nic-network"}]
        spec:
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists}
          containers:
            - name: pytorch
              image: registry.example/tuning:1
              imagePullPolicy: Always
              env:
                - {name: HF_HOME, value: /mnt/storage/cache}
                - {name: SHARED_PATH, value: /mnt/storage}
                - {name: OUTPUT_DIR, value: $(SHARED_PATH)/out}
                - {name: MODEL_NAME_OR_PATH, value: meta-llama/Llama-3.1-8B}
                - {name: TRAINING_DATA_PATH, value: $(SHARED_PATH)/rows.jsonl}
                - {name: NNODES, value: "2"}
                - {name: NPROC_PER_NODE, value: "4"}
                - {name: MASTER_PORT, value: "23456"}
                - {name: BACKEND, value: nccl}
                - {name: LEARNING_RATE, value: "2e-5"}
                - {name: FSDP, value: hybrid_shard auto_wrap}
                - {name: TORCH_DTYPE, value: bfloat16}
                - {name: PEFT_METHOD, value: lora}
                - {name: TARGET_MODULES, value: q_proj v_proj k_proj o_proj}
                - {name: LORA_R, value: "16"}
                - {name: ENABLE_RDMA, value: "true"}
                - {name: NCCL_SOCKET_IFNAME, value: "net1-0,net1-1"}
                - {name: NCCL_IB_HCA, value: "mlx5_3:1,mlx5_0:1"}
                - {name: NCCL_IB_GID_INDEX, value: "3"}
                - {name: WANDB_API_KEY, value: made-up-key}
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: hub, key: HF_TOKEN}
              securityContext:
                capabilities:
                  add: [IPC_LOCK]
              resources:
                limits: {nvidia.com/gpu: 4, nvidia.com/roce_gdr: 2, ephemeral-storage: 20Gi}
              volumeMounts:
                - {name: storage, mountPath: /mnt/storage}
                - {name: shm, mountPath: /dev/shm}
                - {name: topology, mountPath: /var/run/topology, readOnly: true}
          volumes:
            - name: storage
              persistentVolumeClaim: {claimName: shared-data}
            - name: shm
              emptyDir: {medium: Memory, sizeLimit: 10Gi}
            - name: topology
              configMap: {name: topology}
    Worker:
      <<: *replica
      replicas: 1
