# Data that the user's training code reads: DataLoaders, a LightningDataModule, or inside train_fn.
name: external
reader: external
