name: census
reader: census
optional_keys: [path]
hidden: [23, 23]
train_rows: [0, 25000]
test_rows: [50000, 60000]
