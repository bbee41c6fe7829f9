# One GPU of 24 GB or more on this machine:  serve run configs/gpu.yaml
# `args` are sameseed's settings (docs/settings.md). All else is Ray Serve's own.
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1 # for other machines, use 0.0.0.0 and set SAMESEED_API_KEY
  port: 8000

applications:
  - name: sameseed
    import_path: sameseed.deployments.app:build
    args:
      # This model reasons, calls tools, needs no hub token, and has an Apache-2.0 licence.
      model: Qwen/Qwen3-8B
      device: cuda
      replicas: 1
      # With no second GPU, an update must stop the old engine first. With one, remove this.
      max_surge_percent: 0
      # The weights take 16.4 GB, and this context's KV cache 2.4 GB. A larger GPU can use all 40,960.
      max_model_len: 16384
      max_slots: 64
      # In an update, an old engine gets longer to finish than any request may take.
      request_timeout: 600
      drain_timeout: 610
