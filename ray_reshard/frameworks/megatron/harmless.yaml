# Settings of Megatron that do not change what the weights compute, as globs. Any other that is
# switched on, and that is neither read nor refused, is named in a warning. Keep globs away from
# attention, norms, activations, positions and routers, where a release may add a harmful one.
always:
  shown by the tensors: >-
    add_bias_linear add_qkv_bias qk_layernorm gated_linear_unit multi_latent_attention num_experts
    moe_ffn_hidden_size moe_layer_freq moe_shared_expert_intermediate_size moe_shared_expert_gate
    moe_router_enable_expert_bias mtp_num_layers mtp_enabled encoder_num_layers decoder_num_layers
    padded_vocab_size pad_vocab_size should_pad_vocab make_vocab_size_divisible_by vocab_extra_ids
    hetereogenous_dist_checkpoint moe_single_grouped_weight moe_single_grouped_bias
  older spellings of what is read: >-
    add_position_embedding use_rotary_position_embeddings layernorm_epsilon disable_bias_linear
    use_mcore_models unpadded_vocab_size
  idle unless a refused setting is on: >-
    dsa_* csa_* gdn_* gdp_* mamba_* use_mamba_mem_eff_path mhc_* use_fused_mhc mup_* yarn_*
    linear_attention_freq linear_conv_kernel_dim linear_key_head_dim linear_value_head_dim
    linear_num_key_heads linear_num_value_heads output_projection_groups rmsnorm_impl
    output_projection_lora_rank hash_moe_vocab_size moe_shortcut_disable_mtp moe_shortcut_parallel
    relative_attention_* wide_residual_streamwise_sigmoid_init_scale wide_residual_retention_*
    wide_residual_learned_retention experimental_attention_variant_loss_scale_func
    moe_router_quantile_balancing_* moe_router_qb_num_bins
  of other kinds of model: >-
    bert_* output_bert_embeddings vision_* dino_* swin_* img_h img_w patch_dim num_channels
    num_classes classes_fraction data_per_class_fraction head_lr_mult mask_* iter_per_epoch
    short_seq_prob retro_* retriever_* ict_* indexer_* biencoder_*
  how the work is shared: >-
    *_parallel_size *_parallel_sizes *tensor_parallel_num_*_shards sequence_parallel world_size
    rank local_rank gtp_* expert_gtp_* pipeline_* *_pipeline_num_layers *_pipeline_stage
    *_pipeline_rank account_for_*_in_pipeline_split *_context_parallel mtp_standalone
    cp_comm_type linear_cp_mode linear_cp_layout attention_cp_layout parallel_output
    microbatch_group_size_per_vp_stage use_tp_pp_dp_mapping moe_extended_tp
  communication: >-
    tp_comm_* overlap_* *_overlap *p2p* align_* ddp_* nccl_* *fsdp* *_hsdp *sharding_strategy
    distributed_* *_sync_func *_process_groups use_sharp sharp_enabled_group
    high_priority_* symmetric_ar_type *scatter_* defer_embedding_wgrad_compute wgrad_deferral_limit
    delay_wgrad_compute ep_overlap_* deallocate_pipeline_outputs async_* lazy_mpu_init
    fake_process_group external_gpu_device_mapping disable_symmetric_registration
    create_separate_param_all_gather_groups suggested_communication_unit_size
    moe_token_dispatcher_type moe_enable_deepep moe_deepep_* moe_flex_dispatcher_* moe_hybridep_*
    moe_ncclep_* moe_dispatch_fwd_dtype moe_combine_bwd_dtype moe_ep_invariant_combine
    moe_virtual_expert_load_balance
  precision: >-
    fp16 bf16 fp8 fp8_* fp4 fp4_* params_dtype autocast_dtype enable_autocast logit_dtype
    fp32_residual_connection attention_softmax_in_fp32 apply_query_key_layer_scaling
    moe_router_dtype fp16_lm_cross_entropy *_in_bf16 first_last_layers_bf16 tp_only_amax_red
    disable_bf16_reduced_precision_matmul activation_func_fp8_input_store quant_recipe use_kitchen
    use_kitchen_attention kitchen_* te_precision_config_file mla_proj_use_quantization
    moe_router_padding_for_* keep_fp8_transpose_cache reuse_grad_buf_for_mxfp8_param_ag
  kernels and memory: >-
    *_fusion fused_* use_fused_* cross_entropy_* moe_permute_fusion_into_hybridep *grouped_gemm*
    moe_use_grouped_tensor moe_megakernel_* moe_pad_* moe_paged_stash* attention_backend flash_*
    use_flash_attn transformer_impl use_transformer_engine_* use_te_* *persist_layer_norm
    memory_efficient_layer_norm disable_parameter_transpose_cache disable_jit_fuser onnx_safe
    *cuda_graph* *recompute* *offload* distribute_saved_activations checkpoint_activations
    num_microbatches_with_partial_activation_checkpoints mlp_chunks_* cache_mla_latents
    deterministic_mode batch_invariant_* triton_* pin_* empty_unused_memory_level manual_gc*
    moe_training_matches_inference use_arbitrary_attention_mask enable_experimental
  initialisation: >-
    *init_method* *_initialization init_model_with_meta_device data_parallel_random_init seed
    te_rng_tracker moe_use_upcycling moe_upcycling_granularity
  the loss and regularisation: >-
    hidden_dropout attention_dropout calculate_per_token_loss moe_aux_loss_coeff moe_z_loss_coeff
    moe_input_jitter_eps moe_router_bias_update_rate moe_router_load_balancing_type
    moe_expert_capacity_factor moe_expert_rank_capacity_factor moe_token_drop*
    moe_enable_routing_replay mtp_loss_* mtp_*_loss_* mtp_kd_* mtp_detach_heads qk_clip qk_clip_*
    mtp_normalize_loss_by_main_tokens freeze_* logits_save_* logits_load_* sft sft_* grpo_* rl_*
    perform_rl_step langrl_* refit_*
  the optimizer: >-
    *optimizer* *opt_param_scheduler adam_* sgd_* muon_* lion_* moe_router_skip_muon lr lr_* min_lr
    step_lr_* decoupled_* warmup *weight_decay* apply_wd_to_qk_layernorm embedding_min_norm
    clip_grad *loss_scale* hysteresis *grad_scale_func *_grads* grad_reduce_* *_grad skip_sync_*
    main_params_dtype exp_avg_* layer_wise_param_layout dump_param_to_param_group_map
    store_param_remainders
  the run and its data: >-
    *batch_size* train_* *_train_samples *_valid_samples max_steps iteration curr_iteration
    iterations_to_skip phase_transition_iterations do_train do_valid do_test skip_train test_*
    eval_* start_eval_at_iter *validation* valid_data_path exit_* *seq_length* variable_seq_lengths
    max_seqlen_per_dp_cp_rank sequence_packing_scheduler pad_packed_seq_alignment data_* *dataset*
    *dataloader* *_data_args_path split mock_data mmap_bin_files *_workers sample_rate fim_*
    varlen_* reset_position_ids reset_attention_mask eod_mask_loss object_storage_cache_path
    allow_ambiguous_pad_tokens *tokenizer* tiktoken_* vocab_file merge_file metadata_path
    special_tokens chat_template use_gigatoken trust_remote_code model_type yaml_cfg
    num_floating_point_operations_so_far
  checkpoints: >-
    *ckpt* *checkpoint* save save_* load load_* no_save_* no_load_* non_persistent_* finetune
    distrib_optim_* replication* verify_integrity *_msc* hf_model_* *_deprecated deprecated_*
  logs and faults: >-
    log_* logging_* *_logging config_logger_dir timers timing_* barrier_with_L1_time tensorboard_*
    tensor_metrics wandb_* *one_logger* app_tag_* otel_* profile* *_profiler* record_* nvtx_ranges
    memory_snapshot_path moe_routing_trace_* *straggler* flight_recorder_* check_* rerun_mode
    spiky_loss_factor error_injection_* result_rejected_tracker_filename fault_injector_* ft_*
    enable_ft_package calc_ft_timeouts inprocess_* adlr_* gpu_sniff_test_interval
    run_workload_inspector_server
  serving: >-
    inference_* use_inference_optimized_layers use_legacy_static_engine max_tokens_to_oom host
    coordinator_host kv_cache_management_mode static_kv_memory_pointers enable_chunked_prefill
    num_speculative_tokens offset_sampling_seed_by_dp_rank disagg_*

# These are harmless only with one of the values given, as globs too.
only_as:
  attention_latent_norm_epsilon: 1e-06
  transformer_layer_spec: "*.default_layer_spec *.local_layer_spec *.transformer_engine_* *.get_gpt_*"
  mtp_layer_spec: "*.get_gpt_*"
  mtp_layer_spec_transform: ""
  pre_wrap_hooks: ""
  post_wrap_hooks: ""
  restore_modelopt_state: ""
  transformations: ""

# No config is made for a run with an unknown setting whose name has one of these words.
parts_of_a_model: >-
  attn attention qk qkv kv head heads softmax window sliding rope rotary theta yarn alibi position*
  *norm activation *glu *gelu *relu gate gated mlp ffn residual embed* logit* *softcap* multiplier
  mup moe router expert*
