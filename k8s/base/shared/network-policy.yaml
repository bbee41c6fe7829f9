# Whoever reaches Ray's own ports can run code, so only Ray's pods and its operator may.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sameseed
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/part-of: sameseed
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/part-of: sameseed
    # The API, for anyone with a key. Only the ingress pods have a port of this name.
    - ports:
        - port: api
    # The operator deploys and submits through the dashboard, and checks the head's proxy.
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: kuberay
      ports:
        - port: 8265
        - port: 8000
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports:
        - port: metrics
