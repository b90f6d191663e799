"""Computes a batch's losses and metrics, for training and evaluation."""
