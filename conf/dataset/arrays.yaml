name: arrays
reader: arrays
optional_keys: [path, task, standardize, group_column, test_fraction]
