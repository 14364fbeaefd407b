# @package _global_
# One worker for each GPU, or else for each core.
defaults:
  - override /hydra/launcher: joblib
