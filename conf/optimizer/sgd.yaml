name: sgd
_target_: torch.optim.SGD
usual_lr: 0.045
momentum: 0
