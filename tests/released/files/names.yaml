# The names that the release documented. Its settings are in settings.yaml.
__all__: [LLM, Detection, Reply, RequestError, SetupError, detect_watermark]
Reply: [text, token_ids, finish_reason, stop_reason, seed, prompt_token_ids, reasoning, reasoning_capped,
  tool_calls, logprobs, prompt_logprobs, watermarked]
imports: ["sameseed.deployments.app:build", sameseed.deployments.cluster.SERVE_TUNING]
# The tests spell out the POST routes.
get: [/health, /ready, /openapi.json, /v1/models, "/v1/models/{name}", /tokenizer_info, /get_model_info, /v2,
  /v2/health/live, /v2/health/ready, "/v2/models/{name}", "/v2/models/{name}/ready",
  "/v2/models/{name}/versions/1"]
# `resumes_total` shows only after a replica is lost, so the failover tests read it.
metrics: [time_to_first_token_seconds_bucket, request_time_per_output_token_seconds_bucket,
  e2e_request_latency_seconds_bucket, request_success_total, num_requests_running, slots,
  num_requests_waiting, pages_used, pages, kv_cache_usage_perc, bias_rows_used, prompt_tokens_total,
  generation_tokens_total, steps_total, prefix_cache_queries_total, prefix_cache_hits_total,
  num_preemptions_total, bias_cache_queries_total, bias_cache_hits_total, bias_normalizations_total,
  overloads_total]
flags:
  serve: [config, model, revision, served-model-name, chat-template, tool-format, reasoning-start,
    reasoning-end, reasoning-share, logit-bias-presets, unknown-fields, exclude-input-in-output, device,
    kernels, dtype, threads, max-model-len, max-slots, kv-cache-tokens, step-tokens, prefix-cache, speculate,
    watermark-key-file, watermark-algorithm, watermark-alpha, watermark-context-width, watermark-dedup,
    watermark-history, watermark-short-context, watermark-enforce, watermark-detect-route, host, port,
    api-key, ray-address, metrics-port, replicas, min-replicas, max-replicas, ingress-replicas,
    max-ingress-replicas, upscale-delay, downscale-delay, message-rate, bias-cache-bytes, stall-timeout,
    step-timeout, drain-timeout, replica-timeout, request-timeout, max-queue, max-body-bytes, max-reply-bytes,
    max-json-depth, max-sequences, max-stop-strings, max-bad-words, max-string-bytes]
  batch: [config, model, revision, served-model-name, chat-template, tool-format, reasoning-start,
    reasoning-end, reasoning-share, logit-bias-presets, unknown-fields, device, kernels, dtype, threads,
    max-model-len, max-slots, kv-cache-tokens, step-tokens, prefix-cache, speculate, watermark-key-file,
    watermark-algorithm, watermark-alpha, watermark-context-width, watermark-dedup, watermark-history,
    watermark-short-context, watermark-enforce, ray-address, metrics-port, replicas, min-replicas,
    max-replicas, upscale-delay, downscale-delay, bias-cache-bytes, stall-timeout, step-timeout,
    drain-timeout, replica-timeout, max-body-bytes, max-reply-bytes, max-json-depth, max-sequences,
    max-stop-strings, max-bad-words, max-string-bytes]
  detect: [model, revision, watermark-key-file, watermark-algorithm, watermark-alpha, watermark-context-width,
    config, read-as, encoding]
  check: [config, model, revision, device, kernels, dtype, threads, max-model-len]
