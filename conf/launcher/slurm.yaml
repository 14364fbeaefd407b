# @package _global_
# One array task for each cell. Add hydra.launcher.partition=... and hydra.launcher.gpus_per_node=1.
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  launcher:
    name: initlab
    cpus_per_task: 2
    mem_gb: 4
    timeout_min: 120
    max_num_timeout: 20  # how often a task that timed out is requeued
