# Lets the overlays in k8s/ read these files, so that no RayService holds a copy of one.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: serve-configs
    files:
      - cpu=cpu-autoscaled.yaml
      - gpu=gpu-autoscaled.yaml
      - gpu-sharded=gpu-sharded-autoscaled.yaml
    options:
      annotations:
        config.kubernetes.io/local-config: "true" # read while rendering, and never sent to the cluster
