# orbitlite --experiment=digits --config_file=configs/digits_tpu.yaml --tpu=local --model_dir=runs/tpu
# A remote TPU needs a gs:// folder. Not yet run on a real TPU.
runtime:
  distribution_strategy: tpu
  mixed_precision_dtype: bfloat16
trainer:
  train_steps: 1000
  steps_per_loop: 250
  validation_interval: 500
  checkpoint_interval: 500
task:
  global_batch_size: 128
