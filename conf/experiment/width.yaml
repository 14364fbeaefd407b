# @package _global_
# Does Nox gain on Xavier under tanh as the layers widen?
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      init: he,nox,xavier,plutonian,self_root
      activation: relu,swish,tanh
      model.hidden: "[20,20],[40,40],[100,100],[250,250]"
