# A small model on this machine's CPU:  serve run configs/cpu.yaml
# `args` are sameseed's settings (docs/settings.md). All else is Ray Serve's own.
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: sameseed
    import_path: sameseed.deployments.app:build
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      device: cpu
      # In an update, an old engine gets longer to finish than any request may take.
      request_timeout: 600
      drain_timeout: 610
