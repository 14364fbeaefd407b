# @package _global_
# Is Plutonian good where the layers have different activations?
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      init: he,nox,xavier,plutonian,self_root
      activation.layers: "[relu,swish],[swish,relu],[relu,tanh],[tanh,relu],[swish,tanh],[tanh,swish]"
