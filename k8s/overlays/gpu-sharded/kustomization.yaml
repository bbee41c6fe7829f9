# Four GPUs for each replica. All of a replica's shards run in one pod.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: sameseed
resources:
  - ../../base/service
  - ../../../configs
components:
  - ../../components/gpu
images:
  - name: sameseed
    newName: registry.example.com/sameseed
    newTag: 0.2.0-cuda
replacements:
  - source: {kind: ConfigMap, name: serve-configs, fieldPath: data.gpu-sharded}
    targets:
      - select: {kind: RayService}
        fieldPaths: [spec.serveConfigV2]
patches:
  # The engine pods are the first worker group. KubeRay gives each a /dev/shm, which NCCL needs.
  - target: {kind: RayService}
    patch: |
      - {op: test, path: /spec/rayClusterConfig/workerGroupSpecs/0/groupName, value: engine}
      - {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/replicas, value: 1}
      - {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/maxReplicas, value: 4}
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
        value:
          requests: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "4"}
          limits: {memory: 64Gi, nvidia.com/gpu: "4"}
