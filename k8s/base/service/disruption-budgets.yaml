# A RayCluster has no scale subresource, so Kubernetes can honour only a whole number in minAvailable.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: sameseed-ingress
spec:
  minAvailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/part-of: sameseed
      app.kubernetes.io/component: ingress
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: sameseed-engine
spec:
  minAvailable: 1 # with min_replicas below 2, remove this budget: it would block a node's drain for ever
  selector:
    matchLabels:
      app.kubernetes.io/part-of: sameseed
      app.kubernetes.io/component: engine
