# orbitlite --experiment=text_lm --config_file=configs/text_lm.yaml --model_dir=runs/text_lm
# These are the experiment's defaults: a file to copy and change.
trainer:
  train_steps: 1500
  steps_per_loop: 100
  validation_interval: 500
  clip_norm: 1.0
task:
  input_path: null  # Any text file. With null, the help topics that come with Python.
  sequence_length: 64
  width: 64
  num_layers: 2
  num_heads: 4
  global_batch_size: 16
  learning_rate: 5e-3
  warmup_fraction: 0.05
  weight_decay: 0.01
