# @package _global_
# Is Plutonian good for convolutions?
defaults:
  - override /model: cnn
  - override /dataset: mnist1d
  - override /optimizer: adam
optimizer:
  schedule: cosine
trainer:
  max_steps: 800
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      init: he,nox,xavier,plutonian,self_root
