# python -m orbitlite.launch --num_workers=2 -- orbitlite --experiment=digits \
#   --config_file=configs/digits_multi_worker_mirrored.yaml --model_dir=runs/workers
runtime:
  distribution_strategy: multi_worker_mirrored
trainer:
  train_steps: 1000
  steps_per_loop: 250
  validation_interval: 500
  checkpoint_interval: 500
