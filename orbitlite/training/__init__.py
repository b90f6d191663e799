"""The inner loop: Trainer, Evaluator, the gradient path, plans and their tuner."""
