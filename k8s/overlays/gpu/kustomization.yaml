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
  - source: {kind: ConfigMap, name: serve-configs, fieldPath: data.gpu}
    targets:
      - select: {kind: RayService}
        fieldPaths: [spec.serveConfigV2]
