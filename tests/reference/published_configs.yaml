# The config.json of published models, by their names on the Hugging Face hub. support/published.py shrinks them.
deepseek-ai/DeepSeek-V3:
  {architectures: [DeepseekV3ForCausalLM], attention_bias: false, attention_dropout: 0.0, auto_map: {
      AutoConfig: configuration_deepseek.DeepseekV3Config, AutoModel: modeling_deepseek.DeepseekV3Model,
      AutoModelForCausalLM: modeling_deepseek.DeepseekV3ForCausalLM}, bos_token_id: 0, eos_token_id: 1,
    ep_size: 1, first_k_dense_replace: 3, hidden_act: silu, hidden_size: 7168, initializer_range: 0.02,
    intermediate_size: 18432, kv_lora_rank: 512, max_position_embeddings: 163840, model_type: deepseek_v3,
    moe_intermediate_size: 2048, moe_layer_freq: 1, n_group: 8, n_routed_experts: 256, n_shared_experts: 1,
    norm_topk_prob: true, num_attention_heads: 128, num_experts_per_tok: 8, num_hidden_layers: 61,
    num_key_value_heads: 128, num_nextn_predict_layers: 1, q_lora_rank: 1536, qk_nope_head_dim: 128,
    qk_rope_head_dim: 64, quantization_config: {activation_scheme: dynamic, fmt: e4m3, quant_method: fp8,
      weight_block_size: [128, 128]}, rms_norm_eps: 1.0e-06, rope_scaling: {beta_fast: 32, beta_slow: 1,
      factor: 40, mscale: 1.0, mscale_all_dim: 1.0, original_max_position_embeddings: 4096, type: yarn},
    rope_theta: 10000, routed_scaling_factor: 2.5, scoring_func: sigmoid, tie_word_embeddings: false,
    topk_group: 4, topk_method: noaux_tc, torch_dtype: bfloat16, transformers_version: 4.33.1, use_cache: true,
    v_head_dim: 128, vocab_size: 129280}
meta-llama/Llama-3.1-8B:
  {architectures: [LlamaForCausalLM], attention_bias: false, attention_dropout: 0.0, bos_token_id: 128000,
    eos_token_id: 128001, hidden_act: silu, hidden_size: 4096, initializer_range: 0.02, intermediate_size: 14336,
    max_position_embeddings: 131072, mlp_bias: false, model_type: llama, num_attention_heads: 32,
    num_hidden_layers: 32, num_key_value_heads: 8, pretraining_tp: 1, rms_norm_eps: 1.0e-05, rope_scaling: {
      factor: 8.0, high_freq_factor: 4.0, low_freq_factor: 1.0, original_max_position_embeddings: 8192,
      rope_type: llama3}, rope_theta: 500000.0, tie_word_embeddings: false, torch_dtype: bfloat16,
    transformers_version: 4.43.0.dev0, use_cache: true, vocab_size: 128256}
meta-llama/Llama-3.2-1B-Instruct:
  {architectures: [LlamaForCausalLM], attention_bias: false, attention_dropout: 0.0, bos_token_id: 128000,
    eos_token_id: [128001, 128008, 128009], head_dim: 64, hidden_act: silu, hidden_size: 2048, initializer_range: 0.02,
    intermediate_size: 8192, max_position_embeddings: 131072, mlp_bias: false, model_type: llama,
    num_attention_heads: 32, num_hidden_layers: 16, num_key_value_heads: 8, pretraining_tp: 1, rms_norm_eps: 1.0e-05,
    rope_scaling: {factor: 32.0, high_freq_factor: 4.0, low_freq_factor: 1.0, original_max_position_embeddings: 8192,
      rope_type: llama3}, rope_theta: 500000.0, tie_word_embeddings: true, torch_dtype: bfloat16,
    transformers_version: 4.45.0.dev0, use_cache: true, vocab_size: 128256}
mistralai/Ministral-3-3B-Base-2512:
  {architectures: [Mistral3ForConditionalGeneration], dtype: bfloat16, image_token_index: 10, model_type: mistral3,
    multimodal_projector_bias: false, projector_hidden_act: gelu, spatial_merge_size: 2, text_config: {
      attention_dropout: 0.0, head_dim: 128, hidden_act: silu, hidden_size: 3072, initializer_range: 0.02,
      intermediate_size: 9216, max_position_embeddings: 262144, model_type: ministral3, num_attention_heads: 32,
      num_hidden_layers: 26, num_key_value_heads: 8, rms_norm_eps: 1.0e-05, rope_parameters: {beta_fast: 32.0,
        beta_slow: 1.0, factor: 16.0, llama_4_scaling_beta: 0.1, mscale: 1.0, mscale_all_dim: 1.0,
        original_max_position_embeddings: 16384, rope_theta: 1000000.0, rope_type: yarn, type: yarn},
      sliding_window: null, tie_word_embeddings: true, use_cache: true, vocab_size: 131072}, transformers_version: 5.0.0.dev0,
    vision_config: {attention_dropout: 0.0, head_dim: 64, hidden_act: silu, hidden_size: 1024, image_size: 1540,
      initializer_range: 0.02, intermediate_size: 4096, model_type: pixtral, num_attention_heads: 16,
      num_channels: 3, num_hidden_layers: 24, patch_size: 14, rope_parameters: {rope_theta: 10000.0,
        rope_type: default}, rope_theta: 10000.0}, vision_feature_layer: -1}
mistralai/Mistral-7B-v0.1:
  {architectures: [MistralForCausalLM], bos_token_id: 1, eos_token_id: 2, hidden_act: silu, hidden_size: 4096,
    initializer_range: 0.02, intermediate_size: 14336, max_position_embeddings: 32768, model_type: mistral,
    num_attention_heads: 32, num_hidden_layers: 32, num_key_value_heads: 8, rms_norm_eps: 1.0e-05,
    rope_theta: 10000.0, sliding_window: 4096, tie_word_embeddings: false, torch_dtype: bfloat16,
    transformers_version: 4.34.0.dev0, use_cache: true, vocab_size: 32000}
mistralai/Mistral-7B-v0.3:
  {architectures: [MistralForCausalLM], attention_dropout: 0.0, bos_token_id: 1, eos_token_id: 2,
    hidden_act: silu, hidden_size: 4096, initializer_range: 0.02, intermediate_size: 14336, max_position_embeddings: 32768,
    model_type: mistral, num_attention_heads: 32, num_hidden_layers: 32, num_key_value_heads: 8,
    rms_norm_eps: 1.0e-05, rope_theta: 1000000.0, sliding_window: null, tie_word_embeddings: false,
    torch_dtype: bfloat16, transformers_version: 4.42.0.dev0, use_cache: true, vocab_size: 32768}
mistralai/Mixtral-8x7B-v0.1:
  {architectures: [MixtralForCausalLM], attention_dropout: 0.0, bos_token_id: 1, eos_token_id: 2,
    hidden_act: silu, hidden_size: 4096, initializer_range: 0.02, intermediate_size: 14336, max_position_embeddings: 32768,
    model_type: mixtral, num_attention_heads: 32, num_experts_per_tok: 2, num_hidden_layers: 32,
    num_key_value_heads: 8, num_local_experts: 8, output_router_logits: false, rms_norm_eps: 1.0e-05,
    rope_theta: 1000000.0, router_aux_loss_coef: 0.02, sliding_window: null, tie_word_embeddings: false,
    torch_dtype: bfloat16, transformers_version: 4.36.0.dev0, use_cache: true, vocab_size: 32000}
moonshotai/Kimi-K2-Instruct:
  {architectures: [DeepseekV3ForCausalLM], attention_bias: false, attention_dropout: 0.0, auto_map: {
      AutoConfig: configuration_deepseek.DeepseekV3Config, AutoModel: modeling_deepseek.DeepseekV3Model,
      AutoModelForCausalLM: modeling_deepseek.DeepseekV3ForCausalLM}, aux_loss_alpha: 0.001, bos_token_id: 163584,
    eos_token_id: 163585, first_k_dense_replace: 1, hidden_act: silu, hidden_size: 7168, initializer_range: 0.02,
    intermediate_size: 18432, kv_lora_rank: 512, max_position_embeddings: 131072, model_type: kimi_k2,
    moe_intermediate_size: 2048, moe_layer_freq: 1, n_group: 1, n_routed_experts: 384, n_shared_experts: 1,
    norm_topk_prob: true, num_attention_heads: 64, num_experts_per_tok: 8, num_hidden_layers: 61,
    num_key_value_heads: 64, num_nextn_predict_layers: 0, pretraining_tp: 1, q_lora_rank: 1536,
    qk_nope_head_dim: 128, qk_rope_head_dim: 64, quantization_config: {activation_scheme: dynamic,
      fmt: e4m3, quant_method: fp8, weight_block_size: [128, 128]}, rms_norm_eps: 1.0e-06, rope_scaling: {
      beta_fast: 1.0, beta_slow: 1.0, factor: 32.0, mscale: 1.0, mscale_all_dim: 1.0, original_max_position_embeddings: 4096,
      type: yarn}, rope_theta: 50000.0, routed_scaling_factor: 2.827, scoring_func: sigmoid, seq_aux: true,
    tie_word_embeddings: false, topk_group: 1, topk_method: noaux_tc, torch_dtype: bfloat16, transformers_version: 4.48.3,
    use_cache: true, v_head_dim: 128, vocab_size: 163840}
moonshotai/Kimi-K2.5:
  {architectures: [KimiK25ForConditionalGeneration], auto_map: {AutoConfig: configuration_kimi_k25.KimiK25Config,
      AutoModel: modeling_kimi_k25.KimiK25ForConditionalGeneration, AutoModelForCausalLM: modeling_kimi_k25.KimiK25ForConditionalGeneration},
    bos_token_id: 163584, dtype: bfloat16, eos_token_id: 163585, ignore_index: -100, media_placeholder_token_id: 163605,
    model_type: kimi_k25, pad_token_id: 163839, text_config: {_name_or_path: '', add_cross_attention: false,
      architectures: [DeepseekV3ForCausalLM], attention_bias: false, attention_dropout: 0.0, auto_map: {
        AutoConfig: configuration_deepseek.DeepseekV3Config, AutoModel: modeling_deepseek.DeepseekV3Model,
        AutoModelForCausalLM: modeling_deepseek.DeepseekV3ForCausalLM}, aux_loss_alpha: 0.001, bad_words_ids: null,
      begin_suppress_tokens: null, bos_token_id: 163584, chunk_size_feed_forward: 0, cross_attention_hidden_size: null,
      decoder_start_token_id: null, diversity_penalty: 0.0, do_sample: false, dtype: bfloat16, early_stopping: false,
      encoder_no_repeat_ngram_size: 0, eos_token_id: 163585, ep_size: 1, exponential_decay_length_penalty: null,
      finetuning_task: null, first_k_dense_replace: 1, forced_bos_token_id: null, forced_eos_token_id: null,
      hidden_act: silu, hidden_size: 7168, id2label: {'0': LABEL_0, '1': LABEL_1}, initializer_range: 0.02,
      intermediate_size: 18432, is_decoder: false, is_encoder_decoder: false, kv_lora_rank: 512,
      label2id: {LABEL_0: 0, LABEL_1: 1}, length_penalty: 1.0, max_length: 20, max_position_embeddings: 262144,
      min_length: 0, model_type: kimi_k2, moe_intermediate_size: 2048, moe_layer_freq: 1, n_group: 1,
      n_routed_experts: 384, n_shared_experts: 1, no_repeat_ngram_size: 0, norm_topk_prob: true,
      num_attention_heads: 64, num_beam_groups: 1, num_beams: 1, num_experts_per_tok: 8, num_hidden_layers: 61,
      num_key_value_heads: 64, num_nextn_predict_layers: 0, num_return_sequences: 1, output_attentions: false,
      output_hidden_states: false, output_scores: false, pad_token_id: 163839, prefix: null, pretraining_tp: 1,
      problem_type: null, pruned_heads: {}, q_lora_rank: 1536, qk_nope_head_dim: 128, qk_rope_head_dim: 64,
      quantization_config: {config_groups: {group_0: {input_activations: null, output_activations: null,
            targets: [Linear], weights: {actorder: null, block_structure: null, dynamic: false,
              group_size: 32, num_bits: 4, observer: minmax, observer_kwargs: {}, strategy: group,
              symmetric: true, type: int}}}, format: pack-quantized, ignore: [lm_head, 're:.*self_attn.*',
          're:.*shared_experts.*', 're:.*mlp\.(gate|up|gate_up|down)_proj.*'], kv_cache_scheme: null,
        quant_method: compressed-tensors, quantization_status: compressed}, remove_invalid_values: false,
      repetition_penalty: 1.0, return_dict: true, return_dict_in_generate: false, rms_norm_eps: 1.0e-05,
      rope_scaling: {beta_fast: 32.0, beta_slow: 1.0, factor: 64.0, mscale: 1.0, mscale_all_dim: 1.0,
        original_max_position_embeddings: 4096, type: yarn}, rope_theta: 50000.0, routed_scaling_factor: 2.827,
      scoring_func: sigmoid, sep_token_id: null, seq_aux: true, suppress_tokens: null, task_specific_params: null,
      temperature: 1.0, tf_legacy_loss: false, tie_encoder_decoder: false, tie_word_embeddings: false,
      tokenizer_class: null, top_k: 50, top_p: 1.0, topk_group: 1, topk_method: noaux_tc, torchscript: false,
      transformers_version: 4.56.2, typical_p: 1.0, use_bfloat16: false, use_cache: true, v_head_dim: 128,
      vocab_size: 163840}, tie_word_embeddings: false, use_unified_vision_chunk: true, video_placeholder: <|kimi_k25_video_placeholder|>,
    vision_config: {_attn_implementation: flash_attention_2, init_pos_emb_height: 64, init_pos_emb_time: 4,
      init_pos_emb_width: 64, merge_kernel_size: [2, 2], merge_type: sd2_tpool, mm_hidden_size: 1152,
      mm_projector_type: patchmerger, patch_size: 14, pos_emb_type: divided_fixed, projector_hidden_act: gelu,
      projector_ln_eps: 1.0e-05, text_hidden_size: 7168, video_attn_type: spatial_temporal, vt_hidden_size: 1152,
      vt_intermediate_size: 4304, vt_num_attention_heads: 16, vt_num_hidden_layers: 27}}
openai/gpt-oss-20b:
  {architectures: [GptOssForCausalLM], attention_bias: true, attention_dropout: 0.0, eos_token_id: 200002,
    experts_per_token: 4, head_dim: 64, hidden_act: silu, hidden_size: 2880, initial_context_length: 4096,
    initializer_range: 0.02, intermediate_size: 2880, layer_types: [sliding_attention, full_attention,
      sliding_attention, full_attention, sliding_attention, full_attention, sliding_attention, full_attention,
      sliding_attention, full_attention, sliding_attention, full_attention, sliding_attention, full_attention,
      sliding_attention, full_attention, sliding_attention, full_attention, sliding_attention, full_attention,
      sliding_attention, full_attention, sliding_attention, full_attention], max_position_embeddings: 131072,
    model_type: gpt_oss, num_attention_heads: 64, num_experts_per_tok: 4, num_hidden_layers: 24,
    num_key_value_heads: 8, num_local_experts: 32, output_router_logits: false, pad_token_id: 199999,
    quantization_config: {modules_to_not_convert: [model.layers.*.self_attn, model.layers.*.mlp.router,
        model.embed_tokens, lm_head], quant_method: mxfp4}, rms_norm_eps: 1.0e-05, rope_scaling: {
      beta_fast: 32.0, beta_slow: 1.0, factor: 32.0, original_max_position_embeddings: 4096, rope_type: yarn,
      truncate: false}, rope_theta: 150000, router_aux_loss_coef: 0.9, sliding_window: 128, swiglu_limit: 7.0,
    tie_word_embeddings: false, transformers_version: 4.55.0.dev0, use_cache: true, vocab_size: 201088}
Qwen/Qwen2.5-3B-Instruct:
  {architectures: [Qwen2ForCausalLM], attention_dropout: 0.0, bos_token_id: 151643, eos_token_id: 151645,
    hidden_act: silu, hidden_size: 2048, initializer_range: 0.02, intermediate_size: 11008, max_position_embeddings: 32768,
    max_window_layers: 70, model_type: qwen2, num_attention_heads: 16, num_hidden_layers: 36, num_key_value_heads: 2,
    rms_norm_eps: 1.0e-06, rope_theta: 1000000.0, sliding_window: 32768, tie_word_embeddings: true,
    torch_dtype: bfloat16, transformers_version: 4.43.1, use_cache: true, use_sliding_window: false,
    vocab_size: 151936}
Qwen/Qwen3-30B-A3B:
  {architectures: [Qwen3MoeForCausalLM], attention_bias: false, attention_dropout: 0.0, bos_token_id: 151643,
    decoder_sparse_step: 1, eos_token_id: 151645, head_dim: 128, hidden_act: silu, hidden_size: 2048,
    initializer_range: 0.02, intermediate_size: 6144, max_position_embeddings: 40960, max_window_layers: 48,
    mlp_only_layers: [], model_type: qwen3_moe, moe_intermediate_size: 768, norm_topk_prob: true,
    num_attention_heads: 32, num_experts: 128, num_experts_per_tok: 8, num_hidden_layers: 48, num_key_value_heads: 4,
    output_router_logits: false, rms_norm_eps: 1.0e-06, rope_scaling: null, rope_theta: 1000000.0,
    router_aux_loss_coef: 0.001, sliding_window: null, tie_word_embeddings: false, torch_dtype: bfloat16,
    transformers_version: 4.51.0, use_cache: true, use_sliding_window: false, vocab_size: 151936}
Qwen/Qwen3-8B:
  {architectures: [Qwen3ForCausalLM], attention_bias: false, attention_dropout: 0.0, bos_token_id: 151643,
    eos_token_id: 151645, head_dim: 128, hidden_act: silu, hidden_size: 4096, initializer_range: 0.02,
    intermediate_size: 12288, max_position_embeddings: 40960, max_window_layers: 36, model_type: qwen3,
    num_attention_heads: 32, num_hidden_layers: 36, num_key_value_heads: 8, rms_norm_eps: 1.0e-06,
    rope_scaling: null, rope_theta: 1000000, sliding_window: null, tie_word_embeddings: false, torch_dtype: bfloat16,
    transformers_version: 4.51.0, use_cache: true, use_sliding_window: false, vocab_size: 151936}
Qwen/Qwen3-VL-2B-Instruct:
  {architectures: [Qwen3VLForConditionalGeneration], image_token_id: 151655, model_type: qwen3_vl,
    text_config: {attention_bias: false, attention_dropout: 0.0, bos_token_id: 151643, dtype: bfloat16,
      eos_token_id: 151645, head_dim: 128, hidden_act: silu, hidden_size: 2048, initializer_range: 0.02,
      intermediate_size: 6144, max_position_embeddings: 262144, model_type: qwen3_vl_text, num_attention_heads: 16,
      num_hidden_layers: 28, num_key_value_heads: 8, rms_norm_eps: 1.0e-06, rope_scaling: {mrope_interleaved: true,
        mrope_section: [24, 20, 20], rope_type: default}, rope_theta: 5000000, tie_word_embeddings: true,
      use_cache: true, vocab_size: 151936}, tie_word_embeddings: true, video_token_id: 151656, vision_config: {
      deepstack_visual_indexes: [5, 11, 17], depth: 24, hidden_act: gelu_pytorch_tanh, hidden_size: 1024,
      in_channels: 3, initializer_range: 0.02, intermediate_size: 4096, model_type: qwen3_vl, num_heads: 16,
      num_position_embeddings: 2304, out_hidden_size: 2048, patch_size: 16, spatial_merge_size: 2,
      temporal_patch_size: 2}}
Qwen/Qwen3-VL-30B-A3B-Instruct:
  {architectures: [Qwen3VLMoeForConditionalGeneration], image_token_id: 151655, model_type: qwen3_vl_moe,
    text_config: {attention_bias: false, attention_dropout: 0.0, bos_token_id: 151643, decoder_sparse_step: 1,
      dtype: bfloat16, eos_token_id: 151645, head_dim: 128, hidden_act: silu, hidden_size: 2048,
      initializer_range: 0.02, intermediate_size: 6144, max_position_embeddings: 262144, mlp_only_layers: [],
      model_type: qwen3_vl_moe_text, moe_intermediate_size: 768, norm_topk_prob: true, num_attention_heads: 32,
      num_experts: 128, num_experts_per_tok: 8, num_hidden_layers: 48, num_key_value_heads: 4, rms_norm_eps: 1.0e-06,
      rope_scaling: {mrope_interleaved: true, mrope_section: [24, 20, 20], rope_type: default},
      rope_theta: 5000000, use_cache: true, vocab_size: 151936}, tie_word_embeddings: false, video_token_id: 151656,
    vision_config: {deepstack_visual_indexes: [8, 16, 24], depth: 27, hidden_act: gelu_pytorch_tanh,
      hidden_size: 1152, in_channels: 3, initializer_range: 0.02, intermediate_size: 4304, model_type: qwen3_vl_moe,
      num_heads: 16, num_position_embeddings: 2304, out_hidden_size: 2048, patch_size: 16, spatial_merge_size: 2,
      temporal_patch_size: 2}}
zai-org/GLM-4.5-Air:
  {architectures: [Glm4MoeForCausalLM], attention_bias: true, attention_dropout: 0.0, eos_token_id: [
      151329, 151336, 151338], first_k_dense_replace: 1, head_dim: 128, hidden_act: silu, hidden_size: 4096,
    initializer_range: 0.02, intermediate_size: 10944, max_position_embeddings: 131072, model_type: glm4_moe,
    moe_intermediate_size: 1408, n_group: 1, n_routed_experts: 128, n_shared_experts: 1, norm_topk_prob: true,
    num_attention_heads: 96, num_experts_per_tok: 8, num_hidden_layers: 46, num_key_value_heads: 8,
    num_nextn_predict_layers: 1, pad_token_id: 151329, partial_rotary_factor: 0.5, rms_norm_eps: 1.0e-05,
    rope_scaling: null, rope_theta: 1000000, routed_scaling_factor: 1.0, tie_word_embeddings: false,
    topk_group: 1, torch_dtype: bfloat16, transformers_version: 4.54.0, use_cache: true, use_qk_norm: false,
    vocab_size: 151552}
