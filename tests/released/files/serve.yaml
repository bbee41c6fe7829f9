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
      min_replicas: 2
      max_replicas: 4
      ingress_replicas: 2
      request_timeout: 600
      drain_timeout: 610
    deployments:
      - name: EngineReplica
        max_replicas_per_node: 1
      - name: Ingress
        ray_actor_options: {num_cpus: 0, resources: {ingress: 1}}
      - name: BiasCache
        ray_actor_options: {num_cpus: 0, resources: {bias_cache: 1}}
