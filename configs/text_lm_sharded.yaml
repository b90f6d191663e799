# orbitlite --experiment=text_lm --config_file=configs/text_lm_sharded.yaml --model_dir=runs/sharded
# For two processes, put `python -m orbitlite.launch --num_workers=2 --` before that.
runtime:
  mesh: {batch: 2, model: 2}
  mesh_device_type: CPU  # With null, the TPU or the GPUs if there are any.
  # Attention is split by heads, and each feed-forward block by its hidden units.
  sharding_rules:
    (query|key|value)/kernel: [null, model, null]
    (query|key|value)/bias: [model, null]
    attention_output/kernel: [model, null, null]
    up/kernel: [null, model]
    up/bias: [model]
    down/kernel: [model, null]
  fsdp: true  # All other weights are split along the batch axis.
