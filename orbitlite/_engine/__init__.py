"""The Trainer and the Evaluator, and the steps that they run on the devices."""
