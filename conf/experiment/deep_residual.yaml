# @package _global_
# At 32 blocks with no normalisation, Fixup trains where He blows up (Zhang, Dauphin and Ma, 2019).
defaults:
  - override /model: residual
  - override /dataset: mnist1d
model:
  hidden: [32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32]
optimizer:
  lr: 0.05
trainer:
  max_epochs: 10
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      init: fixup,he
