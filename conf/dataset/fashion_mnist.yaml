name: fashion_mnist
reader: images
optional_keys: [path]
train_rows: [0, 25000]
test_rows: [50000, 60000]
