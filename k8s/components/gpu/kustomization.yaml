# Gives each engine pod a GPU, and all pods one model cache. It fits the service and the batch job.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - model-cache.yaml
  - values.yaml
replacements:
  - source: {kind: Values, fieldPath: maxServiceEngines}
    targets:
      - select: {kind: RayService}
        fieldPaths:
          - spec.rayClusterConfig.workerGroupSpecs.[groupName=engine].maxReplicas

  - source: {kind: Values, fieldPath: maxEngines}
    targets:
      - select: {kind: RayJob}
        fieldPaths:
          - spec.rayClusterSpec.workerGroupSpecs.[groupName=engine].maxReplicas

  - source: {kind: Values, fieldPath: engineResources}
    targets:
      - select: {kind: RayService}
        fieldPaths:
          - spec.rayClusterConfig.workerGroupSpecs.[groupName=engine].template.spec.containers.0.resources
      - select: {kind: RayJob}
        fieldPaths:
          - spec.rayClusterSpec.workerGroupSpecs.[groupName=engine].template.spec.containers.0.resources

  - source: {kind: Values, fieldPath: engineNodes}
    targets:
      - select: {kind: RayService}
        options: {create: true}
        fieldPaths:
          - spec.rayClusterConfig.workerGroupSpecs.[groupName=engine].template.spec.nodeSelector
      - select: {kind: RayJob}
        options: {create: true}
        fieldPaths:
          - spec.rayClusterSpec.workerGroupSpecs.[groupName=engine].template.spec.nodeSelector

  - source: {kind: Values, fieldPath: engineTolerations}
    targets:
      - select: {kind: RayService}
        options: {create: true}
        fieldPaths:
          - spec.rayClusterConfig.workerGroupSpecs.[groupName=engine].template.spec.tolerations
      - select: {kind: RayJob}
        options: {create: true}
        fieldPaths:
          - spec.rayClusterSpec.workerGroupSpecs.[groupName=engine].template.spec.tolerations

  - source: {kind: Values, fieldPath: modelsVolume}
    targets:
      - select: {kind: RayService}
        fieldPaths:
          - spec.rayClusterConfig.headGroupSpec.template.spec.volumes.[name=models]
          - spec.rayClusterConfig.workerGroupSpecs.*.template.spec.volumes.[name=models]
      - select: {kind: RayJob}
        fieldPaths:
          - spec.rayClusterSpec.headGroupSpec.template.spec.volumes.[name=models]
          - spec.rayClusterSpec.workerGroupSpecs.*.template.spec.volumes.[name=models]
