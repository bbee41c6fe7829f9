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
      # It reasons, calls tools, needs no hub token, and has an Apache-2.0 licence.
      model: Qwen/Qwen3-8B
      device: cuda
      replicas: 1
      # The weights take 16.4 GB, and a full context 2.4 GB more. A larger GPU can have the model's 40,960.
      max_model_len: 16384
      max_slots: 64
