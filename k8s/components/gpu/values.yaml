# What to adapt to your GPU nodes. kustomization.yaml copies each value to its places.
apiVersion: local.sameseed/v1
kind: Values
metadata:
  name: gpu
  annotations:
    config.kubernetes.io/local-config: "true" # read while rendering, and never sent to the cluster
maxEngines: 8 # of a batch job
maxServiceEngines: 9 # the config's max_replicas, and a spare for updates
engineResources:
  requests: {cpu: "3", memory: 24Gi, nvidia.com/gpu: "1"}
  limits: {memory: 24Gi, nvidia.com/gpu: "1"}
# Add a label that selects one kind of GPU. Kinds differ in system_fingerprint, so cannot resume each other.
engineNodes:
  kubernetes.io/os: linux
engineTolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
modelsVolume:
  name: models
  persistentVolumeClaim:
    claimName: sameseed-models
