# One to three replicas, each on four GPUs of 40 GB or more in one node. k8s/overlays/gpu-sharded deploys this file.
# Elsewhere, give nodes the resources named below, and run:  serve deploy configs/gpu-sharded-autoscaled.yaml
proxy_location: EveryNode
http_options:
  host: 0.0.0.0 # set SAMESEED_API_KEY on the ingress nodes
  port: 8000

applications:
  - name: sameseed
    import_path: sameseed.deployments.app:build
    args:
      # Its weights take 66 GB, a quarter of them on each GPU. It needs no hub token.
      model: Qwen/Qwen3-32B
      device: cuda
      # Replies and the fingerprint are the same for any number, so it can be changed in an update.
      tensor_parallel_size: 4
      max_slots: 128
      downscale_delay: 600
      min_replicas: 1
      max_replicas: 3
      ingress_replicas: 2
      max_ingress_replicas: 4
      # The longest that a request may take. Every drain time, here and in k8s/, must be longer.
      request_timeout: 600
      drain_timeout: 610
    deployments:
      # Keep these off the GPU nodes, so that losing one of those closes no client's connection.
      - name: Ingress
        ray_actor_options: {num_cpus: 0, resources: {ingress: 1}}
      - name: BiasCache
        ray_actor_options: {num_cpus: 0, resources: {bias_cache: 1}}
