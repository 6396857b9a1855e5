"""Fields that the gateway does not know, and that a provider of the same API may."""

# An engine's own fields. Those that it may be given are each endpoint's `extras`.
_OF_ENGINES = (
    "priority request_id cache_salt kv_transfer_params ec_transfer_params vllm_xargs session_id "
    "use_beam_search best_of length_penalty ignore_eos min_tokens stream_interval prompt_logprobs "
    "chat_template chat_template_kwargs mm_processor_kwargs media_io_kwargs prompt_embeds "
    "documents previous_input_messages echo return_token_ids return_prompt_text "
    "return_tokens_as_token_ids enable_response_messages logits_processors structured_outputs "
    "guided_json guided_regex guided_choice guided_grammar guided_decoding_backend "
    "repetition_penalty min_p stop_token_ids"
)
# They keep something in the account that all tenants share, or read it.
_OF_THE_ACCOUNT = "store background conversation previous_response_id diagnostics data_sources"
# They let a client choose another model, or another way there, than the one that it pays for.
_OF_ROUTERS = (
    "models route provider preset fallbacks context_window_fallbacks api_base api_key base_url "
    "extra_body extra_headers extra_query stream stream_options"
)

NEVER_PASSED = frozenset(f"{_OF_ENGINES} {_OF_THE_ACCOUNT} {_OF_ROUTERS}".split())
