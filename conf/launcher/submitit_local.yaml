# @package _global_
# Runs submitit on this machine, to test a SLURM sweep. max_batch_size limits it to two cells at a time.
defaults:
  - override /hydra/launcher: submitit_local

hydra:
  launcher:
    timeout_min: 525600  # a year, because submitit needs a limit
  sweeper:
    max_batch_size: 2
  job:
    env_set:
      OMP_NUM_THREADS: "1"
