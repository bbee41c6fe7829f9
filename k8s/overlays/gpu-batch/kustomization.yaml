apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: sameseed
resources:
  - ../../base/batch
components:
  - ../../components/gpu
images:
  - name: sameseed
    newName: registry.example.com/sameseed
    newTag: 0.2.0-cuda
patches:
  - patch: |
      apiVersion: ray.io/v1
      kind: RayJob
      metadata:
        name: sameseed-batch
      spec:
        entrypoint: >-
          sameseed batch s3://my-bucket/requests.jsonl s3://my-bucket/results.jsonl --allow-bad-lines
          --model Qwen/Qwen3-8B --device cuda --max-model-len 16384 --max-replicas 8 --replica-timeout 1800
