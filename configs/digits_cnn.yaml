# orbitlite --experiment=digits --config_file=configs/digits_cnn.yaml --model_dir=runs/cnn
trainer:
  train_steps: 1000
  steps_per_loop: 250
  validation_interval: 500
  checkpoint_interval: 500
task:
  model: cnn
  width: 32
