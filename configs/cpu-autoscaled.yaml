# A small model on a cluster of CPU nodes. k8s/overlays/cpu deploys this file.
# Elsewhere, give nodes the resources named below, and run:  serve deploy configs/cpu-autoscaled.yaml
proxy_location: EveryNode
http_options:
  host: 0.0.0.0 # set SAMESEED_API_KEY on the ingress nodes
  port: 8000

applications:
  - name: sameseed
    import_path: sameseed.deployments.app:build
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      device: cpu
      # With two, a lost replica's replies resume at once on the other.
      min_replicas: 2
      max_replicas: 4
      ingress_replicas: 2
      # The longest that a request may take. Every drain time, here and in k8s/, must be longer.
      request_timeout: 600
      drain_timeout: 610
    deployments:
      # An engine uses all of its machine's cores.
      - name: EngineReplica
        max_replicas_per_node: 1
      # Keep these off the engines' nodes, so that losing one of those closes no client's connection.
      - name: Ingress
        ray_actor_options: {num_cpus: 0, resources: {ingress: 1}}
      - name: BiasCache
        ray_actor_options: {num_cpus: 0, resources: {bias_cache: 1}}
