apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: sameseed
resources:
  - ../../base/service
  - ../../../configs
images:
  - name: sameseed
    newName: registry.example.com/sameseed
    newTag: 0.2.0-cpu
replacements:
  - source: {kind: ConfigMap, name: serve-configs, fieldPath: data.cpu}
    targets:
      - select: {kind: RayService}
        fieldPaths: [spec.serveConfigV2]
