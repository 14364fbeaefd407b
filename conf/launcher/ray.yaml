# @package _global_
# A Ray instance on this machine, or hydra.launcher.ray.init.address=... for a cluster.
defaults:
  - override /hydra/launcher: ray

hydra:
  launcher:
    ray:
      init:
        include_dashboard: false
        logging_level: error
      remote:
        num_cpus: 1
        num_gpus: 0
