# What training and analysis have in common.
study: null  # training makes a new name; the analysis takes the newest
results_dir: results
# How verdicts are reached. In training, these are for networks=auto.
metric: null  # test_loss for paired trials, else amse; or accuracy, steps_to_threshold, or your own
loss_threshold: null  # for steps_to_threshold; by default a loss that every healthy initialiser reaches
higher_is_better: null  # needed for a metric whose direction is not known from its name
compare: null  # init; or any other setting, such as optimizer; or a file's column of arms
baseline: null  # test each arm against this one only
alpha: 0.05  # at most this fraction of tables gets a false verdict
margin: 0.1  # equivalent: the improvement is within ± margin (unpaired: the chance of winning, 0.5 ± margin)
wandb:
  mode: null  # $WANDB_MODE, else auto: online when logged in, else offline. Or disabled.
  project: null  # $WANDB_PROJECT, else initlab
  entity: null  # $WANDB_ENTITY
hydra:
  help:
    footer: ""
