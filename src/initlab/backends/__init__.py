"""Train initialised models. `base.Backend` is the only interface to training."""
