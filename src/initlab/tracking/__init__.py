"""Logging to and reading from Weights & Biases.

Every run is first written to the study directory as an offline run. In online mode, `wandb sync`
then uploads it, and the upload is verified by reading the run back.
"""
