name: adamw
_target_: torch.optim.AdamW
usual_lr: 0.001
momentum: 0.9  # beta 1
