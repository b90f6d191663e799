# orbitlite --experiment=digits --config_file=configs/digits_gpu.yaml --model_dir=runs/gpu
# Uses every GPU of the machine. Not yet run on a real GPU.
runtime:
  distribution_strategy: mirrored
  all_reduce_alg: nccl
  mixed_precision_dtype: float16
trainer:
  train_steps: 1000
  steps_per_loop: 250
  validation_interval: 500
  checkpoint_interval: 500
task:
  global_batch_size: 128
