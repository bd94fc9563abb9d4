# A job with a script of its own, and with many fields that no setting stands for.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: ranker
  namespace: search
  labels: {team: search}
  annotations: {owner: ada}
spec:
  nprocPerNode: "2"
  elasticPolicy: {rdzvBackend: c10d, minReplicas: 1, maxReplicas: 4, maxRestarts: 9}
  runPolicy:
    cleanPodPolicy: None
    suspend: true
    activeDeadlineSeconds: 7200
    schedulingPolicy: {minAvailable: 3}
  pytorchReplicaSpecs:
    Worker:
      replicas: 3
      restartPolicy: ExitCode
      template:
        metadata:
          labels: {app: ranker}
          annotations: {k8s.v1.cni.cncf.io/networks: "fabric/rail-a@net1, rail-b"}
        spec:
          hostNetwork: true
          schedulerName: volcano
          serviceAccountName: ranker
          automountServiceAccountToken: false
          terminationGracePeriodSeconds: 60
          securityContext: {fsGroup: 2000, runAsNonRoot: true}
          tolerations:
            - {key: busy, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
          initContainers:
            - {name: fetch, image: registry.example/fetch:1}
          containers:
            - {name: exporter, image: registry.example/exporter:1}
            - name: pytorch
              image: registry.example/ranker:1
              workingDir: /workspace/ranker
              command: [torchrun, fit.py]
              args: [--tag, "$(TAG)", --price, $$5]
              ports:
                - {name: pytorchjob-port, containerPort: 29500}
              livenessProbe:
                exec: {command: [cat, /tmp/alive]}
              envFrom:
                - secretRef: {name: tracking}
                - configMapRef: {name: knobs}
              env:
                - {name: TAG, value: "1.10"}
                - {name: EMPTY, value: ""}
                - {name: LITERAL, value: $$(TAG)}
                - name: POD
                  valueFrom:
                    fieldRef: {fieldPath: metadata.name}
                - {name: LOG, value: /data/$(POD).log}
                - name: HF_HOME
                  valueFrom:
                    configMapKeyRef: {name: paths, key: cache}
                - {name: RANK, value: "0"}
              securityContext: {runAsUser: 1000, readOnlyRootFilesystem: false}
              resources:
                requests: {cpu: 1500m, memory: 1G, ephemeral-storage: 5Gi}
                limits: {memory: 2G, nvidia.com/gpu: 2, hugepages-2Mi: 64Mi}
              volumeMounts:
                - {name: data, mountPath: /data/}
                - {name: scratch, mountPath: /scratch}
                - {name: scratch, mountPath: /cache, subPathExpr: $(POD)}
                - {name: host, mountPath: /host, mountPropagation: HostToContainer, readOnly: true}
                - {name: keys, mountPath: /keys}
          volumes:
            - name: data
              persistentVolumeClaim: {claimName: corpus}
            - name: scratch
              emptyDir: {}
            - name: host
              hostPath: {path: /mnt}
            - name: keys
              secret: {secretName: ssh, defaultMode: 0400}
            - name: spare
              emptyDir: {}
