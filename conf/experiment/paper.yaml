# @package _global_
# The paper's grid. Add dataset=mnist,census for all 600 networks.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      init: he,nox,xavier,plutonian,self_root
      activation: relu,swish,tanh
