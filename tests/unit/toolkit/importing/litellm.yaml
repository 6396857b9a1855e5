x-shared: &cluster
  model: hosted_vllm/Qwen/Qwen3-8B
  api_key: sk-literal-engine
  max_parallel_requests: 8
model_list:
  - model_name: qwen
    litellm_params: {<<: *cluster, api_base: "http://gpu01:8000/v1"}
    model_info: {max_input_tokens: 32768, max_output_tokens: 4096}
  - model_name: qwen
    litellm_params: {<<: *cluster, api_base: "http://gpu02:8000/v1", rpm: 60}
  - model_name: smart
    litellm_params:
      model: gpt-4o
      timeout: 30
      input_cost_per_token: 2.5e-6
      output_cost_per_token: 0.00001
      additional_drop_params: [seed]
  - model_name: smart
    litellm_params:
      model: anthropic/claude-haiku-5-5
      litellm_credential_name: claude
  - model_name: smart
    litellm_params:
      model: azure/smart
      api_key: sk-literal-azure
  - model_name: claude-*
    litellm_params: {model: ollama_chat/llama3.2}
  - model_name: "*"
    litellm_params: {model: groq/*, api_key: os.environ/GROQ_KEY}
  - model_name: anthropic/*
    litellm_params: {model: anthropic/*}
credential_list:
  - credential_name: claude
    credential_values: {api_key: os.environ/CLAUDE_KEY}
environment_variables:
  GROQ_KEY: sk-literal-groq
router_settings:
  routing_strategy: least-busy
  model_group_alias: {fast: qwen, best: {model: smart, hidden: true}}
  fallbacks: [{qwen: [best, gone]}]
  num_retries: 3
  allowed_fails: 2
  cooldown_time: 45
  redis_host: cache01
  redis_password: sk-literal/redis
litellm_settings:
  request_timeout: 600
  cache: true
  cache_params: {type: redis, ttl: 120}
  max_budget: 100
  budget_duration: 30d
  default_key_generate_params: {rpm_limit: 90, max_budget: 2.5, budget_duration: 1d}
  success_callback: [langfuse]
general_settings:
  master_key: sk-literal-master
  max_request_size_mb: 2
guardrails:
  - guardrail_name: Données personnelles
    litellm_params:
      guardrail: presidio
      mode: [pre_call, post_call]
      default_on: true
      output_parse_pii: true
      pii_entities_config: {EMAIL_ADDRESS: MASK, CREDIT_CARD: BLOCK, PERSON: MASK}
  - guardrail_name: secrets
    litellm_params: {guardrail: hide-secrets, mode: pre_call}
  - guardrail_name: vendor
    litellm_params: {guardrail: lakera, api_key: sk-literal-lakera}
mcp_servers:
  docs: {url: "https://mcp.example.org/mcp", auth_type: bearer_token, auth_value: sk-literal-mcp}
  keyed: {url: "https://mcp.example.org/sk-literal-path/mcp"}
  local: {transport: stdio, command: npx}
