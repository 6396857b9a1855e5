addr: "127.0.0.1:9090"
providers:
  - name: openai
    api_key: ${OPENAI_KEY}   # a comment
    model: mini
    models: large, llama
    price_in: 0.15
    price_out: 0.6
  - name: ollama
    base_url: http://gpu01:11434
    model: llama
    models: "*"
  - name: other
    model: x
    api_key: sk-literal-other
upstream_timeout_s: 45
max_attempts: 3
breaker_failures: 0
cache_ttl_s: 90
redact_output: true
guard_provider: ollama
guard_model: judge
guard_mode: flag
rate_limit_rpm: 30
budget_usd_daily: 5
api_keys: sk-literal-a,sk-literal-b
redis: cache01:6379
