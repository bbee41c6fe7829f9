# What the service and the batch job both need.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - network-policy.yaml
configMapGenerator:
  - name: sameseed-environment
    envs: [ray.env]
    options:
      disableNameSuffixHash: true # kustomize would not rename the references inside KubeRay's kinds
