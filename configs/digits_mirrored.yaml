# orbitlite --experiment=digits --config_file=configs/digits_mirrored.yaml --model_dir=runs/mirrored
runtime:
  distribution_strategy: mirrored
  num_cpus: 2
trainer:
  train_steps: 1000
  steps_per_loop: 250
  validation_interval: 500
  checkpoint_interval: 500
