apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: sameseed
spec:
  selector:
    matchLabels:
      app.kubernetes.io/part-of: sameseed
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
