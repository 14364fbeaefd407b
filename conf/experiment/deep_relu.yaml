# @package _global_
# At 30 ReLU layers, He trains where Glorot stalls (He, Zhang, Ren and Sun, 2015).
defaults:
  - override /model: standard
  - override /dataset: mnist1d
model:
  hidden: [64, 64, 64, 64, 64, 64, 64, 64, 64, 64, 64, 64, 64, 64, 64, 64, 64, 64, 64, 64, 64, 64, 64, 64, 64, 64, 64, 64, 64, 64]
optimizer:
  lr: 0.02
trainer:
  max_epochs: 10
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      init: he,nox
