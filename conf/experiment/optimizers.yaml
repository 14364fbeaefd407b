# @package _global_
# What changes with momentum or Adam?
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      init: he,nox,xavier,plutonian,self_root
      activation: relu,swish,tanh
      optimizer: sgd,momentum,adam
