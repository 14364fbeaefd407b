name: adam
_target_: torch.optim.Adam
usual_lr: 0.001
momentum: 0.9  # beta 1
