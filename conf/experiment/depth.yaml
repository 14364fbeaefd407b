# @package _global_
# Do the rankings hold in deeper networks?
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      init: he,nox,xavier,plutonian,self_root
      activation: relu,swish,tanh
      model.hidden: "[40],[40,40],[40,40,40,40],[40,40,40,40,40,40,40,40]"
