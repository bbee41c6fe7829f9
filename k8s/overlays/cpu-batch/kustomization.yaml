apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: sameseed
resources:
  - ../../base/batch
images:
  - name: sameseed
    newName: registry.example.com/sameseed
    newTag: 0.2.0-cpu
patches:
  - patch: |
      apiVersion: ray.io/v1
      kind: RayJob
      metadata:
        name: sameseed-batch
      spec:
        entrypoint: >-
          sameseed batch s3://my-bucket/requests.jsonl s3://my-bucket/results.jsonl --allow-bad-lines
          --model HuggingFaceTB/SmolLM2-135M-Instruct --device cpu --max-replicas 4
