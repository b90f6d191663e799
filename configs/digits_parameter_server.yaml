# python -m orbitlite.launch --num_workers=2 --num_ps=1 -- orbitlite --experiment=digits \
#   --config_file=configs/digits_parameter_server.yaml --model_dir=runs/ps
runtime:
  distribution_strategy: parameter_server
trainer:
  train_steps: 1000
  steps_per_loop: 250
  validation_interval: 500
  checkpoint_interval: 500
