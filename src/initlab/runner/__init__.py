"""Plan and schedule training: cells, hyperparameter searches, workers and launchers."""
