# orbitlite --experiment=digits --config_file=configs/digits.yaml --model_dir=runs/digits
# These are the experiment's defaults: a file to copy and change.
runtime:
  distribution_strategy: auto
trainer:
  plan: auto
  train_steps: 30000
  steps_per_loop: 2000
  validation_interval: 10000
  checkpoint_interval: 10000
task:
  model: mlp
  width: 128
  global_batch_size: 64
  learning_rate: 3e-3
  weight_decay: 0.05
