apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: resnet50
  namespace: vision
spec:
  runPolicy:
    backoffLimit: 5
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: OnFailure
      template: &pod
        metadata:
          annotations:
            k8s.v1.cni.cncf.io/networks: '[{"name": "network-port-1", "namespace": "default"}]'
        spec:
          serviceAccountName: trainer
          hostIPC: true
          nodeSelector:
            fabric: roce
          containers:
            - name: pytorch
              image: registry.example/resnet:1
              command:
                - /bin/bash
                - -c
                - |
                  # It's the usual start.
                  pip install psutil
                  export NCCL_IB_TC=106
                  torchrun --nproc_per_node=2 --nnodes 3 --node_rank=${RANK} --master_addr=$MASTER_ADDR \
                    main.py --backend=nccl --batch_size $BATCH --data_path=/mnt/storage/cifar \
                    --num_train_epochs=4 --output_dir /mnt/storage/out 2>&1 | tee train.log
              env:
                - {name: BATCH, value: "128"}
                - {name: NCCL_DEBUG, value: INFO}
                - {name: NCCL_IB_GID_INDEX, value: "3"}
              securityContext:
                privileged: true
              resources:
                requests: {cpu: 500m, amd.com/gpu: 2, openshift.io/port1: 1}
                limits: {cpu: 8, memory: 64Gi, amd.com/gpu: 2, openshift.io/port1: 1}
              volumeMounts:
                - {name: storage, mountPath: /mnt/storage}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: storage
              persistentVolumeClaim: {claimName: shared-data}
            - name: shm
              emptyDir: {medium: Memory, sizeLimit: 10Gi}
    Worker:
      replicas: 2
      restartPolicy: OnFailure
      template: *pod
