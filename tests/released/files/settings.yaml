# Every setting of the release.
model: qwen3
revision: null
served_model_name: [tiny, team/tiny]
chat_template: null
tool_format: auto
reasoning_start: <think>
reasoning_end: </think>
reasoning_share: 0.8
logit_bias_presets:
  latin:
    ban_scripts: [Han]
  short:
    logit_bias: {'2': 5}
unknown_fields: refuse
exclude_input_in_output: false
device: cpu
kernels: auto
dtype: auto
threads: 1
max_model_len: 512
max_slots: 8
kv_cache_tokens: 2048
step_tokens: 64
prefix_cache: true
speculate: 3
watermark_key_file: watermark.key
watermark_algorithm: dual_key_gumbel
watermark_alpha: 0.1
watermark_context_width: 4
watermark_dedup: single_turn
watermark_history: 8192
watermark_short_context: skip
watermark_enforce: false
watermark_detect_route: true
host: 127.0.0.1
port: 8000
api_key: [first, second]
ray_address: null
metrics_port: 9090
replicas: null
min_replicas: 0
max_replicas: 2
ingress_replicas: 1
max_ingress_replicas: 2
upscale_delay: 10.0
downscale_delay: 300.0
message_rate: 40
bias_cache_bytes: 67108864
stall_timeout: 10.0
step_timeout: 60.0
drain_timeout: 20.0
replica_timeout: 300.0
request_timeout: 3600.0
max_queue: 256
max_body_bytes: 16777216
max_reply_bytes: 268435456
max_json_depth: 64
max_sequences: 1024
max_stop_strings: 64
max_bad_words: 4096
max_string_bytes: 1024
