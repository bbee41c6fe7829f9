# Two to eight GPUs of 24 GB or more, with a watermark and a bias preset. k8s/overlays/gpu deploys this file.
# Elsewhere, give nodes the resources named below, and run:  serve deploy configs/gpu-autoscaled.yaml
proxy_location: EveryNode
http_options:
  host: 0.0.0.0 # set SAMESEED_API_KEY on the ingress nodes
  port: 8000

applications:
  - name: sameseed
    import_path: sameseed.deployments.app:build
    args:
      # This model reasons, calls tools, needs no hub token, and has an Apache-2.0 licence.
      # Add `revision`, a commit, for replies that stay the same when the hub's copy changes.
      model: Qwen/Qwen3-8B
      # `auto` would choose the CPU if the cluster has no GPU node yet.
      device: cuda
      # The weights take 16.4 GB, and this context's KV cache 2.4 GB. A larger GPU can use all 40,960.
      max_model_len: 16384
      # A replica is added when requests average 80% of this, and removed after 10 quiet minutes.
      max_slots: 64
      downscale_delay: 600
      # With two, a lost replica's replies resume at once on the other. 0 frees all GPUs when idle.
      min_replicas: 2
      max_replicas: 8
      ingress_replicas: 2
      max_ingress_replicas: 4
      # The longest that a request may take. Every drain time, here and in k8s/, must be longer.
      request_timeout: 600
      drain_timeout: 610

      # The key is a file on the engine and ingress nodes, so it never shows in this config.
      watermark_key_file: /etc/sameseed/watermark/key
      # With plain `gumbel`, watermarked replies that start the same continue the same, whatever their seeds.
      watermark_algorithm: dual_key_gumbel

      # With "logit_bias_preset": "no-cjk", a request bans these scripts without sending a list of tokens.
      logit_bias_presets:
        no-cjk:
          ban_scripts: [Han, Hiragana, Katakana, Hangul]
    deployments:
      # Keep these off the GPU nodes, so that losing one of those closes no client's connection.
      - name: Ingress
        ray_actor_options: {num_cpus: 0, resources: {ingress: 1}}
      - name: BiasCache
        ray_actor_options: {num_cpus: 0, resources: {bias_cache: 1}}
